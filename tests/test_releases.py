"""Real releases: every era of the API, and the changes whose answers are known."""

import pytest

from llama_bisect import Lab, read_cases, tokenize
from support.command import FOX, FOX_IDS, FOX_WRONG_IDS, cli
from support.models import gguf_version_1

slow = pytest.mark.slow
HEADLINE = ("run", "--repo", "pypi", "--good", "0.2.0", "--bad", "0.2.18", *FOX, "--lean")


def test_the_readme_regression_and_its_repeat():
    """test_histories.py proves the same fault, with fewer Release builds."""
    done = cli(*HEADLINE, "--json")
    [change] = done.json["changes"]
    assert (done.status, done.json["format"], done.json["status"]) == (0, 1, "found")
    assert (change["revision"], change["previous"], change["build"]) == ("0.2.12", "0.2.11", "lean")
    assert (change["before"]["ids"], change["after"]["ids"]) == (FOX_IDS, FOX_WRONG_IDS)
    assert len(change["commit"]["upstream"]) == 40

    # A proxy that is not there stands in for having no network.
    again = cli(*HEADLINE, "--json", HTTPS_PROXY="http://127.0.0.1:9")
    assert again.named == ["0.2.12"]
    assert [again.json["stats"][work] for work in ("builds", "downloads")] == [0, 0]


def test_a_newer_good_revision_finds_the_fix():
    done = cli("run", "--repo", "pypi", "--good", "0.2.12", "--bad", "0.2.11", *FOX, "--json")
    assert (done.named, done.json["is_fix"]) == (["0.2.12"], True)


@pytest.mark.parametrize(
    ("ends", "more", "status", "words"),
    [
        (("0.2.0", "0.2.11"), ("--lean",), "no-change", "not watched"),
        (("0.2.12", "0.2.11"), ("--expect", FOX_IDS), "swapped", "swap"),
        (("0.2.11", "0.2.12"), ("--expect", "1 2 3"), "never-right", "not a regression"),
        (("0.2.11", "0.2.12"), ("--expect", FOX_IDS[1:]), "never-right", "--no-add-special"),
        (("0.2.11", "0.2.12"), ("--model", "vocab:qwen2"), "model-too-new", "too new"),
        (("0.2.11", "0.2.12"), ("--override", "general.name=a"), "untestable", "cannot override"),
    ],
)
def test_each_way_in_which_endpoints_can_be_wrong(ends, more, status, words):
    done = cli("run", "--repo", "pypi", "--good", ends[0], "--bad", ends[1], *FOX, *more, "--json")
    assert (done.status, done.json["status"], done.named) == (1, status, [])
    assert words in " ".join([done.json["message"], *done.json["notes"]])


@slow
@pytest.mark.parametrize(
    ("vocabulary", "text", "releases", "before", "after"),
    [
        ("llama-bpe", " Việt".encode(), "0.2.69 0.2.74 0.2.78", [11655, 26298, 83], (101798, 1)),
        ("llama-bpe", b"\xe6\xad", "0.3.5 0.3.8 0.3.9", "SIGABRT", (10178, 1)),
        ("qwen2", b"A" * 43000, "0.3.19 0.3.21 0.3.22", "SIGSEGV", (57905, 5375)),
    ],
    ids=["viet", "abort", "segfault"],
)
def test_known_fixes(tmp_path, vocabulary, text, releases, before, after):
    bad, fix, good = releases.split()
    (tmp_path / "text").write_bytes(text)
    model = ("--model", f"vocab:{vocabulary}", "--file", tmp_path / "text", "--no-add-special")
    done = cli("run", "--repo", "pypi", "--good", good, "--bad", bad, *model, "--lean", "--json")
    [change] = done.json["changes"]
    assert change["revision"] == fix
    assert (change["before"]["ids"] or change["before"]["signal"]) == before
    token, count = after
    assert change["after"]["ids"] == [token] * count


@pytest.mark.parametrize(
    "version",
    [
        *("0.1.30", "0.1.79", "0.2.0", "0.2.11", "0.2.12", "0.3.38"),
        *(pytest.param(v, marks=slow) for v in ("0.2.7", "0.2.56", "0.2.64", "0.2.82", "0.3.7")),
    ],
)
def test_every_era_tokenizes_on_a_lean_build(version, vocabularies, spm, tmp_path):
    model = spm
    if version == "0.1.30":
        model = vocabularies(version) / "ggml-vocab.bin"
    elif version == "0.1.79":
        model = gguf_version_1(tmp_path / "v1.gguf", spm)
    result = cli(
        "tokenize", version, "--repo", "pypi", *FOX, "--model", model, "--lean", "--json"
    ).json
    assert result["build"] == "lean"
    assert result["results"][0]["ids"] == (
        FOX_WRONG_IDS if version in ("0.1.30", "0.2.12") else FOX_IDS
    )
    assert result["results"][0]["pieces"][2] == " quick"


@slow
def test_lean_and_full_builds_pass_all_of_upstreams_vectors(vocabularies):
    total = 0
    for vectors in sorted(vocabularies("0.3.38").glob("*.inp")):
        cases = read_cases(vectors)
        total += len(cases)
        assert len(cases) == vectors.with_suffix(".out").read_text().count("\n")
        for level in ("lean", "full"):
            with Lab(repo="pypi", model=vectors.with_suffix(""), lean=level == "lean") as lab:
                result = tokenize(lab, "0.3.38", cases)
            assert result.columns[0].probe.level == level, vectors.name
            assert [seen.ids for seen in result.results] == [case.ids for case in cases], (
                vectors.name
            )
    assert total == 694
