"""Lines for cmd and PowerShell, and lines that are written for one shell and run in another.

Each shell that is installed runs them. tests/test_windows.py runs this file under Wine, for cmd.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from llama_bisect import Command
from llama_bisect.inputs import pasted_line
from llama_bisect.inputs.pasted_line import for_this_shell
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.inputs.requests import parse_requests
from llama_bisect.oracles.command.folder import RunFolder
from llama_bisect.oracles.command.probabilities import server_for
from llama_bisect.oracles.command.server import serving
from llama_build.system import shells
from llama_build.system.files import search_paths

pytestmark = pytest.mark.quick
on_windows = pytest.mark.skipif(os.name != "nt", reason="it needs cmd")

SPELLINGS = ("$X", "${X}", "%X%", "$env:X", "${Env:X}")
OURS = {"URL": "http://127.0.0.1:7", "PORT": "7", "PREFIX": "/my builds/1", "REVISION": "b1"}
TELLING = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


@pytest.fixture(params=["sh", "cmd", "pwsh"])
def shell(request, monkeypatch):
    program = shutil.which(request.param) or pytest.skip(f"{request.param} is not installed")
    shell = {"sh": shells._sh, "cmd": shells._cmd, "pwsh": shells._powershell}[request.param]
    monkeypatch.setattr(pasted_line, "users_shell", lambda: shell(program))
    return shell(program)


@pytest.fixture
def run(shell, tmp_path):
    """`TELL` in a line is a program, and this gives the arguments and variables that it got."""
    (tmp_path / "tell.py").write_text(TELLING)
    call = "& " * (shell.language == "powershell")
    program = call + shell.command([sys.executable, "-S", str(tmp_path / "tell.py")])

    def run(line, **variables):
        command = shell.running(for_this_shell(line).replace("TELL", program))
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    return run


def test_each_spelling_of_our_variables_works_in_each_shell(run):
    words, meant = [], []
    for spelling in SPELLINGS:
        for name, value in OURS.items():
            variable = spelling.replace("X", f"LLAMA_BISECT_{name}")
            words += [f'"at {variable}/x"', *[f"{variable}/x"] * (name != "PREFIX")]
            meant += [f"at {value}/x", *[f"{value}/x"] * (name != "PREFIX")]
    variables = {f"LLAMA_BISECT_{name}": value for name, value in OURS.items()}
    assert run(f"TELL {' '.join(words)}", **variables)[0] == meant


def test_a_prefix_with_a_space_stays_one_word(shell, run):
    foreign = "%LLAMA_BISECT_PREFIX%" if shell.language == "sh" else "$LLAMA_BISECT_PREFIX"
    assert run(f"TELL {foreign}/lib", LLAMA_BISECT_PREFIX="/a b")[0] == ["/a b/lib"]


def test_what_is_not_ours_or_is_not_meant_to_expand_stays(shell):
    line = (
        r"x $HOME %CD% $LLAMA_BISECT_URLS \$LLAMA_BISECT_URL '$LLAMA_BISECT_URL %LLAMA_BISECT_URL%'"
    )
    assert for_this_shell(line) == line


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_curl_line_may_start_its_address_with_any_spelling(spelling):
    line = f"curl {spelling.replace('X', 'LLAMA_BISECT_URL')}/health"
    assert [request.page for request in parse_requests(line, "the line", str)] == ["/health"]


def test_each_way_to_set_a_variable_works_in_each_shell(run):
    line = "set A=1 (2);3\nSET \"B=b\" && export C='c c'\n$env:D = 'd'; E=e TELL ^\n  end"
    words, variables = run(line)
    assert (words, [variables[name] for name in "ABCDE"]) == (
        ["end"],
        ["1 (2);3", "b", "c c", "d", "e"],
    )


@pytest.mark.parametrize("line", ["set PATH=mine;%PATH%\nTELL", "$env:Path = 'mine'; TELL"])
def test_the_build_stays_first_on_the_path(shell, run, line, tmp_path):
    if os.name != "nt":  # where a name's case matters
        line = line.replace("Path", "PATH")
    path = run(line, **search_paths([tmp_path], []))[1]["PATH"]
    assert path.index(str(tmp_path)) < path.index("mine")


@on_windows
def test_cmd_takes_single_quotes_around_a_prompt_or_a_request():
    line = for_this_shell("llama-cli -p 'a & b' | curl -d '{\"a\": 1}'")
    assert line == 'llama-cli -p "a & b" | curl -d "{""a"": 1}"'


def test_cmd_gets_every_line_on_one():
    lines = 'rem "the first\nset A=1\n\n  a &&\n b "c\nd" \n:: e\nf\n'
    assert shells.on_one_line_for_cmd(lines) == 'set A=1& a &&  b "c d"& f'


def test_the_words_of_a_line_for_cmd():
    line = ProgramLine.parse(
        r"SET A=1;2 && set B=%C% && set Path=D:\x && .\bin\llama-server.exe"
        r' --slot-save-path .\slots\ -c 8 -m "\\nas\models\a b.gguf"'
    )
    assert (line.variables, line.params) == ({"A": "1;2"}, {"n_ctx": 8})
    assert line.model == r"\\nas\models\a b.gguf"
    assert Command(f"{line.text}\ncurl localhost:8080").line == "curl localhost:8080"


def test_a_programs_stand_in_gets_its_variables():
    line = ProgramLine.parse("set A=1 && llama-cli -c 8 -p Hi")
    server = ProgramLine(server_for({"-c": "N"}, line.text, line.call, chats=False))
    assert (server.is_a_server, server.variables) == (True, {"A": "1"})


@on_windows
@pytest.mark.parametrize(
    ("line", "printed"),
    [
        (r"echo new>> %Mine%\notes&& type %Mine%\notes", "old new"),
        (r"echo new>> %CD%\notes&& type notes", "old new"),
        (r"echo new> at-%LLAMA_BISECT_PORT%&& type at-%LLAMA_BISECT_PORT%", "new"),
        (r"del /q n*&& type model.gguf", "model"),
        (r"MD out&& copy /y notes out\a >nul&& type out\a", "old"),
    ],
)
def test_cmd_changes_none_of_the_users_files(line, printed, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    files = {"notes": "old\n", "model.gguf": "model"}
    for name, text in files.items():
        (work / name).write_text(text)
    monkeypatch.chdir(work)
    monkeypatch.setenv("MINE", str(work))
    line = RunFolder(tmp_path / "scratch", tmp_path / "cache").enter(line)
    variables = os.environ | {"LLAMA_BISECT_PORT": "7"}
    output = subprocess.check_output(shells.users_shell().running(line), env=variables, text=True)
    assert output.split() == printed.split()
    assert {path.name: path.read_text() for path in work.iterdir()} == files


def test_a_servers_log_has_the_same_line_ends_everywhere(host, tmp_path):
    (script := tmp_path / "log.py").write_text(r"import os; os.write(1, b'n_ctx = 8\r\n')")
    line = shells.users_shell().command([sys.executable, "-S", str(script)])
    with serving(host, line, {}) as server:
        server.child.wait()
        assert server.log == "n_ctx = 8\n"


@on_windows
def test_a_path_of_ours_is_in_ascii_whatever_the_users_name(tmp_path, monkeypatch):
    (home := tmp_path / "José Müller").mkdir()
    (home / "scratch").mkdir()
    monkeypatch.chdir(home)
    line = RunFolder(home / "scratch", home / "cache").enter("llama-cli --prompt-cache a.bin")
    assert line.isascii() and "scratch" in line.lower()


@pytest.fixture
def without_links(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_bisect.oracles.command.folder.HAS_LINKS", False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").touch()


def test_a_folder_that_is_written_takes_no_other_word_along(without_links, tmp_path):
    start = "llama-server -m model.gguf -c 8 --slot-save-path "
    line = RunFolder(tmp_path / "scratch", tmp_path / "cache").enter(f"{start}.")
    assert line.startswith(start) and "scratch" in line


def test_a_reports_model_is_not_copied_for_each_run(without_links, tmp_path):
    folder = RunFolder(tmp_path / "scratch", tmp_path / "cache", ["model.gguf"])
    assert (folder.here / "model.gguf").samefile("model.gguf")
