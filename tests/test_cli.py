"""Exit statuses, streams and output files."""

import shlex
import subprocess
import sys

import pytest

from llama_bisect.cli import commands
from support.command import cli
from support.repos import Repo
from support.standins import FAULT, IDS


@pytest.fixture
def bisect(standin):
    standin.commit("Fault", FAULT)
    return "run", *standin.ends(), *standin.input


@pytest.mark.parametrize(
    "shell", ['"$@" | true; exit $PIPESTATUS', '"$@" >&-', '"$@" 2>&-', '"$@" <&- >&- 2>&-']
)
def test_every_report_is_written_whatever_became_of_the_streams(bisect, tmp_path, shell):
    reports = [tmp_path / "bug.md", tmp_path / "bug.html"]
    done = cli(*bisect, "--report", reports[0], "--report", reports[1], shell=shell)
    assert (done.status, "Traceback" in done.err) == (0, False)
    assert all("first bad revision" in report.read_text() for report in reports)


def test_an_answer_that_cannot_be_stored_is_a_failure(bisect):
    assert cli(*bisect, "--json", shell='"$@" > /dev/full').refused(3, "No space left")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("notes.md", "tokenize v --file notes.md --report ./notes.md"),
        ("notes.md", "tokenize v --text a --patch notes.md --report link.md"),
        ("notes.md", "compare v+notes.md --text a --report notes.md"),
        ("notes.md", "run --good v --bad w --exec cat<notes.md --report notes.md"),
        ("README.md", "tokenize v --convert . --text a --report README.md"),
        ("cases.out", "audit v --against w --cases cases.out --save cases.inp"),
    ],
)
def test_no_output_overwrites_an_input(tmp_path, name, words):
    (tmp_path / name).write_text("mine")
    (tmp_path / "link.md").hardlink_to(tmp_path / name)
    assert cli(*words.split(), "--repo", ".", cwd=tmp_path).refused(2, "would overwrite")
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("chekc --text a", 129, "No such command"),
        ("--quiet check", 129, "No such option"),
        ("tokenize v --prompt a", 2, "--text"),
        ("tokenize v -m a", 2, "--model"),
        ("tokenize v --repo . --text a --timeout nan", 2, "--timeout"),
        ("audit v --repo . --save a.jsonl --save b.jsonl", 2, "give it once"),
        ("build v --repo . --prefix a --prefix b", 2, "give it once"),
    ],
)
def test_wrong_use_is_never_taken_for_a_verdict(tmp_path, words, status, cause):
    assert cli(*words.split(), cwd=tmp_path).refused(status, cause)


def test_check_outside_llama_cpp_is_wrong_use(standin, tmp_path):
    other = Repo(tmp_path / "other").path
    assert cli("check", *standin.input, "--expect", IDS, cwd=other).refused(129, "not a llama.cpp")


@pytest.mark.quick
@pytest.mark.parametrize("name", commands.cli.commands)
def test_help_opens_with_a_valid_example_and_has_every_option_once(name):
    command, shown = commands.cli.commands[name], cli(name, "--help").out
    _usage, example, *_ = shown.split("\n\n")
    title, *lines = example.replace("\\\n", "").splitlines()
    assert title == "Example:"
    [words, *others] = [it for it in map(shlex.split, lines) if name in it]
    for each in (words, *others):
        command.make_context(name, each[each.index(name) + 1 :])
    listed = [
        line.replace(",", " ").split()[:2] for line in shown.splitlines() if line[:3] == "  -"
    ]
    for option in command.params:
        if option.opts[0].startswith("-") and not option.hidden:
            assert sum(option.opts[0] in line for line in listed) == 1, option


@pytest.mark.quick
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "llama_bisect", "run", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imported
    assert [name for name in ("rich", "cffi", "numpy", "llama_build") if name in imported] == []
