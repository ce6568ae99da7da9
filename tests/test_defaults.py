"""Inputs on which a shortcut would give a wrong answer, each run with the default settings."""

import json
import shlex
import subprocess
import sys

import pytest

from llama_bisect import Lab, build
from support import examples
from support.command import cli
from support.mirrors import contents
from support.standins import (
    FAULT,
    IDS,
    NEVER_STOPS,
    OUTSIDE_FAULT,
    STOPS,
    VOCAB,
    add_unit,
    add_vulkan,
    tokenizing,
)

pytestmark = pytest.mark.git

OVERFLOW = tokenizing(
    "volatile int given = 0x7fffffff; int most = given, next = most + 1; shift += next > most;"
)
"""The sum wraps around, unless the optimiser reasons that it cannot."""
INITIALISER = add_unit("early", "extern int early;\nstatic int unused = early = 1;\n")
READS_EARLY = [(VOCAB, "extern int", "int early;\nextern int"), tokenizing("shift += early;")]


@pytest.mark.parametrize(("before", "edits"), [([], [OVERFLOW]), (READS_EARLY, INITIALISER)])
def test_a_fault_that_lean_builds_do_not_show(standin, before, edits):
    good = standin.commit("Prepare", *before)
    fault = standin.commit("Fault", *edits)
    standin.notes(1)
    assert standin.bisect(good=good).named == [fault]
    assert cli("check", "--repo", standin, *standin.input, "--expect", IDS).status == 1


def test_a_refactoring_that_shows_an_older_fault_to_lean_builds_is_not_blamed(standin):
    fault = standin.commit("Fault", OVERFLOW)
    refactoring = standin.commit("Tidy", (VOCAB, "shift += next > most;", "shift += 1;"))
    done = standin.bisect()
    assert done.named == [fault]
    assert f"lean builds pointed to {refactoring[:10]}" in str(done.json["notes"])


def publish(standin, mirror, number, commit):
    with Lab(repo=standin.path) as lab:
        mirror.publish(number, contents(build(lab, commit).prefix), commit=commit)


def test_upstreams_binaries_do_not_hide_a_fault_that_needs_a_define(standin, mirror):
    fault = standin.commit("Fault", tokenizing("\n#ifdef EXTRA\nshift++;\n#endif"))
    for number, commit in enumerate(
        [standin.base, standin.notes(1), standin.commit("Unrelated", OUTSIDE_FAULT)], 1
    ):
        publish(standin, mirror, number, commit)
    done = standin.bisect("--prebuilt", "-DCMAKE_CXX_FLAGS=-DEXTRA")
    assert done.named[done.json["culprit"]] == fault


def test_upstreams_binaries_do_not_blame_a_change_that_is_undone(standin, mirror):
    passing = standin.commit("For a while", OUTSIDE_FAULT)
    publish(standin, mirror, 1, passing)
    publish(standin, mirror, 2, standin.undo(passing))
    fault = standin.commit("Fault", FAULT)
    publish(standin, mirror, 3, fault)
    done = standin.bisect("--prebuilt")
    assert done.named[done.json["culprit"]] == fault


BENCH = """
id=$(llama-tokenize a)
echo "| model | test | t/s |"
echo "| tiny | pp512 | $((id > 97 ? 130 : 100)) |"
echo "| tiny | tg128 | $((id > 98 ? 85 : 100)) |"
"""


def test_a_speed_up_is_not_blamed_and_a_slowdown_is_no_fix(standin):
    faster, slower = standin.commit("Faster", FAULT), standin.commit("Slower", FAULT)
    done = standin.bisect_command(BENCH, "--metric", "bench")
    assert (done.named[done.json["culprit"]], done.json["is_fix"]) == (slower, False)
    done = standin.bisect_command(BENCH, "--metric", "bench", good=slower, bad=faster)
    assert (done.named, done.json["is_fix"]) == ([slower], False)


@pytest.mark.parametrize("name", ["GGML_SHIFT", "OMP_SHIFT"])
def test_a_variable_that_the_library_reads_gives_a_new_probe(standin, name):
    standin.commit("Read it", tokenizing(f'shift += !!getenv("{name}");'))
    assert standin.tokenize().ids != standin.tokenize(**{name: 1}).ids


def test_another_driver_gives_a_new_probe(standin, tmp_path):
    driver = tmp_path / "new driver"
    standin.commit("Add it", *add_vulkan(), tokenizing(f'shift += !access("{driver}", F_OK);'))
    before = standin.tokenize(revision="master@vulkan", DEVICES=1).ids
    driver.touch()
    assert standin.tokenize(revision="master@vulkan", DEVICES=1).ids != before


def counting_runs(log, then):
    """An edit that counts the library's runs in the file `log`. The code `then` sees `runs`."""
    count = f'FILE * log = fopen("{log}", "a"); fputc(0, log); long runs = ftell(log); fclose(log);'
    return tokenizing(f"{count} {then}")


@pytest.mark.luck
def test_only_runs_that_took_place_count_and_a_miss_is_not_replayed(standin, tmp_path):
    log, switch = tmp_path / "runs", tmp_path / "it shows"
    fault = standin.commit("Fault", counting_runs(log, f'shift += !access("{switch}", F_OK);'))
    missed = standin.bisect("--repeat", 4).json
    assert (missed["status"], log.stat().st_size) == ("no-change", 4)
    switch.touch()
    assert standin.bisect("--repeat", 4).named == [fault]


@pytest.mark.luck
def test_a_crash_that_was_seen_outweighs_a_steady_change(standin, tmp_path):
    """It shows once, and then not until the steady change is long certain."""
    standin.commit("Harmless", FAULT)
    when = "runs == 2 || runs > 45"
    crash = counting_runs(tmp_path / "runs", f"if ({when}) raise(SIGSEGV);")
    fault = standin.commit("Fault", crash)
    result = standin.bisect_command("llama-tokenize ab").json
    culprit = result["changes"][result["culprit"]]
    assert (culprit["revision"], culprit["after"]["signal"]) == (fault, "SIGSEGV")


@pytest.mark.luck
def test_crashes_looks_hard_enough_for_one_in_twenty(standin, tmp_path):
    """Its first crash is late, as it is one time in five."""
    late = "if (runs >= 30) raise(SIGSEGV);"
    fault = standin.commit("Fault", counting_runs(tmp_path / "runs", late))
    assert standin.bisect_command("llama-tokenize ab", "--crashes").named == [fault]


def test_check_sees_a_crash_in_decoding(standin):
    standin.edit(VOCAB, "buf[0] = token - base;", "abort();")
    for right in (("--good", "HEAD"), ("--expect", IDS)):
        assert cli("check", "--repo", standin, *standin.input, *right).status == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("tokenizer.ggml.pr=qwen35", "did you mean tokenizer.ggml.pre?"),
        ("tokenizer.ggml.eos_token_id=999999", "an id below 151936"),
    ],
)
def test_an_override_that_llama_cpp_would_ignore_is_refused(override, cause):
    given = ("--repo", "conda-forge", "--model", "vocab:qwen2", "--text", "a")
    ends = ("--good", "b8224", "--bad", "b9222")
    assert cli("run", *ends, *given, "--override", override).refused(2, cause)


def test_all_that_is_watched_is_searched(standin):
    good = standin.commit("Stop", *STOPS)
    causes = [standin.commit("Never stop", NEVER_STOPS), standin.commit("Fault", FAULT)]
    done = standin.bisect("--watch", "tokens", "--watch", "vocab", good=good)
    assert (done.status, done.json["status"], done.named) == (1, "several", causes)
    assert [change["aspects"][0] for change in done.json["changes"]] == ["stop tokens", "ids"]


def test_a_change_shows_all_that_it_touched_and_its_command_runs_again(standin, tmp_path):
    good = standin.commit("Stop", *STOPS)
    stops = standin.commit("Never stop", NEVER_STOPS)
    watch = "--watch", "vocab", "--watch", "tokens", "--lean"
    command = standin.bisect(*watch, good=good).json["command"]
    assert cli(*shlex.split(command)[1:], "--json").named == [stops]

    standin.undo(stops)
    standin.commit("Both", NEVER_STOPS, FAULT)
    ends = standin.ends(good="master~")
    done = cli("run", *ends, *standin.input, *watch, "--report", tmp_path / "bug.md")
    for shown in (done.out, (tmp_path / "bug.md").read_text()):
        assert "the stop tokens lost 2" in shown
        assert "2 tokens: 98 99" in shown


def test_a_template_is_watched_beside_the_vocabulary_and_a_text(tiny_llama, tmp_path):
    (tmp_path / "call.json").write_text(json.dumps(examples.TOOL_CALL))
    given = ("--repo", "conda-forge", "--good", "b7700", "--bad", "b7880", "--model", tiny_llama)
    given += ("--chat", tmp_path / "call.json")
    given += ("--chat-template", examples.write_qwens_template(tmp_path))
    watch = "--watch", "template", "--watch", "vocab", "--watch", "tokens", "--text", "a cat"
    done = cli("run", *given, *watch, "--json")
    assert done.named == ["b7880"]
    assert "call.json" in done.json["command"] and "a cat" in done.json["command"]
    assert '"arguments": "{' in done.json["changes"][0]["after"]["decoded"]


def test_a_probe_of_another_version_of_this_tool_is_not_reused(standin):
    def probes(version):
        code = (
            f"import llama_bisect.oracles.probing as p; p.version = lambda: {version!r};"
            "from llama_bisect.cli.main import main; main()"
        )
        words = ["tokenize", "master", "--repo", standin.path, *standin.input, "--json"]
        printed = subprocess.check_output([sys.executable, "-c", code, *words])
        return json.loads(printed)["stats"]["probes"]

    assert list(map(probes, "aab")) == [1, 0, 1]
