"""Bisecting a command."""

import psutil
import pytest

from llama_bisect import Command
from llama_bisect.reports.views import text_diff
from support.command import cli, wrapper
from support.standins import FAULT, SHIFTED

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
def test_a_diff_says_where_it_is_cut_and_keeps_backslashes():
    def diff(old, new):
        [block] = text_diff(("before", old), ("after", new))
        return block.text.split("\n")[2:]

    assert diff(b'{"a"}', rb'"{\"a\"}"') == ['-{"a"}', r'+"{\"a\"}"']
    same = b"".join(b"%d\n" % number for number in range(5000))
    for old, new in ((b"a\n" * 200, b"b\n" * 200), (b"a\n" + same + b"c", b"b\n" + same + b"d")):
        assert diff(old, new)[-1].startswith("… and more")


def test_a_command_knows_its_revision_and_an_output_that_both_share_is_shown(standin, fault):
    assert standin.bisect_command(f"[ $LLAMA_BISECT_REVISION != {fault} ]").named == [fault]
    assert "File Not Found" in cli("run", *standin.ends(), "--exec", "echo File Not Found").out


def test_output_that_varies_is_refused_until_it_is_narrowed(standin, fault):
    noisy = f"{LINE}; echo seed $$"
    assert standin.bisect_command(noisy).json["status"] == "unstable"
    assert standin.bisect_command(noisy, "--match", r"^\d+ \d+").named == [fault]
    assert standin.bisect_command(f"{noisy}; {IS_RIGHT}", "--exit-code").named == [fault]
    assert standin.bisect_command("./no-such-script").json["status"] == "good-fails"
    assert standin.bisect_command("exit 200", "--exit-code").refused(3, "stops a bisect")


@pytest.mark.luck
def test_a_bad_commit_that_passes_twice_by_luck_is_not_taken_for_good(standin, tmp_path):
    fault = standin.commit("Fault", FAULT)
    standin.commit("Harmless", FAULT)  # only so that the command can tell the two apart
    luck = (
        f"{LINE} | grep -q ^98 && echo >> {tmp_path}/runs && [ $(wc -l < {tmp_path}/runs) -le 2 ]"
    )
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
    sleeper = f"sh -c 'echo $$ >> {tmp_path}/new; exec sleep 60' >/dev/null 2>&1"
    line = f"""
        for pid in $(cat {tmp_path}/all); do grep -s '^State:.S' /proc/$pid/status; done
        : > {tmp_path}/new
        setsid {sleeper} &
        timeout 60 {sleeper} &
        until [ $(wc -l < {tmp_path}/new) = 2 ]; do sleep 0.01; done
        cat {tmp_path}/new >> {tmp_path}/all
        {LINE}
    """
    assert standin.bisect_command(line).named == [fault]
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "all").read_text().split())
