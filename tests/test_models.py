"""Model files and hub ids, where a test needs a real vocabulary or a real tree."""

import gguf
import pytest

from llama_bisect.inputs.gguf_metadata import read_metadata
from support.command import FOX, cli
from support.models import write_gguf
from support.servers import serve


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
