"""Models by URL, by the hub's name and by Ollama's, on servers of our own."""

import json
import os
import re

import pytest

from llama_bisect import HostError, InputError
from llama_bisect.inputs import model_names
from llama_bisect.inputs.gguf_metadata import count_tensors, read_entries, read_metadata
from llama_bisect.inputs.model import open_model
from llama_bisect.inputs.model_names import choose_file
from support.command import FOX, FOX_IDS, cli
from support.servers import serve

BLOB = "sha256:" + "ab" * 32
MANIFEST = json.dumps(
    {
        "layers": [
            {"mediaType": "application/vnd.ollama.image.template", "digest": "sha256:0"},
            {"mediaType": "application/vnd.ollama.image.model", "digest": BLOB},
        ]
    }
).encode()


class Files:
    """Serves `paths` by the end of a URL, and counts the bytes that it sends."""

    def __init__(self, paths, ranges=True):
        self.paths, self.ranges, self.sent, self.version = paths, ranges, 0, "1"

    def __call__(self, request):
        path = request.path.partition("?")[0]
        found = next((file for end, file in self.paths.items() if path.endswith(end)), None)
        if found is None or isinstance(found, bytes):
            request.reply(found or b"", "application/json", status=200 if found else 404)
            return
        size = found.stat().st_size
        asked = self.ranges and re.match(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        request.send_response(416 if start >= size else 206 if asked else 200)
        request.send_header("ETag", self.version)
        if asked:
            request.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        request.send_header("Content-Length", str(max(0, end - start)))
        request.end_headers()
        with found.open("rb") as file:
            file.seek(start)
            self.sent += request.wfile.write(file.read(max(0, end - start)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tag", "names", "chosen"),
    [
        ("q4_k", "m-Q4_K_M m-Q4_K m-IQ4_K", "m-Q4_K"),
        ("F16", "mmproj-F16 m-BF16 m.f16", "m.f16"),
        ("Q8_0", "Q8_0/m-00002-of-00002 Q8_0/m-00001-of-00002", "Q8_0/m-00001-of-00002"),
        (None, "a-Q8_0 b-Q4_K_M", "b-Q4_K_M"),
        (None, "a-F16 b-Q8_0", "b-Q8_0"),
        (None, "b a imatrix", "a"),
    ],
)
def test_a_tag_chooses_a_file_as_llama_cpp_does(tag, names, chosen):
    assert choose_file("a/b", [f"{name}.gguf" for name in names.split()], tag) == f"{chosen}.gguf"


@pytest.mark.quick
@pytest.mark.parametrize(("names", "said"), [(["m-Q8_0.gguf"], "it has m-Q8_0"), ([], "--convert")])
def test_a_tag_that_matches_nothing(names, said):
    with pytest.raises(InputError, match=said):
        choose_file("a/b", names, "Q2_K")


@pytest.mark.quick
@pytest.mark.parametrize("ranges", [True, False])
def test_a_url_gives_its_metadata_or_its_weights_and_a_new_upload_is_seen(host, tiny_llama, ranges):
    files = Files({"m.gguf": tiny_llama}, ranges)
    with serve(files) as server:
        url = f"{server.url}/m.gguf?download=true"
        model = open_model(host, url)
        assert (model.metadata(), count_tensors(model.path)) == (read_metadata(tiny_llama), 0)
        assert open_model(host, url).path == model.path
        assert open_model(host, url, with_weights=True).path.read_bytes() == tiny_llama.read_bytes()
        files.version = "2"
        assert open_model(host, url).path != model.path


@pytest.mark.quick
def test_a_url_that_gives_no_model(host, tiny_llama, tmp_path):
    (tmp_path / "cut").write_bytes(tiny_llama.read_bytes()[:900])
    with serve(Files({"page": b"<html>", "cut": tmp_path / "cut"})) as server:
        for name, said in {"page": "not a GGUF", "cut": "truncated", "none": "missing"}.items():
            with pytest.raises(InputError, match=said):
                open_model(host, f"{server.url}/{name}")
    with pytest.raises(HostError, match="cannot fetch") as caught:
        open_model(host, server.url.replace("//", "//me:secret@") + "/page?token=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.quick
@pytest.mark.parametrize("status", [404, 500])
def test_a_token_in_a_urls_query_is_in_no_error(host, tiny_llama, monkeypatch, status):
    monkeypatch.setattr("llama_build.net._PAUSES", ())
    files = Files({"m.gguf": tiny_llama})

    def give_parts_only(request):
        return files(request) if "Range" in request.headers else request.send_error(status)

    with serve(give_parts_only) as server, pytest.raises((HostError, InputError)) as caught:
        open_model(host, f"{server.url}/m.gguf?token=secret", with_weights=True)
    said = {404: "m.gguf is missing", 500: "cannot download m.gguf: status 500"}
    assert str(caught.value) == said[status]


@pytest.mark.quick
def test_a_file_that_is_cut_after_its_metadata_does_but_for_weights(host, tiny_llama, tmp_path):
    end = 24 + sum(map(len, read_entries(tiny_llama).by_key.values()))
    for size in (end, end + 10, end + 5000):
        (tmp_path / "cut.gguf").write_bytes(tiny_llama.read_bytes()[:size])
        assert open_model(host, tmp_path / "cut.gguf").metadata() == read_metadata(tiny_llama)
        with pytest.raises(InputError, match="truncated"):
            open_model(host, tmp_path / "cut.gguf", with_weights=True)
    (tmp_path / "cut.gguf").write_bytes(tiny_llama.read_bytes()[: end - 1])
    with pytest.raises(InputError, match="within its metadata"):
        open_model(host, tmp_path / "cut.gguf")


@pytest.mark.quick
def test_ollamas_names(host, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for place in ("registry.ollama.ai/library/tiny/latest", "registry.ollama.ai/me/tiny/1b"):
        (tmp_path / "manifests" / place).parent.mkdir(parents=True)
        (tmp_path / "manifests" / place).write_bytes(MANIFEST)
    blob = tmp_path / "blobs" / BLOB.replace(":", "-")
    blob.parent.mkdir()
    blob.write_bytes(tiny_llama.read_bytes())
    for name in ("tiny", "tiny:latest", "ollama:tiny", "me/tiny:1b"):
        assert open_model(host, name).path == blob
    with serve(Files({"/v2/me/far/manifests/2b": MANIFEST, BLOB: tiny_llama})) as server:
        far = open_model(host, f"ollama:{server.url}/me/far:2b")
        assert far.metadata() == read_metadata(tiny_llama)
        with pytest.raises(InputError, match="Ollama has no such model"):
            open_model(host, f"ollama:{server.url}/me/far:3b")


@pytest.mark.quick
@pytest.mark.parametrize("other", ["mmproj", "imatrix", "mtp", "dflash", "eagle3", "dspark"])
def test_a_draft_or_another_companion_is_never_the_model(other):
    names = [f"{other}-tiny-Q8_0.gguf", "tiny-Q8_0.gguf"]
    assert choose_file("a/b", names, "Q8_0") == choose_file("a/b", names, None) == names[1]


@pytest.mark.quick
def test_only_a_files_own_name_can_make_it_no_model_and_upstreams_match_comes_first():
    for name in ("m-Q4_K_M-Imatrix.gguf", "imatrix/m-Q4_K_M.gguf"):
        assert choose_file("a/b", [name], None) == name
    assert choose_file("a/b", ["m-A_Q4_0.gguf", "m-Q4_0.gguf"], "Q4_0") == "m-Q4_0.gguf"


@pytest.mark.quick
@pytest.mark.parametrize("is_inline", [False, True])
def test_the_store_of_ollamas_service_in_its_newer_layout(
    host, tiny_llama, tmp_path, monkeypatch, is_inline
):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(model_names, "_OLLAMA_SERVICE", tmp_path)
    child = {"runner": "llamacpp", "digest": f"sha256:{'c' * 64}"}
    children = [{"runner": "mlx"}, child | (json.loads(MANIFEST) if is_inline else {})]
    contents = {
        "manifests-v2/ollama.com/library/tiny/1b": json.dumps({"manifests": children}).encode(),
        f"blobs/sha256-{'c' * 64}": b"" if is_inline else MANIFEST,
        f"blobs/{BLOB.replace(':', '-')}": tiny_llama.read_bytes(),
    }
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert open_model(host, "tiny:1b").path == tmp_path / name


@pytest.mark.quick
def test_llama_cpps_older_cache_is_where_it_is_on_this_system(
    host, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.setenv("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", str(tmp_path))
    copy = tmp_path / "llama.cpp/some_repo_tiny-Q8_0.gguf"
    copy.parent.mkdir()
    copy.write_bytes(tiny_llama.read_bytes())
    assert open_model(host, "some/repo:Q8_0").path == copy


def huge(path, vocabulary):
    """A real vocabulary with 4 GB of weights, which take no room on most disks."""
    entries = read_entries(vocabulary)
    counts = b"".join(number.to_bytes(8, "little") for number in (1, len(entries.by_key)))
    tensor = (1).to_bytes(8, "little") + b"w" + (1).to_bytes(4, "little")
    tensor += (1 << 30).to_bytes(8, "little") + bytes(12)
    with path.open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + counts + b"".join(entries.by_key.values()) + tensor)
        file.truncate(file.tell() + 32 + (4 << 30))
    return path


def test_a_huge_model_on_a_hub_is_tokenized_from_its_metadata(spm, tmp_path):
    listing = [{"type": "file", "path": "m-Q8_0.gguf", "size": 1, "oid": "0"}]
    paths = {"/tree/main": json.dumps(listing).encode(), ".gguf": huge(tmp_path / "huge", spm)}
    env = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "LLAMA_CACHE": tmp_path / "llama"}
    given = ("tokenize", "0.2.11", "--repo", "pypi", *FOX[2:], "--json", "--model")
    with serve(files := Files(paths)) as hub:
        assert cli(*given, "some/model:q8_0", HF_ENDPOINT=hub.url, **env).ids == FOX_IDS
        assert files.sent <= max(1 << 20, 1.25 * spm.stat().st_size)
        (tmp_path / "llama").mkdir()
        (tmp_path / "llama/some_model_m-Q4_K_M.gguf").write_bytes(spm.read_bytes())
        asked = len(hub.requests)
        assert cli(*given, "some/model", HF_ENDPOINT=hub.url, **env).ids == FOX_IDS
        assert len(hub.requests) == asked


def test_a_vocabulary_that_upstream_added_later(host, vocabularies):
    names = [{path.stem for path in vocabularies(v).glob("*.gguf")} for v in ("0.3.5", "0.3.38")]
    later = min(names[1] - names[0])
    assert open_model(host, later.replace("ggml-vocab-", "vocab:")).path.stem == later
