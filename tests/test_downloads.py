"""Getting published builds: listings, downloads and archives. Nothing here is run."""

import contextlib
import logging
import os
import random
import subprocess
import sys
from threading import Event

import pytest
import rattler

from llama_build import HostError, InputError, Untestable, github, net, open_source
from llama_build.prebuilt.archives import unpack
from llama_build.prebuilt.conda_settings import channel_url
from llama_build.repos import names_published_builds
from llama_build.system import files
from support.command import cli
from support.mirrors import archive, conda_channel, files_that_hold

pytestmark = pytest.mark.quick

BUILD = ({"llama-cli": random.Random(1).randbytes(300_000)}, {})


@pytest.fixture(autouse=True)
def on_windows_x64(monkeypatch):
    """Only the names depend on it, and Windows has the most of those."""
    monkeypatch.setattr(files, "SYSTEM", "windows")
    monkeypatch.setattr(files, "processor", lambda: "x64")
    monkeypatch.setattr(net, "_PAUSES", (0, 0))


@pytest.fixture
def source(host, mirror):
    return open_source(host, "releases")


def publish(mirror, number, variant="win-cpu-x64"):
    return mirror.publish(number, BUILD, (variant, ".zip", ""))


def fetched(source, revision="b1", backend="cpu"):
    return (source.fetch(revision, backend).prefix / "bin/llama-cli").read_bytes() == BUILD[0][
        "llama-cli"
    ]


def test_a_revision_is_a_build_number(source, mirror):
    for number in (9, 10, 30, 100):
        mirror.tag(number)
    assert [source.resolve(name) for name in ("b10", "30")] == ["b10", "b30"]
    assert source.history("b9", "b100").parents == {
        "b10": ("b9",),
        "b30": ("b10",),
        "b100": ("b30",),
    }
    with pytest.raises(InputError, match="no build b20: try b10 or b30"):
        source.resolve("b20")
    with pytest.raises(InputError, match="need a git source"):
        source.resolve("2025-01-01")


def test_the_listing_is_kept_until_it_lacks_a_build(host, mirror):
    for newest, requests in ((1, 1), (1, 1), (2, 2)):
        mirror.tag(newest)
        open_source(host, "releases").resolve(f"b{newest}")
        assert len(mirror.asked_for("/info/refs")) == requests


def test_a_clone_named_releases_is_still_a_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "releases").mkdir()
    assert names_published_builds("releases")
    (tmp_path / "releases/.git").mkdir()
    assert not names_published_builds("releases")


@pytest.mark.parametrize(
    ("backend", "right", "others"),
    [
        ("cpu", "win-avx2-x64", ["win-avx-x64", "win-avx512-x64", "win-llvm-arm64"]),
        ("cpu", "win-cpu-x64", ["win-cpu-arm64", "win-vulkan-x64"]),
        ("cuda", "win-cublas-cu12.2.0-x64", ["win-cublas-cu11.7.1-x64"]),
        ("cuda", "win-cuda-cu12.4-x64", ["win-cuda-cu11.7-x64"]),
        ("cuda", "win-cuda-12.4-x64", ["win-cuda-13.5-x64", "win-cuda-13.5-arm64"]),
        ("hip", "win-rocm-10.0-x64", ["win-sycl-x64"]),
    ],
)
def test_the_archive_for_this_system_and_backend(source, mirror, backend, right, others):
    for variant in (*others, right):
        path = publish(mirror, 1, variant)
    assert fetched(source, backend=backend)
    assert mirror.asked_for("/releases/download") == [path]


@pytest.mark.parametrize(
    ("variant", "runtime"), [("cuda-12.4", "cuda-12.4"), ("cuda-cu12.4", "cu12.4")]
)
def test_the_cuda_runtime_is_stored_once(source, mirror, variant, runtime):
    for number in (1, 2):
        publish(mirror, number, f"win-{variant}-x64")
        data = archive(".zip", {"cudart64_12.dll": b"runtime"})
        mirror.upload(number, f"cudart-llama-bin-win-{runtime}-x64.zip", data)
    [folder] = {source.fetch(name, "cuda").library_folders[-1] for name in ("b1", "b2")}
    assert (folder / "cudart64_12.dll").read_bytes() == b"runtime"
    assert sum("cudart" in path for path in mirror.asked_for("/releases/download")) == 1


@pytest.mark.parametrize("has_api", [True, False])
def test_a_missing_or_broken_archive_is_a_skip_and_is_not_remembered(source, mirror, has_api):
    mirror.has_api = has_api
    mirror.tag(1)
    with pytest.raises(Untestable, match="has no llama-b1-bin-win-cpu-x64"):
        source.fetch("b1", "cpu")
    path = publish(mirror, 1)
    whole = mirror.files[path]
    for broken in (whole[:-100], whole[:1000] + b"!" + whole[1001:], b"<html>"):
        mirror.files[path] = broken
        with pytest.raises(Untestable, match="digest" if has_api else "damaged"):
            source.fetch("b1", "cpu")
    mirror.files[path] = whole
    assert fetched(source)


def test_a_wrong_digest_is_not_remembered(source, mirror):
    publish(mirror, 1)
    [listed] = mirror.listings["b1"]
    right, listed["digest"] = listed["digest"], "sha256:00"
    with pytest.raises(Untestable, match="digest"):
        source.fetch("b1", "cpu")
    listed["digest"] = right
    assert fetched(source)


def test_a_download_resumes_within_a_run_and_in_the_next(host, source, mirror):
    path = publish(mirror, 1)
    data, cuts = mirror.files[path], [100_000, 50_000]

    def drop(request):
        if request.path != path:
            return False
        if not cuts:
            request.send_error(503)
            return True
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        body = data[start : start + cuts.pop(0)]
        request.reply(body, "application/zip", len(data) - start, 206 if start else 200)
        return True

    mirror.spoil = drop
    with pytest.raises(HostError, match=r"cannot download llama-b1-bin-win-cpu-x64.zip: .*503"):
        source.fetch("b1", "cpu")
    mirror.spoil = None
    assert fetched(open_source(host, "releases"))
    assert mirror.seen[-1][1]["Range"] == "bytes=150000-"


def test_a_download_that_is_called_off_is_resumed_and_one_that_ends_is_not_repeated(
    source, mirror, monkeypatch, caplog
):
    monkeypatch.setattr(net, "_WORTH_TELLING", 0)
    caplog.set_level(logging.INFO)
    path, unwanted = publish(mirror, 1), Event()
    unwanted.set()
    with pytest.raises(net.Unwanted):
        source.prefetch("b1", "cpu", unwanted)
    source.prefetch("b1", "cpu", Event())
    assert "Range" in mirror.seen[-1][1]
    assert "Downloading llama-b1-bin-win-cpu-x64.zip: 0 of 0 MB" in caplog.text
    assert fetched(source)
    assert mirror.asked_for("/releases/download") == [path] * 2


def test_past_the_apis_limit_names_are_guessed_where_they_can_be(source, mirror):
    for number in (1, 2):
        publish(mirror, number, "win-avx2-x64")
    limit_the_api(mirror)
    assert fetched(source, "b1") and fetched(source, "b2")
    assert len(mirror.asked_for("/releases/tags/")) == 1
    with pytest.raises(HostError, match="cannot be guessed"):
        source.fetch("b1", "cuda")


def limit_the_api(mirror):
    mirror.spoil = lambda request: "/tags/" in request.path and not request.send_error(403)


def test_a_download_without_a_digest_is_replaced_if_the_digest_later_differs(host, mirror):
    path = publish(mirror, 1)
    right, mirror.files[path] = mirror.files[path], archive(".zip", {"llama-cli": b"another"})
    limit_the_api(mirror)
    unverified = open_source(host, "releases").fetch("b1", "cpu")
    mirror.files[path], mirror.spoil = right, None
    source = open_source(host, "releases")
    assert fetched(source)
    assert source.fetch("b1", "cpu").key != unverified.key  # or its probes would be reused
    assert not unverified.prefix.exists()


def test_a_download_without_a_digest_is_kept_and_is_checked_once_the_api_answers(host, mirror):
    path = publish(mirror, 1)

    def questions_of_a_run():
        mirror.seen.clear()
        source = open_source(host, "releases")
        assert fetched(source) and fetched(source)
        assert source.fetched("cpu") == {"b1"}
        return mirror.asked_for("/releases/")

    limit_the_api(mirror)
    assert path in questions_of_a_run()
    assert questions_of_a_run() == ["/releases/tags/b1"]
    mirror.spoil = lambda request: True  # the connection is closed without an answer
    assert questions_of_a_run() == ["/releases/tags/b1"] * 3  # the tries of one question
    mirror.spoil = None
    assert questions_of_a_run() == ["/releases/tags/b1"]
    assert questions_of_a_run() == []


@pytest.mark.parametrize("is_github", [True, False])
def test_the_token_goes_to_githubs_api_alone(host, mirror, monkeypatch, is_github):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    if is_github:
        monkeypatch.setattr(github, "UPSTREAM", mirror.url)
        monkeypatch.setattr(github, "API", mirror.url)
    publish(mirror, 1)
    assert fetched(open_source(host, "releases"))
    told = [path for path, headers in mirror.seen if "secret" in str(headers)]
    assert told == (["/releases/tags/b1"] if is_github else [])


@pytest.mark.parametrize("extension", [".zip", ".tar.gz"])
@pytest.mark.parametrize(
    "members",
    [
        {"../outside": b"x"},
        {"a/../../outside": b"x"},
        {"a\\..\\..\\outside": b"x"},
        {"{}/outside": b"x"},
        {"link": "..", "link/outside": b"x"},
        {"link": "{}/outside"},
    ],
    ids=str,
)
def test_an_archive_writes_nothing_outside_its_folder(tmp_path, extension, members):
    def placed(value):
        return value.format(tmp_path.as_posix()) if isinstance(value, str) else value

    path = tmp_path / f"archive{extension}"
    path.write_bytes(archive(extension, {placed(k): placed(v) for k, v in members.items()}))
    with contextlib.suppress(Untestable):  # a name may be moved inside instead of refused
        unpack(path, tmp_path / "bin")
    assert {found.name for found in tmp_path.iterdir()} <= {path.name, "unpacked", "bin"}
    assert [found for found in tmp_path.rglob("*") if found.is_symlink()] == []


@pytest.mark.git
@pytest.mark.parametrize("extension", [".zip", ".tar.gz"])
def test_an_archive_keeps_its_links_and_its_programs_can_run(tmp_path, extension):
    members = {"build/bin/libllama.so": "libllama.so.0", "build/bin/libllama.so.0": b"code"}
    (path := tmp_path / f"archive{extension}").write_bytes(archive(extension, members))
    unpack(path, tmp_path / "bin")
    link = tmp_path / "bin/libllama.so"
    assert (os.readlink(link), link.read_bytes()) == ("libllama.so.0", b"code")
    assert link.stat().st_mode & 0o777 == 0o755


def test_a_tar_is_checked_to_its_end(tmp_path):
    data = archive(".tar.gz", BUILD[0])
    (tmp_path / "a.tar.gz").write_bytes(data[:1000] + bytes([data[1000] ^ 1]) + data[1001:])
    with pytest.raises(Untestable, match="damaged"):
        unpack(tmp_path / "a.tar.gz", tmp_path / "bin")


@pytest.mark.parametrize(
    "text",
    [
        "channel_alias: https://mirror.example/conda/",
        "\ufeffcustom_channels:\r\n  conda-forge: https://mirror.example/conda\r\n",
        "channels:\n  - defaults\n  - https://mirror.example/conda/conda-forge/\n",
        "mirrored_channels:\n  conda-forge: [https://$MIRROR/conda/conda-forge]\n",
    ],
)
def test_the_users_conda_mirror_is_used(tmp_path, monkeypatch, text):
    (tmp_path / "rc").write_bytes(text.encode())
    monkeypatch.setenv("CONDARC", str(tmp_path / "rc"))
    monkeypatch.setenv("MIRROR", "mirror.example")
    assert channel_url() == "https://mirror.example/conda/conda-forge"


def test_a_file_that_names_the_default_channel_hides_no_mirror(tmp_path, monkeypatch):
    """Miniforge installs such a file."""
    (tmp_path / "first").write_text(f"mirrored_channels:\n  conda-forge: [{channel_url()}]\n")
    (tmp_path / "second").write_text("channel_alias: https://mirror.example")
    monkeypatch.setenv("MAMBARC", str(tmp_path / "first"))
    monkeypatch.setenv("CONDARC", str(tmp_path / "second"))
    assert channel_url() == "https://mirror.example/conda-forge"


def test_pixis_mirror_is_used_and_a_broken_condarc_is_named(tmp_path, monkeypatch):
    default = channel_url()
    (tmp_path / "config.toml").write_text(
        f'[mirrors]\n"{default}" = ["https://mirror.example/cf"]\n'
    )
    monkeypatch.setenv("PIXI_HOME", str(tmp_path))
    assert channel_url() == "https://mirror.example/cf"
    (tmp_path / "rc").write_text("channels: [")
    monkeypatch.setenv("CONDARC", str(tmp_path / "rc"))
    with pytest.raises(InputError, match=r"cannot understand .*rc"):
        channel_url()


# rattler hands over each answer from a thread of its own. A busy machine can hold that thread up
# until Python ends, and this does so every time.
BUSY_MACHINE = """
import asyncio, time
hand_over = asyncio.BaseEventLoop.call_soon_threadsafe

def hand_over_and_linger(*arguments, **options):
    hand_over(*arguments, **options)
    for _ in range(3000):
        time.sleep(0.001)

asyncio.BaseEventLoop.call_soon_threadsafe = hand_over_and_linger
"""


@pytest.mark.parametrize("trouble", ["No space left", "cannot read the channel"])
def test_a_failure_while_conda_forge_is_listed_ends_with_status_3(mirror, tmp_path, trouble):
    (tmp_path / "sitecustomize.py").write_text(BUSY_MACHINE)
    (tmp_path / "disk").mkdir()
    shell = None
    if trouble == "No space left":
        shell = """unshare -m sh -c 'mount -t tmpfs -o size=99k none disk && "$@"' - "$@" """
        if os.name != "posix" or subprocess.call(["sh", "-c", shell, "-", "true"], cwd=tmp_path):
            pytest.skip("mounting a small disk needs root")
        mirror.files[f"/conda-forge/{rattler.Subdir.current()}/repodata.json"] = b" " * 200_000
    done = cli(
        *("build", "b1", "--repo", "conda-forge"),
        cwd=tmp_path,
        shell=shell,
        CONDA_CHANNEL_ALIAS=mirror.url,
        LLAMA_BISECT_CACHE="disk",
        PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
    )
    assert done.refused(3, trouble)


def test_a_channels_login_is_used_and_is_never_in_the_cache(host, mirror, monkeypatch):
    def guard(request):
        is_known = request.headers.get("Authorization") == "Basic bWU6czNjcmV0"
        return not is_known and not request.send_error(403)

    mirror.files, mirror.spoil = conda_channel(str(rattler.Subdir.current()), [1, 2]), guard
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror.url.replace("//", "//me:s3cret@"))
    source = open_source(host, "conda-forge")
    for number in "12":
        programs = source.fetch(source.resolve(number), "cpu").prefix / "bin"
        assert [(programs / name).read_text() for name in ("llama.cpp", "runtime")] == [number, "1"]
    assert sum("runtime" in path for path, _ in mirror.seen) == 1
    assert files_that_hold("s3cret", host.cache.root) == []
