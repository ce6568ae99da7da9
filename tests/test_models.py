"""Model files and hub ids, where a test needs a real vocabulary or a real tree."""

import os

import gguf
import pytest

from llama_bisect.inputs.gguf_metadata import (
    read_entries,
    read_metadata,
    write_without_tensors,
)
from llama_bisect.inputs.tiny_weights import write_with_tiny_weights
from support.command import FOX, cli
from support.models import gguf_version_1, write_gguf
from support.servers import serve
from support.standins import loading, write_model


def test_metadata_agrees_with_ggufs_own_reader(vocabularies):
    path = vocabularies() / "ggml-vocab-bert-bge.gguf"
    theirs = {
        name: field.contents()
        for name, field in gguf.GGUFReader(path).fields.items()
        if not name.startswith("GGUF.")
    }

    def decoded(value):
        return (
            list(map(decoded, value))
            if isinstance(value, list)
            else value.decode()
            if isinstance(value, bytes)
            else value
        )

    assert {key: decoded(value) for key, value in read_metadata(path).items()} == theirs


@pytest.mark.quick
def test_copies_keep_metadata_that_gguf_could_not_write(tmp_path):
    tokens = [b"\xff", b"", b"a\0"]
    source = write_gguf(tmp_path / "a", {"tokenizer.ggml.tokens": tokens, "tokenizer.none": [7]})
    one_number = (1).to_bytes(8, "little") + (7).to_bytes(4, "little")
    source.write_bytes(source.read_bytes().replace(one_number, bytes(8)))
    write_with_tiny_weights(tmp_path / "tiny", read_entries(source), tokens, "{{ a }}")
    tiny = read_metadata(tmp_path / "tiny")
    assert (tiny["tokenizer.ggml.tokens"], tiny["tokenizer.none"]) == (tokens, [])
    assert tiny["tokenizer.chat_template"] == b"{{ a }}"
    assert gguf.GGUFReader(tmp_path / "tiny").tensors[0].data.shape == (3, 32)
    oldest = gguf_version_1(tmp_path / "oldest", write_gguf(tmp_path / "b", {"a": 1}))
    for model in (source, oldest):
        write_without_tensors(tmp_path / "copy", read_entries(model))
        assert read_entries(tmp_path / "copy") == read_entries(model)


def test_unusable_models_and_revisions_get_one_line_before_any_build(tmp_path, spm, history):
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "short.gguf").write_bytes(spm.read_bytes()[:5000])
    write_gguf(tmp_path / "shard.gguf", {"split.no": 1})
    for options, cause in (
        (("--model", tmp_path / "pointer.gguf"), "Git LFS"),
        (("--model", tmp_path / "short.gguf"), "truncated"),
        (("--model", tmp_path / "shard.gguf"), "later shard"),
        (("--model", tmp_path), "--convert"),
        (("--model", spm, "--bad", "nowhere"), "unknown revision"),
        (("--model", spm, "--bad=--all"), "unknown revision"),
        (("--model", spm, "--report", tmp_path / "no/report.md"), "cannot write"),
    ):
        ends = ("--repo", history, "--good", "b100", "--bad", "master")
        assert cli("run", *ends, *FOX[2:], *options, LLAMA_BISECT_CACHE=tmp_path / "cache").refused(
            2, cause
        )
    assert not (tmp_path / "cache/entries/plans").exists()


@pytest.mark.parametrize(
    ("code", "error", "cause"), [(401, "GatedRepo", "gated"), (404, "RepoNotFound", "misspelt")]
)
def test_a_gated_or_misspelt_id_gets_one_line(history, tmp_path, code, error, cause):
    def refuse(request):
        request.send_response(code)
        request.send_header("X-Error-Code", error)
        request.end_headers()

    with serve(refuse) as hub:
        done = cli(
            "tokenize",
            "master",
            "--repo",
            history,
            "--convert",
            "some/model",
            "--text",
            "a",
            HF_ENDPOINT=hub.url,
            HF_HOME=tmp_path,
        )
    assert done.refused(2, cause)


ADD_THE_LAST_BYTE = loading(
    'char last[4096]; strcpy(last, path_model); char * shard = strstr(last, "1-of-");'
    "if (shard) *shard = '2';"
    'file = fopen(last, "rb"); fseek(file, -1, SEEK_END); base += fgetc(file); fclose(file);'
)


def end_with(path, byte, size):
    """The file is sparse, and its time of modification never changes."""
    with path.open("r+b") as file:
        file.seek(size)
        file.write(bytes([byte]))
    os.utime(path, (1, 1))


def first_id(standin, model):
    given = ("--repo", standin, "--model", model, "--text", "a", "--json")
    return cli("tokenize", "master", *given).ids[0]


def test_large_models_that_differ_only_at_the_end_have_their_own_results(standin, tmp_path):
    standin.commit("Read the weights", ADD_THE_LAST_BYTE)
    one, other = write_model(tmp_path / "one.gguf"), write_model(tmp_path / "other.gguf")
    for byte, model in enumerate((one, other, one)):
        end_with(model, byte, 65 << 20)
        assert first_id(standin, model) == 97 + byte


def test_a_changed_later_shard_gives_its_own_results(standin, tmp_path):
    standin.commit("Read the weights", ADD_THE_LAST_BYTE)
    first, second = (
        write_model(tmp_path / f"m-0000{n + 1}-of-00002.gguf", 0, {"split.no": n, "split.count": 2})
        for n in range(2)
    )
    for byte in range(2):
        end_with(second, byte, 1000)
        assert first_id(standin, first) == 97 + byte
