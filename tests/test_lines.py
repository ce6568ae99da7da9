"""A reporter's line: its paths, its continuations, its flags in each era, and its files."""

import os
import socket
import subprocess

import pytest
from hypothesis import given, strategies

from llama_bisect import Command, InputError
from llama_bisect.inputs.pasted_line import for_this_shell, refuse_foreign_programs
from llama_bisect.inputs.server_flags import ServerFlags
from llama_bisect.oracles.command import eras
from llama_bisect.oracles.command.addresses import led_to, reaching
from llama_bisect.oracles.command.folder import RunFolder
from llama_build.system.shells import sh_command

pytestmark = pytest.mark.quick
on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs sh and links")

OLD = eras.flags_in(
    "-fa,   --flash-attn                     enable it (default: disabled)\n"
    "-s,    --seed SEED                      the seed\n"
    "--no-mmap                               read the model\n"
    "--mlock                                 keep it in memory\n"
    "--draft-max, --draft, --draft-n N       tokens to draft\n"
)
NEW = eras.flags_in(
    "-fa,   --flash-attn [on|off|auto]       whether to use it\n"
    "-s,    --seed SEED                      the seed\n"
    "-st,   --single-turn                    end after one turn\n"
    "-lm,   --load-mode MODE                 how to load\n"
    "-no-cnv, --no-conversation              no chat\n"
    "--spec-draft-n-max N                    tokens to draft\n"
    "--draft, --draft-n, --draft-max N       the argument has been removed. use another\n"
)


@on_posix
@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("./build/bin/llama-server -m x", "llama-server -m x"),
        ("$ /home/me/llama.cpp/bin/llama serve -m x", "llama serve -m x"),
        ('"C:\\My Files\\llama-cli.exe" -m x', "llama-cli -m x"),
        (".\\bin\\Release\\llama-cli -m x | curl.exe -d @-", "llama-cli -m x | curl -d @-"),
        (
            "A=1 B='2 3' taskset -c 0 ../llama-bench -m x",
            "A=1 B='2 3' taskset -c 0 llama-bench -m x",
        ),
        ("llama-cli \\\n  -m x \\ \r\n  -n 1\r\n", "llama-cli -m x -n 1\n"),
        ("llama-cli ^\r\n  -m x `\n  -n 1 \\ -t 1", "llama-cli -m x -n 1 -t 1"),
        ("sh -c './bin/llama-cli -m x'", "sh -c 'llama-cli -m x'"),
        ('echo "$(/opt/llama-tokenize -m x)"', 'echo "$(llama-tokenize -m x)"'),
        (".\\perplexity -m .\\a\\b.gguf -p a\\nb", "llama-perplexity -m ./a/b.gguf -p a\\nb"),
        ('set "A=1 2"\n$env:B = "3"; set -e', "export A='1 2'\nexport B=\"3\"; set -e"),
        ("PATH=/mine ./llama-cli", 'PATH="${PATH:+$PATH:}"/mine llama-cli'),
        ("llama-cli -p './llama-cli -m \\\n ^\n x' -m models/llama-cli", None),
        ("cat <<'END'\nit's ./llama-cli \\\n-m\nEND\n# ./llama-cli \\\ntrue", None),
    ],
)
def test_a_pasted_line_runs_the_builds_own_programs(line, meant):
    assert for_this_shell(line) == (meant or line)


@on_posix
@given(strategies.text("\\^`'\"$#|;&<>() \r\n"))
def test_no_adjustment_touches_a_prompt(prompt):
    prompt += " -fa ./llama-cli -x"
    quoted = "'" + prompt.replace("'", "'\\''") + "'"
    line = for_this_shell(f"./llama-cli -p {quoted} -fa")
    line, _ = eras.adjusted(line, lambda _: NEW, pins_the_seed=True, chats=False)
    assert line == f"llama-cli --seed 1 -p {quoted} -fa on"


def test_a_server_and_its_request_can_be_pasted_together():
    command = Command("./llama-server \\\n  -m x\n\ncurl localhost:8080")
    assert (command.serve, command.line) == ("./llama-server -m x", "curl localhost:8080")
    for line in (
        "llama-server --version",
        "llama-server -m x &\ncurl",
        "timeout 5 llama-server -m x",
    ):
        assert Command(line).serve is None


def test_a_requests_random_seed_is_pinned():
    line = """curl -d '{"seed": -1, "prompt": "\\"seed\\": -1"}'"""
    assert eras.adjusted(line, dict, True, False)[0] == line.replace("-1,", "1,")


def test_a_scripts_programs_are_built_and_a_path_in_it_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "try.sh"
    script.write_text("# was ./llama-cli\nllama-simple -m llama-2.gguf | grep llama-cpp-python")
    assert Command("sh try.sh").programs == ["llama-simple"]
    refuse_foreign_programs("sh try.sh")
    script.write_text("/my/build/bin/llama-simple -m x")
    with pytest.raises(InputError, match="write only llama-simple"):
        refuse_foreign_programs("sh try.sh")


@pytest.mark.parametrize(
    ("flags", "old", "new"),
    [
        ("-fa -m x", "-fa -m x", "-fa on -m x"),
        ("--flash-attn on", "-fa", "--flash-attn on"),
        ("-fa off -no-cnv", "", "-fa off -no-cnv"),
        ("--no-mmap", "--no-mmap", "--load-mode none"),
        ("--mlock -c 8 --no-mmap", "--mlock -c 8 --no-mmap", "-c 8 --load-mode mlock"),
        ("-lm mmap+mlock", "--mlock", "-lm mmap+mlock"),
        ("--draft 4", "--draft 4", "--spec-draft-n-max 4"),
        ("--spec-draft-n-max 4", "--draft-max 4", "--spec-draft-n-max 4"),
        ("--new-feature 1 --fit on", "--new-feature 1 --fit on", "--new-feature 1 --fit on"),
    ],
)
def test_flags_take_the_form_that_a_program_knows_and_no_other_is_dropped(flags, old, new):
    for takes, meant in ((OLD, old), (NEW, new)):
        line, notes = eras.adjusted(f"llama-cli {flags}", lambda _, it=takes: it, False, False)
        assert (line.split()[1:], bool(notes)) == (meant.split(), meant != flags)


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ("llama-cli -p a", ["-st", "--seed"]),
        ("llama-cli --temp 0.0 -st", []),
        ("llama-completion -s 5", []),
        ("llama-completion -s -1", ["--seed"]),
        ("llama-server --temp 0", ["--seed"]),
        ("llama-quantize a b; pkill llama-server -9", []),
    ],
)
def test_a_seed_is_pinned_and_a_chat_ends(line, added):
    adjusted, _ = eras.adjusted(line, lambda _: NEW, pins_the_seed=True, chats=True)
    assert {word for word in adjusted.split() if word[0] == "-"} - {*line.split()} == {*added}


@pytest.mark.parametrize(
    ("serve", "line", "meant"),
    [
        ("llama-server", "curl localhost:8080/x", "curl @/x"),
        (
            "x --port 5",
            "curl --url 'http://10.0.0.2:5/x' localhost:6",
            "curl --url 'http://@/x' localhost:6",
        ),
        ("x --port 5", "curl http://0.0.0.0:8080", "curl http://@"),
        ("x", 'curl $LLAMA_BISECT_URL localhost:9 -d \'{"a": "localhost:8080"}\'', None),
    ],
)
def test_a_client_is_led_to_our_server(serve, line, meant):
    assert led_to(7, serve, line) == (meant or line).replace("@", "127.0.0.1:7")


def test_a_script_never_talks_to_a_server_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as theirs:
        port = theirs.getsockname()[1]
        (tmp_path / "ask.py").write_text(f"post('http://localhost:{port}/completion')")
        client = reaching(1, f"llama-server --port {port}", "python ask.py")
        with pytest.raises(InputError, match=f"port {port} cannot be used"), client:
            pass


def test_only_what_bears_on_a_prompt_is_taken_from_a_servers_line():
    line = "./llama-server -m a.gguf -ngl 99 \\\n --reasoning-budget 0 --chat-template-file t.jinja"
    assert ServerFlags.parse(line) == ServerFlags(
        "a.gguf", "t.jinja", "--reasoning-budget 0", others=("-ngl",)
    )
    assert ServerFlags.parse("--chat-template chatml").names_a_template
    flags = ServerFlags.parse("export A=1\ncd x; B=2 llama-server --reasoning-budget=$A")
    variables = for_this_shell("export A=1\nB=2 x").removesuffix("x")
    assert (flags.variables, flags.for_the_prompt) == (variables, "--reasoning-budget=$A")


@on_posix
def test_what_a_program_writes_unasked_is_no_link_to_the_users_file(tmp_path, monkeypatch):
    names = ["ggml-model-Q8_0.gguf", *(f"ggml-model-0000{n}-of-00002.gguf" for n in "12")]
    (tmp_path / "work").mkdir()
    for name in names:
        (tmp_path / "work" / name).touch()
    monkeypatch.chdir(tmp_path / "work")
    folder = RunFolder(tmp_path / "scratch", tmp_path / "cache")
    folder.enter(f"llama-quantize {names[1]} Q8_0")
    assert sorted(os.listdir(folder.here)) == names[1:]


@on_posix
def test_a_prompt_that_names_a_written_file_stays(tmp_path):
    folder, path = RunFolder(tmp_path / "scratch", tmp_path / "cache"), tmp_path / "p"
    line = folder.enter(f"llama-cli --prompt-cache {path} -p {path}")
    assert line.endswith(f" -p {path}") and f"cache {path} " not in line


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@on_posix
@pytest.mark.parametrize(
    "line",
    [
        "echo more >> notes; cat notes",
        "sh change.sh; cat notes deep/inner new",
        "cat ../beside/kept; echo more >> ../beside/kept",
        "cat @/beside/kept; echo more | tee -a @/beside/kept @/beside/new; cat @/beside/new",
        "OUT=@/beside/kept; echo more >> $OUT; cat $OUT",
        "cat ~/kept; rm -r ~/kept deep/* large.gguf; ls deep",
        "cd @/beside && cat kept && rm kept && mkdir -p a/b && touch a/b/c && ls a/b",
        "ls -Ls large.gguf; echo small > large.gguf; cat large.gguf",
        "rm @/beside/*; ls @/beside",
        "for n in kept new; do echo more >> @/beside/$n; done; cat @/beside/*",
        'echo more >> "@/beside/$(echo kept)"; cat @/beside/kept',
        "sh @/beside/own.sh",
        "curl -so @/beside/kept file://@/work/notes; cat ~/kept",
        "rm @/b*/kept d*/inner; ls @/beside deep",
    ],
)
def test_each_run_starts_from_the_same_files_and_changes_none(line, tmp_path, monkeypatch):
    users, work = tmp_path / "users", tmp_path / "users/work"
    (work / "deep").mkdir(parents=True)
    (users / "beside").mkdir()
    for name in ("work/notes", "work/deep/inner", "beside/kept"):
        (users / name).write_text(f"{name}\n")
    (work / "change.sh").write_text(
        "for f in notes deep/inner new; do echo more >> $f; done\n: > large.gguf"
    )
    script = f'cd "$(dirname "$0")"; echo a >> kept; echo b | tee -a \\\n {work}/notes'
    (users / "beside/own.sh").write_text(f"{script}; cat kept {work}/notes")
    (work / "large.gguf").write_bytes(bytes(17 << 20))
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(users / "beside"))
    before, line = contents(users), line.replace("@", sh_command([str(users)]))

    def run(name):
        folder = RunFolder(tmp_path / name, tmp_path / "cache")
        printed = subprocess.check_output(folder.enter(line), shell=True, cwd=folder.here)
        return folder.as_the_users(printed)

    first, second = run("first"), run("second")
    assert contents(users) == before
    assert first == second == subprocess.check_output(line, shell=True)


@on_posix
def test_without_links_what_a_line_writes_is_still_kept_apart(tmp_path, monkeypatch):
    """This is what Windows gets."""
    monkeypatch.setattr("llama_bisect.oracles.command.folder.HAS_LINKS", False)
    (work := tmp_path / "work/deep").mkdir(parents=True)
    (work / "notes").write_text("old\n")
    (work / "read").write_text("read\n")
    monkeypatch.chdir(work.parent)
    before, folder = contents(work), RunFolder(tmp_path / "scratch", tmp_path / "cache")
    line = folder.enter("cd deep && echo new >> notes && cat notes read | tee copy")
    assert subprocess.check_output(line, shell=True, cwd=folder.here) == b"old\nnew\nread\n"
    assert contents(work) == before
