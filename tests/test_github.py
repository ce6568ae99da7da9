"""GitHub's limits, upstream's proper releases, and the kinds of build that are published."""

import hashlib
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from email.utils import formatdate
from threading import Event

import pytest
import rattler

from llama_bisect import Command, Lab
from llama_bisect.commands.subjects import split_range
from llama_bisect.oracles.command.reads import watching_reads
from llama_build import HostError, InputError, Untestable, backends, naming, net, open_source
from llama_build.native import cuda
from llama_build.system import files
from support.mirrors import archive, conda_channel
from support.servers import serve

pytestmark = pytest.mark.quick

HEADERS = {
    "llama.h": b'#include "ggml.h"\n#include "ggml-cpu.h"',
    "ggml.h": b"1",
    "ggml-cpu.h": b"2",
}
BUILD = ({"llama.dll": b"code", "libllama.so": b"code", "libllama.dylib": b"code"}, HEADERS)


@pytest.fixture(autouse=True)
def on_windows_x64(monkeypatch):
    monkeypatch.setattr(files, "SYSTEM", "windows")
    monkeypatch.setattr(files, "processor", lambda: "x64")
    monkeypatch.setattr(cuda, "processor", lambda: "x64")
    monkeypatch.setattr(cuda, "_local_architectures", lambda _: [])
    monkeypatch.setattr(net, "_PAUSES", (0, 0))


def publish(mirror, number, variant="win-cpu-x64"):
    return mirror.publish(number, BUILD, (variant, ".zip", ""))


def headers_of(build):
    return {path.name: path.read_bytes() for path in build.prefix.glob("include/*")}


@pytest.mark.parametrize(("has_sources", "requests"), [(True, 3), (False, 6)])
def test_the_headers_take_one_request_unless_a_mirror_has_only_single_files(
    host, mirror, has_sources, requests
):
    publish(mirror, 1)
    mirror.has_sources = has_sources
    assert headers_of(open_source(host, "releases").fetch("b1", "cpu")) == HEADERS
    assert len(mirror.counted) == requests


def test_commands_take_turns_on_a_download_with_and_without_its_headers(host, mirror):
    """The two share their files, and so their access times."""
    publish(mirror, 1)
    source = open_source(host, "releases")
    bare, whole = (source.fetch("b1", "cpu", with_headers) for with_headers in (False, True))

    def another_command():
        with watching_reads(host, whole) as watch:
            return watch.saw_a_read

    with ThreadPoolExecutor() as threads, watching_reads(host, bare):
        other = threads.submit(another_command)
        assert not wait([other], timeout=0.3).done
    assert not other.result()


def test_a_long_limit_is_explained_and_loses_no_download(host, mirror):
    path, source = publish(mirror, 1), open_source(host, "releases")
    source.resolve("b1")
    mirror.left["files"] = 0
    with pytest.raises(HostError, match=r"limits requests.* about 61 min.* is kept"):
        source.fetch("b1", "cpu")
    assert headers_of(open_source(host, "releases").fetch("b1", "cpu", with_headers=False)) == {}
    mirror.left["files"] = 1
    assert headers_of(open_source(host, "releases").fetch("b1", "cpu")) == HEADERS
    assert mirror.asked_for("/releases/download") == [path]


@pytest.mark.parametrize("limit", ["api", "files"])
def test_a_short_limit_is_waited_out(host, mirror, caplog, limit):
    publish(mirror, 1)
    mirror.left[limit], mirror.retry_after = 0, 0
    assert headers_of(open_source(host, "releases").fetch("b1", "cpu")) == HEADERS
    assert "limits requests: waiting" in caplog.text
    assert "own checksums" not in caplog.text


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("is_a_date", [False, True])
def test_a_server_is_left_alone_for_as_long_as_it_asks(host, status, is_a_date):
    times = []

    def answer(request):
        times.append(time.time())
        if len(times) > 1:
            return request.reply(b"text", "text/plain")
        request.send_response(status)
        request.send_header(
            "Retry-After", formatdate(times[0] + 1, usegmt=True) if is_a_date else 1
        )
        return request.end_headers()

    with serve(answer) as server:
        assert net.Downloader(host).read(server.url) == b"text"
    assert times[1] >= (int(times[0]) if is_a_date else times[0]) + 1


def test_a_limit_that_never_lifts_ends_the_waiting(host):
    def answer(request):
        request.send_response(429)
        request.send_header("Retry-After", 0)
        request.end_headers()

    with serve(answer) as server, pytest.raises(net.Limited):
        net.Downloader(host).read(server.url)
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    "page", ["/info/refs", "/releases/tags/", "/archive/", "/releases/download"]
)
@pytest.mark.parametrize("trouble", ["closed", "cut", 502])
def test_every_request_outlasts_a_dropped_connection(host, mirror, page, trouble):
    publish(mirror, 1)

    def spoil(request):
        if not request.path.startswith(page):
            return False
        mirror.spoil = None
        if trouble == "cut":
            request.reply(b"", "text/plain", length=99)
        elif trouble == 502:
            request.send_error(502)
        return True

    mirror.spoil = spoil
    assert headers_of(open_source(host, "releases").fetch("b1", "cpu")) == HEADERS
    assert len(mirror.asked_for(page)) == 2


def test_a_download_ahead_costs_no_request_and_is_checked_when_it_is_used(host, mirror):
    paths = [publish(mirror, number, "win-cuda-12.4-x64") for number in (1, 2, 3)]
    source = open_source(host, "releases")
    source.fetch("b1", "cuda")
    mirror.counted.clear()
    right, mirror.files[paths[2]] = mirror.files[paths[2]], archive(".zip", {"llama.dll": b"other"})
    for name in ("b2", "b3"):
        source.prefetch(name, "cuda", Event())
    assert mirror.counted == []
    mirror.files[paths[2]] = right
    for name in ("b2", "b3"):
        assert (source.fetch(name, "cuda").prefix / "bin/llama.dll").read_bytes() == b"code"
    assert mirror.asked_for("/releases/download") == [*paths, paths[2]]


def test_past_the_limit_a_cuda_archive_is_named_like_its_neighbour(host, mirror):
    for number in (1, 2):
        publish(mirror, number, "win-cuda-12.4-x64")
        runtime = archive(".zip", {"cudart64_12.dll": b"runtime"})
        mirror.upload(number, "cudart-llama-bin-win-cuda-12.4-x64.zip", runtime)
    source, mirror.left["api"] = open_source(host, "releases"), 1
    [folder] = {source.fetch(name, "cuda").library_folders[-1] for name in ("b1", "b2")}
    assert (folder / "cudart64_12.dll").exists()


@pytest.mark.parametrize(
    ("cards", "chosen", "version"),
    [(["61", "89"], None, "12.4"), (["89", "120"], None, "13.1"), (["89"], 13, "13.1")],
)
def test_a_search_keeps_to_the_cuda_that_suits_the_card(
    host, mirror, monkeypatch, cards, chosen, version
):
    monkeypatch.setattr(cuda, "_local_architectures", lambda _: cards)
    paths = {it: publish(mirror, 1, f"win-cuda-{it}-x64") for it in ("12.4", "13.1")}
    publish(mirror, 2, "win-cuda-13.1-x64" if version == "12.4" else "win-cuda-12.4-x64")
    source = open_source(host, "releases", "cuda", chosen)
    source.fetch("b1", "cuda")
    with pytest.raises(Untestable, match="has no"):
        source.fetch("b2", "cuda")
    assert mirror.asked_for("/releases/download") == [paths[version]]


def test_a_pasted_name_gives_the_backend_and_the_version_of_cuda(tmp_path):
    old, new = (f"llama-b{number}-bin-win-cuda-13.1-x64.zip" for number in (9000, 9100))

    def settings(*ends, **given):
        with Lab(cache=tmp_path, **given) as lab:
            return tuple(split_range(lab, *ends)[2].values())

    assert settings(old, "b9100", watch="output") == ("cuda", 13)
    assert settings("b9000", "server-vulkan-b9100", command=Command("a")) == ("vulkan", None)
    assert settings(old, new, watch="output", backend="cpu")[0] == "cpu"
    assert settings(old, new) == (backends.default_backend(), None)  # tokens need no GPU
    with pytest.raises(InputError, match="different versions of CUDA"):
        settings(old.replace("13.1", "12.4"), new, watch="output")
    with pytest.raises(InputError, match="one backend"):
        settings(old, "server-vulkan-b9100", watch="output")


def commit(name):
    return hashlib.sha1(name.encode()).hexdigest()


def test_a_release_and_a_commit_are_their_builds(host, mirror):
    for number in (500, 503, 504):
        publish(mirror, number)
    mirror.release("v0.9.0", 503)
    mirror.parents = {commit("docs"): commit("b500"), commit("more docs"): commit("docs")}
    mirror.parents[commit("a fork's")] = commit("b503")
    source = open_source(host, "releases")
    tagged = commit("b503")[:9]
    for name in ("v0.9.0", "server-cuda-v0.9.0", "1!0.9.0", tagged, f"version: 1 ({tagged})"):
        assert source.resolve(name) == "b503"
    assert mirror.counted == ["/info/refs?service=git-upload-pack"]
    for name, cause in [
        (commit("more docs"), "no build b502: try b500 or b503"),
        (commit("a fork's"), "no commit of upstream's main line"),
        (commit("nobody's"), "no commit of upstream's main line"),
        ("v0.9.1", "no release v0.9.1"),
    ]:
        with pytest.raises(InputError, match=cause):
            source.resolve(name)
    mirror.has_api = False
    with pytest.raises(HostError, match="does not list its ancestors"):
        source.resolve(commit("docs"))


@pytest.mark.parametrize("seed", range(5))
def test_an_end_that_was_never_published_moves_outwards(host, mirror, seed):
    chance = random.Random(seed)
    published = sorted({1, 20, *chance.sample(range(1, 21), 8)})
    for number in published:
        publish(mirror, number)
    for number in chance.sample(range(1, 21), 4):
        mirror.tag(number)  # its upload may have failed
    source = open_source(host, "releases")
    for _ in range(30):
        old, new = sorted(chance.sample(range(1, 21), 2))
        right = max(it for it in published if it <= old), min(it for it in published if it >= new)
        order = chance.choice([1, -1])
        ends = naming.resolve_ends(host, source, *[f"b{old}", f"b{new}"][::order])
        assert ends.revisions == (f"b{right[0]}", f"b{right[1]}")[::order]
        assert len(ends.notes) == (old != right[0]) + (new != right[1])
    with pytest.raises(InputError, match=r"lacks b30, and has nothing near after it; .* is b20"):
        naming.resolve_ends(host, source, "b1", "b30")


def conda_forge(host, mirror, monkeypatch, builds, system=None, **settings):
    system = system or str(rattler.Subdir.current())
    mirror.files |= conda_channel(str(rattler.Subdir.current()), builds)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror.url)
    monkeypatch.setattr(rattler.Subdir, "current", lambda: system)
    return open_source(host, "conda-forge", **settings)


def test_conda_forges_releases_take_their_places_among_its_builds(
    host, mirror, monkeypatch, caplog
):
    caplog.set_level(logging.WARNING)
    mirror.release("v0.9.0", 12000)
    source = conda_forge(host, mirror, monkeypatch, [9000, 11000, "1!0.9.0", "1!0.9.1", 13000])
    assert source.resolve("b9000") == "b9000"
    assert mirror.counted == []  # older builds need no GitHub
    assert (source.resolve("b13000"), source.resolve("v0.9.0")) == ("b13000", "b12000")
    assert source.earlier("b13000") == ["b12000", "b11000", "b9000"]
    assert "Left out, for want of a build number: v0.9.1" in caplog.text
    assert (source.fetch("b12000", "cpu").prefix / "bin/llama.cpp").read_text() == "1!0.9.0"


def test_conda_forges_builds_for_apple_silicon_all_have_metal(host, mirror, monkeypatch):
    builds = [(1, "mps_h1_0"), (2, "cpu_accelerate_h1_0"), (3, "cpu_accelerate_h1_0")]
    source = conda_forge(host, mirror, monkeypatch, builds, "osx-arm64", backend="metal")
    assert source.earlier("b3") == ["b2", "b1"]


def test_conda_forges_cuda_builds_are_of_one_version(host, mirror, monkeypatch):
    builds = [(1, "cuda126_h1_0"), (2, "cuda130_h1_0"), (3, "cuda129_h1_0"), (4, "cuda129_h1_0")]
    source = conda_forge(host, mirror, monkeypatch, builds, backend="cuda")
    assert source.earlier("b4") == ["b3", "b1"]
    with pytest.raises(InputError, match=r"lacks a cuda build of b9.* give --backend cpu"):
        naming.resolve_ends(host, source, "b1", "b9")
