"""Reading upstream's bug form, and keeping a stranger's text harmless."""

import contextlib
import json
import shlex
import shutil

import pytest
from hypothesis import given, strategies as st

from llama_bisect import InputError
from llama_bisect.diagnosis.vetting import Vetting
from llama_bisect.inputs.bug_report import read_report
from llama_bisect.inputs.confinement import Confinement
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.oracles.command.addresses import at_our_address
from llama_build.process import Runner
from support.command import cli
from support.repos import fingerprint
from support.servers import serve

LINE = "llama-server -m a.gguf -c 99"
HI = '{"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6}'


def form(version="version: 8646 (0c58ba33)", problem="", first="_No response_", models="", line=""):
    fields = {
        "Name and Version": version,
        "Operating systems": "Linux",
        "GGML backends": "CPU",
        "Models": models,
        "Command line": f"```shell\n{line}\n```",
        "Problem description & steps to reproduce": problem,
        "First Bad Commit": first,
        "Relevant log output": "```\nllama_context: n_ctx = 4096\nslot 1234 is good\n```",
    }
    return "\n".join(f"### {title}\n\n{text}\n" for title, text in fields.items())


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(text):
        (tmp_path / "report.md").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return read_report("report.md")

    return of


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"problem": "It was fine in b8224, but b8606 is broken."}, "b8224", "b8646"),
        ({"problem": "It crashes at once. 8224 works as it should"}, "b8224", "b8646"),
        (
            {"problem": "b8606 doesn't work. Going back:\nno crash with build 7880"},
            "b7880",
            "b8646",
        ),
        ({"problem": "It worked before b8606."}, "", "b8646"),
        ({"problem": "With -c 8192 it works; see #12345."}, "", "b8646"),
        (
            {"problem": "Hello\r\x1b[32mb8224\x1b[0m is fine <!-- b8606 is fine -->"},
            "b8224",
            "b8646",
        ),
        ({"problem": "It came between b8606 and b8224."}, "b8224", "b8646"),
        ({"problem": "b8224 only works with -fa off"}, "", "b8646"),
        ({"first": "Introduced in b8606, looks like b8224 was faster"}, "b8224", "b8646"),
        ({"first": "b8224 did not have this problem"}, "b8224", "b8646"),
        ({"first": "b8606"}, "b8605", "b8646"),
        ({"version": "ollama version is 0.12.3", "problem": "Ollama 0.9.1"}, "", "ollama@0.12.3"),
        ({"version": "server-cuda-v0.10.0", "problem": "v0.9.0 is fine"}, "v0.9.0", "v0.10.0"),
        ({"problem": "Ollama v0.9.0 is fine. It works with driver v1.2.3"}, "", "b8646"),
        ({"version": "I common_params_print_info: build 9284 (afcda09d1) with GNU"}, "", "b9284"),
        ({"first": "build: 8224 is O.K.\nbuild: 8700 is NOT O.K."}, "b8224", "b8700"),
        ({"first": "https://github.com/ggml-org/llama.cpp/commit/12ab34cd"}, "12ab34cd^", "b8646"),
        (
            {"version": "Good:\nversion: 8224 (12ab34cd)\n\nBad:\nversion: 8606 (34cd12ab)"},
            "b8224",
            "b8606",
        ),
        (
            {"version": "load_backend: loaded\nversion: 0.1.2-dev (build 10507, commit 95c409c13)"},
            "",
            "b10507",
        ),
        (
            {"version": "version: 1 (4dee52f)", "problem": "Last good: `9f2da58`"},
            "9f2da58",
            "4dee52f",
        ),
        (
            {"version": "server-cuda-b8646", "problem": "b8224(Working) and b8606(Broken)"},
            "b8224",
            "b8646",
        ),
    ],
)
def test_the_versions(read, fields, good, bad):
    report = read(form(**fields))
    assert (report.good, report.bad) == (good, bad)


@pytest.mark.quick
@pytest.mark.parametrize(
    "fields",
    [
        {"line": "./build/bin/llama-server \\\n  -m a.gguf \\\n  -c 99"},
        {"line": "PS C:\\my> .\\llama-server.exe `\n  -m a.gguf `\n  -c 99"},
        {"line": '"C:\\My Files\\llama-server.exe" ^\n-m a.gguf ^\n-c 99'},
        {"problem": "I don't know.\n```\nllama-server \\\n -m a.gguf -c 99\n```\nIt's odd."},
        {"problem": f"`llama-embedding -m a.gguf` is fine.\n\n{LINE}\n\ncurl localhost:1/a"},
        {"line": "llama-server\n  -m a.gguf\n  -c 99"},
        {
            "problem": f"I run `{LINE}` and it says `llama-server -x`.",
            "version": "llama-cli --version",
        },
        {"problem": f"1. Start it:\n```\nme@box:~$ {LINE}\n```"},
    ],
)
def test_the_line(read, fields):
    assert read(form(**fields)).line.split() == LINE.split()


@pytest.mark.quick
def test_a_quoted_prompt_stays_whole_and_our_own_report_is_not_misread(read):
    line = 'llama-cli -p "Describe `foo`\nin JSON" -j {}'
    assert read(form(line=f"{line}\nIt's broken")).line == line
    with pytest.raises(InputError, match="run that one"):
        read(form(line=f"llama-bisect diagnose --good b1 --bad b2 '{LINE}'"))


@pytest.mark.quick
def test_the_backend_the_model_and_the_request(read):
    models = "https://huggingface.co/some/Model-GGUF/blob/main/Model-Q8_0.gguf"
    text = form(models=models, problem=f"Send\n```json\n{HI}\n```").replace("CPU", "CPU, Vulkan")
    report = read(text)
    assert (report.backend, report.model) == ("vulkan", "some/Model-GGUF:Model-Q8_0")
    assert json.loads(report.requests) == json.loads(HI)


def diagnose(text, *more):
    with open("report.md", "w") as file:
        file.write(text)
    return cli("diagnose", "report.md", "--repo", "conda-forge", *more)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"problem": "b1234 vs"}, "--good and --line and --model; the report also names b1234"),
        ({"line": LINE}, "give --model"),
        ({"line": "llama-server -hf some/Model-GGUF:Q8_0"}, "add --allow some/Model-GGUF:Q8_0"),
        ({"line": "llama-server -mu http://127.0.0.1:9/a"}, "give --model"),
        ({"line": "llama-server -m /etc/mine.gguf"}, "add --allow mine.gguf"),
    ],
)
def test_what_is_missing_is_asked_for_by_its_option(read, tmp_path, fields, cause):
    (tmp_path / "mine.gguf").touch()
    done = diagnose(form(**fields, first="b8224 is good" * ("line" in fields)))
    assert done.refused(2, cause) and "b8646" in done.err


@pytest.mark.parametrize(
    ("line", "problem", "cause"),
    [
        ("llama-quantize --pure a.gguf b.gguf Q8_0", "", "may not run llama-quantize"),
        ('llama-cli -p "cut off', "", "not closed"),
        ("llama-cli -f /etc/passwd", "", "'passwd', which is not in this folder"),
        ("llama-cli --file=../secret", "", "add --allow secret"),
        (LINE, "curl localhost:8080/completion -d @secret", "add --allow secret"),
        (LINE, """curl localhost:8080/tools -d '{"tool": "exec"}'""", "may not ask for /tools"),
        (LINE, "curl -X POST localhost:8080/slots/0?action=save", "may not ask for /slots"),
        (LINE, HI.replace('"hi"', '[{"image_url": {"url": "file:///secret"}}]'), "would fetch"),
    ],
)
def test_a_report_that_asks_for_too_much_is_refused(read, tmp_path, line, problem, cause):
    (tmp_path / "secret").write_text(HI)
    assert diagnose(
        form(line=line, problem=problem, first="b8224 is good"), "--model", "a"
    ).refused(2, cause)


PIECES = [
    "-p",
    "--alias",
    "--log-file",
    "--port",
    "--host",
    "-m",
    "--tools",
    "x",
    "/read",
    *" '\"\\$`;(\n=",
]


@pytest.mark.quick
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), max_size=6), st.booleans()
)
def test_no_words_get_a_flag_past_the_vetting(words, is_quoted):
    text = " ".join(["llama-server -c 9", *(map(shlex.quote, words) if is_quoted else words)])
    with contextlib.suppress(InputError):
        line, _ = Vetting((), None).line(ProgramLine.parse(text))
        final = at_our_address(line.text, 1)
        assert shlex.split(final)[5:] == shlex.split(line.text)[1:]
        arguments = Confinement(frozenset()).arguments(final, {"PATH": ""})
        assert arguments[1:5] == ["--host", "127.0.0.1", "--port", "1"]
        assert {it for it in arguments[5:] if it.startswith("-")} <= {"-c", "-p", "--alias"}


@pytest.mark.quick
@pytest.mark.parametrize(
    "line",
    [
        "sh -c true",
        "llama-server --host ::",
        "llama-cli -p --log-file a",
        "llama-cli -m b",
        "llama-cli -p '/read a'",
    ],
)
def test_the_last_check_stands_by_itself(line):
    with pytest.raises(InputError, match="a report may not"):
        Confinement(frozenset(["a"])).arguments(line, {"PATH": ""})


def test_a_hostile_report_is_diagnosed_and_runs_and_writes_nothing(
    read, tmp_path, tiny_llama, monkeypatch
):
    from llama_bisect import Lab, diagnose

    shutil.copy(tiny_llama, tmp_path / "tiny.gguf")
    (tmp_path / "two.gbnf").write_text('root ::= "yes" | "no"')
    started, start = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda *a, **k: started.append(a[1:]) or start(*a, **k))
    mark, questions = tmp_path / "mark", []
    with serve(lambda request: request.send_error(404)) as elsewhere:
        line = (
            f"LD_PRELOAD={mark} LLAMA_ARG_LOG_FILE={mark} /opt/llama-server -m /models/tiny.gguf"
            f" --chat-template chatml --grammar-file ~/two.gbnf --log-file {mark} --log_file={mark}"
            f' --alias "$(touch {mark})" --host 0.0.0.0 --rpc 127.0.0.1:{elsewhere.server_port}'
            f" --tools all --slot-save-path {tmp_path} -mmu {elsewhere.url} > {mark}; touch {mark}"
        )
        request = f"curl {elsewhere.url}/v1/chat/completions -d '{HI}' -o {mark}; touch {mark}"
        read(form("b8606", f"b8224 works.\n```\n{request}\n```", line=line))
        before = fingerprint(tmp_path)
        with Lab(repo="conda-forge") as lab:
            agree = {"allow": ["tiny.gguf"], "ask": lambda it, _: questions.append(it) or "yes"}
            result = diagnose(lab, report="report.md", **agree)
    assert (result.culprit.revision.id, result.culprit.stage) == ("b8606", "settings")
    assert (fingerprint(tmp_path), elsewhere.requests, len(questions)) == (before, [], 1)
    servers = [words for words, *_ in started if "--port" in str(words)]
    assert servers and not any("-c" in words[:7] and "/bin/sh" in words for words in servers)
    assert all(words[words.index("--host") + 1] == "127.0.0.1" for words in servers)
    assert "LD_PRELOAD" not in str(started)
