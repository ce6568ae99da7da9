"""Bisecting a command."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from llama_bisect import Command, Lab, compare
from llama_bisect.oracles.command import hangs
from llama_bisect.reports.diffs import text_diff
from support.command import cli, shared, wrapper
from support.standins import CRASH, FAULT, SHIFTED

LINE = "llama-tokenize ab"
IS_RIGHT = f"{LINE} | grep -q 97"


def program(target, file=None):
    """An edit that builds `llama-tokenize`'s source under another name."""
    text = f"add_executable({target} tools/tokenize/tokenize.cpp)\n"
    text += f"target_link_libraries({target} llama)\n"
    text += f"set_target_properties({target} PROPERTIES OUTPUT_NAME {file or target})\n"
    return "CMakeLists.txt", None, text


@pytest.fixture
def fault(standin):
    standin.notes(1)
    return standin.commit("Fault", FAULT)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "programs"),
    [
        ("llama-cli -m a/llama-2 --x=llama-y | llama-tokenize", ["llama-cli", "llama-tokenize"]),
        ("llama-bisect -m llama-3.gguf; echo llama", []),
        ("llama cli -m model.gguf", ["llama"]),
    ],
)
def test_the_programs_of_a_command_are_its_bare_words(line, programs):
    assert Command(line).programs == programs


@pytest.mark.quick
def test_a_diff_is_whole_in_a_file_and_a_screenful_around_the_difference_on_a_terminal():
    def diff(old, new):
        [block] = text_diff(("before", old), ("after", new))
        return block.text.split("\n")[2:], block.brief.split("\n")[2:]

    assert diff(b'{"a"}', rb'"{\"a\"}"')[0] == ['-{"a"}', r'+"{\"a\"}"']
    whole, brief = diff(b"a\n" * 3000, b"b\n" * 3000)
    assert (whole.count("-a"), whole.count("+b")) == (3000, 3000)
    assert len(brief) < 30 and {"-a", "+b"} <= set(brief)
    whole, brief = diff(*(b"x" * 9000 + word + b"y" * 9000 for word in (b"old", b"new")))
    assert len(whole[0]) > 18_000 and max(map(len, brief)) < 210
    assert "xoldy" in brief[0] and "xnewy" in brief[1]


def test_a_command_knows_its_revision_and_an_output_that_both_share_is_shown(standin, fault):
    assert standin.bisect_command(f"[ $LLAMA_BISECT_REVISION != {fault} ]").named == [fault]
    assert "File Not Found" in cli("run", *standin.ends(), "--exec", "echo File Not Found").out


def test_a_line_that_varies_is_set_aside_unless_it_is_all_there_is(standin, fault):
    noisy = f"{LINE}; echo seed $$"
    done = standin.bisect_command(noisy)
    assert done.named == [fault] and "set aside" in done.json["notes"][0]
    same = standin.bisect_command(noisy, bad="master^").json
    assert same["status"] == "no-change" and "line 2 (seed" in str(same["notes"])
    assert standin.bisect_command(f"echo $({LINE}) $$").json["status"] == "unstable"
    assert standin.bisect_command(noisy, "--match", r"^\d+ \d+").named == [fault]
    assert standin.bisect_command(f"{noisy}; {IS_RIGHT}", "--exit-code").named == [fault]
    assert standin.bisect_command("./no-such-script").json["status"] == "good-fails"
    assert standin.bisect_command("exit 200", "--exit-code").refused(3, "stops a bisect")


@pytest.mark.luck
def test_a_bad_commit_that_passes_twice_by_luck_is_not_taken_for_good(standin, tmp_path):
    fault = standin.commit("Fault", FAULT)
    standin.commit("Harmless", FAULT)  # only so that the command can tell the two apart
    runs = shared(tmp_path / "runs")
    luck = f"{LINE} | grep -q ^98 && echo >> {runs} && [ $(wc -l < {runs}) -le 2 ]"
    done = standin.bisect_command(f"{IS_RIGHT} || {{ {luck}; }}", "--exit-code")
    assert done.named == [fault]


def test_upstreams_one_program_is_built_and_not_taken_from_the_user(standin, tmp_path):
    good = standin.commit("Add it", program("llama-app", "llama"))
    fault = standin.commit("Fault", FAULT)
    env = wrapper(tmp_path, "true", "")
    (tmp_path / "bin/true").rename(tmp_path / "bin/llama")
    done = standin.bisect_command("llama cli ab", good=good, **env)
    assert done.named == [fault]


@pytest.mark.parametrize(
    ("line", "more", "cause"),
    [
        ("echo llama-tokenize", (), "uses nothing of the build"),
        ("echo 5", ("--metric", r"(\d)"), "uses nothing of the build"),
        (LINE, ("--match", "zzz"), "finds nothing"),
        (f"{LINE} >/dev/null; exit 2", (), "fails alike"),
    ],
)
def test_a_command_that_could_show_no_fault_gives_no_all_clear(standin, fault, line, more, cause):
    result = standin.bisect_command(line, *more).json
    assert result["status"] == "untestable" and cause in result["message"]


@pytest.mark.parametrize(
    ("first", "second"),
    [(f"{LINE}; WAIT", "echo 5"), ("WAIT; echo 5", LINE)],
    ids=["it uses the build", "it does not"],
)
def test_another_run_on_the_same_build_does_not_change_what_a_command_is_seen_to_use(
    standin, empty_cache, tmp_path, first, second
):
    """The first waits a while for the second, which must not get in between."""
    began, ended = tmp_path / "began", tmp_path / "ended"
    wait = f"touch {shared(began)}; for _ in 1 2 3 4; do test -e {shared(ended)} || sleep 0.5; done"

    def lab_for(line):
        return Lab(repo=standin.path, command=Command(line, targets=["llama-tokenize"]))

    def is_blind(lab):
        return any("uses nothing" in note for note in compare(lab, ["master"], []).notes)

    with (
        lab_for(first.replace("WAIT", wait)) as one,
        lab_for(second) as other,
        ThreadPoolExecutor() as threads,
    ):
        is_blind(other)  # which opens the build, and so reads it
        waiting = threads.submit(is_blind, one)
        while not (began.exists() or waiting.done()):
            time.sleep(0.01)
        assert is_blind(other) == (LINE not in second)
        ended.touch()
        assert waiting.result() == (LINE not in first)


def test_one_stray_read_of_the_build_gives_no_all_clear(standin, fault, tmp_path):
    mark = shared(tmp_path) + "/$LLAMA_BISECT_REVISION"
    line = f"test -e {mark} || {LINE} > {mark}; echo 5"
    result = standin.bisect_command(line).json
    assert result["status"] == "untestable" and "uses nothing of the build" in result["message"]


def test_a_model_that_a_program_cannot_load_is_named(standin, fault):
    line = "(echo \"failed to load model 'typo.gguf'\"; echo no context) >&2; exit 1"
    assert "typo.gguf" in standin.bisect_command(line, "--crashes").json["message"]


def test_the_day_on_which_llama_cli_became_a_chat_is_not_blamed(standin):
    good = standin.commit("Add it", program("llama-cli"))
    (standin.path / "tools/completion").mkdir()
    standin.commit(
        "Make it a chat",
        ("CMakeLists.txt", "llama-cli tools/tokenize/tokenize.cpp", "llama-cli chat.cpp"),
        ("chat.cpp", None, '#include <stdio.h>\nint main() { puts("> "); }\n'),
        ("tools/completion/CMakeLists.txt", None, ""),
        program("llama-completion"),
    )
    fault = standin.commit("Fault", FAULT)
    done = standin.bisect_command("llama-cli ab", good=good)
    assert done.named == [fault]
    assert done.json["changes"][0]["after"]["output"].split() == list(map(str, SHIFTED))


def test_nothing_that_a_command_starts_outlives_it(standin, fault, tmp_path):
    new, every = shared(tmp_path / "new"), shared(tmp_path / "all")
    sleeper = f"sh -c 'echo $$ >> {new}; exec sleep 60' >/dev/null 2>&1"
    line = f"""
        for pid in $(cat {every}); do grep -s '^State:.S' /proc/$pid/status; done
        : > {new}
        setsid {sleeper} &
        timeout 60 {sleeper} &
        until [ $(wc -l < {new}) = 2 ]; do sleep 0.01; done
        cat {new} >> {every}
        {LINE}
    """
    assert standin.bisect_command(line).named == [fault]
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "all").read_text().split())


@pytest.mark.parametrize("way", ["{folder}/llama-tokenize ab", "sh {folder}/script.sh"])
def test_a_program_of_the_users_never_runs_in_place_of_the_revisions(standin, fault, tmp_path, way):
    (folder := tmp_path / "bin").mkdir()
    (folder / "llama-tokenize").write_text("#!/bin/sh\necho the same")
    (folder / "llama-tokenize").chmod(0o755)
    (folder / "script.sh").write_text(LINE)
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    assert standin.bisect_command(way.format(folder=folder), PATH=path).named == [fault]
    hidden = standin.bisect_command("llama\\-tokenize ab", PATH=path).json
    assert "add --target llama-tokenize" in hidden["message"]


def test_a_revision_that_refuses_a_flag_is_skipped(standin):
    refuse = 'if (argc > 2) { fputs("error: invalid argument: --new", stderr); return 1; }'
    edit = "tools/tokenize/tokenize.cpp", "char ** argv) {", f"char ** argv) {{ {refuse}"
    refusing = standin.commit("Refuse", edit)
    standin.undo(refusing)
    fault = standin.commit("Fault", FAULT)
    assert standin.bisect_command(f"{LINE} --new").named == [fault]
    assert standin.bisect_command(f"{LINE} --new", bad=refusing).json["status"] == "untestable"
    assert standin.bisect_command(f"{LINE} --new", "--as-written", bad=refusing).named == [refusing]


def test_a_crash_inside_a_pipe_is_a_crash(standin):
    fault = standin.commit("Fault", CRASH)
    [change] = standin.bisect_command(f"{LINE} | cat").json["changes"]
    assert (change["revision"], change["after"]["signal"]) == (fault, "SIGABRT")


@pytest.mark.quick
def test_an_idle_run_hangs_early_and_a_busy_one_late(monkeypatch):
    clock, work = [0.0], [0.0]
    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(hangs, "_seconds_of_work", lambda _: work[0])

    def hangs_after(usual, load):
        watch, start = hangs.HangWatch(usual, ()), clock[0]
        while not watch(0) and clock[0] - start < 600:
            clock[0], work[0] = clock[0] + 1, work[0] + load
        return clock[0] - start

    assert [hangs_after(*it) for it in ((0.1, 0), (4, 0), (0.1, 1), (None, 0))] == [5, 20, 121, 600]


def test_compare_timeline_and_check_take_a_command(standin, fault):
    given = ("--repo", standin, "--exec", f"{LINE}; echo pid $$", "--json")
    assert cli("compare", standin.base, "master^", *given, "--fail-if-different").status == 0
    assert cli("compare", standin.base, fault, *given).json["differing"] == [0]
    assert cli("timeline", standin.base, "master", *given).named == [fault]
    assert cli("check", "--good", standin.base, *given).json["verdict"] == "bad"
    assert cli("check", "--good", fault, *given).json["verdict"] == "good"
    assert cli("check", "--repo", standin, "--exec", IS_RIGHT, "--exit-code").status == 1
    silent = ("--repo", standin, "--exec", f"{LINE} > /dev/null")
    assert cli("compare", standin.base, fault, *silent, "--fail-if-different").status == 1
    assert cli("timeline", standin.base, fault, *silent).status == 1
    assert cli("check", "--good", standin.base, *silent).status >= 128
