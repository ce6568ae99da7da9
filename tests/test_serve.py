"""`--serve`, with a stand-in's server."""

import json
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from llama_bisect.oracles.command.addresses import at_our_address
from llama_bisect.oracles.command.replies import without_passing_fields
from support.command import cli
from support.examples import REQUEST
from support.standins import FAULT, cmake

SCRIPT = Path(__file__).with_name("support") / "standin_server.py"
SERVER = f'{sys.executable} -I -S {SCRIPT} "$(llama-tokenize ab)"'
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")


@pytest.fixture
def fault(standin):
    return standin.commit("Fault", FAULT)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("llama-server -m x", "llama-server --host @ --port 7 -m x"),
        (
            "A=1 llama-server --port 8080 --host=0.0.0.0 -m x 2>&1",
            "A=1 llama-server --host @ --port 7 -m x 2>&1",
        ),
        (
            '"$P/bin/llama-server" -m llama-server.gguf',
            '"$P/bin/llama-server" --host @ --port 7 -m llama-server.gguf',
        ),
        ("llama serve -hf a/b", "llama serve --host @ --port 7 -hf a/b"),
        (
            "llama-server --port $LLAMA_BISECT_PORT",
            "llama-server --host @ --port $LLAMA_BISECT_PORT",
        ),
        ("./start.sh --port 1", None),
        ('./start.sh "--host" "$(hostname -i)" -v', './start.sh "--host" @ -v'),
        ("sh -c 'LLAMA_ARG_HOST=:: ./start.sh'", "sh -c 'LLAMA_ARG_HOST=@ ./start.sh'"),
    ],
)
def test_a_server_is_given_our_address(line, meant):
    assert at_our_address(line, 7) == (meant or line).replace("@", "127.0.0.1")


@pytest.mark.quick
@pytest.mark.parametrize("form", ["{}", "data: {}\n\ndata: [DONE]\n", "{0}{0}", "HTTP 200\n[{}]"])
def test_ids_and_timings_do_not_count_and_all_else_does(form):
    def reply(run=0, text="é", token=5):
        call = {"id": f"call{run}", "function": {"arguments": '{"id": "kept"}'}}
        choice = {"content": text, "tool_calls": [call], "logprobs": [{"id": token}]}
        passing = {"id": f"c-{run}", "created": run, "system_fingerprint": f"b{run}"}
        passing["media_marker"] = f"<__media_{run}__>"
        body = {**passing, "choices": [choice], "timings": {"predicted_ms": run}}
        return without_passing_fields(form.format(json.dumps(body, indent=run or None)).encode())

    assert reply(1) == reply(2) == reply()
    assert len({reply(), reply(text="e"), reply(token=6)}) == 3
    assert "é".encode() in reply() and b"kept" in reply()


@pytest.mark.quick
@pytest.mark.parametrize("text", [b"", b'{"cut": "off', b'{"a":' * 100_000, b"plain { text }\r\n"])
def test_what_is_no_json_stays(text):
    assert without_passing_fields(text) == text


@needs_curl
def test_a_change_in_replies_is_found_and_no_server_is_left(standin, fault, tmp_path):
    pids, proxy = tmp_path / "pids", "http://127.0.0.1:1"
    line = 'curl -s "$LLAMA_BISECT_URL"'
    done = standin.bisect_command(line, "--serve", SERVER, PIDS=pids, http_proxy=proxy)
    assert done.named == [fault]
    assert json.loads(done.json["changes"][0]["after"]["output"]) == {"tokens": ["98", "99"]}
    assert "--serve" in done.json["command"]
    assert len(pids.read_text().split()) == done.json["stats"]["probes"]
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.read_text().split())


@needs_curl
def test_a_server_that_dies_is_a_crash_with_its_log(standin, fault, tmp_path):
    line, report = 'curl -s "$LLAMA_BISECT_URL/die" || true', tmp_path / "bug.md"
    done = standin.bisect_command(line, "--serve", SERVER, "--report", report)
    after = done.json["changes"][0]["after"]
    assert (done.named, after["outcome"], after["signal"]) == ([fault], "crash", "SIGABRT")
    assert "GGML_ASSERT(<slot>)" in after["log"]
    assert "GGML_ASSERT(<slot>)" in report.read_text()


@needs_curl
@pytest.mark.parametrize("way", [(), ("--crashes",), ("--match", "code"), ("--metric", "time")])
def test_a_request_that_both_servers_refuse_is_no_all_clear(standin, fault, way):
    line = 'curl -s "$LLAMA_BISECT_URL/typo"'
    result = standin.bisect_command(line, "--serve", SERVER, "--repeat", 2, *way).json
    assert result["status"] in ("untestable", "good-fails")
    assert "File Not Found" in result["message"]


@needs_curl
def test_an_error_in_a_reply_weighs_as_a_failure(standin, fault):
    line = 'curl -s "$LLAMA_BISECT_URL/refuse"'
    [change] = standin.bisect_command(line, "--serve", SERVER).json["changes"]
    assert (change["revision"], change["weight"]) == (fault, 1)


@needs_curl
def test_a_real_server_is_compared_and_leaves_no_process(tiny_llama, tmp_path):
    (tmp_path / "request.json").write_text(json.dumps(REQUEST))
    line = f"curl -s $LLAMA_BISECT_URL/v1/chat/completions -d @{tmp_path}/request.json"
    model = shutil.copy(tiny_llama, tmp_path / "served.gguf")
    ends = ("--repo", "conda-forge", "--good", "b7880", "--bad", "b8224", "--repeat", 2)
    server = f"llama-server -m {model} -t 1 --port 8080 --chat-template chatml"
    done = cli(
        "run",
        *ends,
        "--serve",
        server,
        "--exec",
        line,
        "--match",
        r'"(?:content|finish_reason)":"[^"]*"',
        "--json",
    )
    assert done.json["status"] == "no-change"
    assert "length" in done.json["endpoints"][0]["results"][0]["output"]
    # Any process of the machine may end while it is read, and then has no command line.
    lines = [it.info["cmdline"] for it in psutil.process_iter(["cmdline"], ad_value=[])]
    assert not any(str(model) in line for line in lines)


def test_memory_is_the_servers(standin, fault):
    done = standin.bisect_command("true", "--serve", SERVER, "--metric", "memory", HEAVY=1)
    [effect] = done.json["changes"][0]["effects"]
    assert effect["after"] - effect["before"] == pytest.approx(100, abs=5)


@pytest.mark.parametrize(
    ("server", "said"),
    [("echo no such model; exit 1", "no such model"), ("sleep 60", "never answered")],
)
def test_a_server_that_does_not_start(standin, fault, server, said):
    done = standin.bisect_command("true", "--serve", server, "--timeout", 0.3, "--repeat", 2)
    assert (done.json["status"], said in done.json["message"]) == ("good-fails", True)


def served(standin, server, line="true", *more):
    """What was seen at the good end."""
    standin.notes(1)
    done = standin.bisect_command(line, "--serve", server, "--repeat", 2, *more)
    return done.json["endpoints"][0]["results"][0]


@needs_curl
def test_a_host_is_replaced_even_beside_our_port(standin):
    server = f"{SERVER} --host 0.0.0.0 --port $LLAMA_BISECT_PORT"
    assert served(standin, server, 'curl -s "$LLAMA_BISECT_URL/host"')["output"] == "127.0.0.1"


def test_a_health_reply_that_never_ends_is_a_time_out(standin):
    assert (
        served(standin, f"DRIP=/health {SERVER}", "true", "--timeout", 0.5)["outcome"] == "timeout"
    )


def test_a_huge_log_takes_no_disk_and_its_end_is_kept(standin, empty_cache):
    seen = served(standin, 'head -c 40000000 /dev/zero; echo; du -sk "$LLAMA_BISECT_CACHE"')
    assert int(seen["log"].splitlines()[-1].split()[0]) < 20_000


@pytest.fixture
def template(standin, tiny_llama, tmp_path):
    """Gives the stand-in a `llama-server`, and returns the options that watch it."""
    program = f'execl("{sys.executable}", "python", "-IS", "{SCRIPT}", "97", (char *) 0);'
    (standin.path / "server.cpp").write_text(f"#include <unistd.h>\nint main() {{ {program} }}")
    standin.commit("Add a server", cmake("add_executable(llama-server server.cpp)"))
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "hi"}]')
    files = ("--chat-template", tmp_path / "chat.jinja", "--chat", tmp_path / "chat.json")
    return "--watch", "template", "--model", tiny_llama, *files


def test_a_prompt_that_never_ends_is_a_time_out(standin, template):
    given = ("--repo", standin, *template, "--timeout", 2, "--json")
    done = cli("compare", "master", *given, DRIP="/apply-template")
    assert done.json["columns"][0]["results"][0]["outcome"] == "timeout"


def test_a_script_reaches_the_server_at_the_users_own_port(standin, fault, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    code = f"import http.client as h\nc = h.HTTPConnection('localhost', {port})\n"
    (tmp_path / "ask.py").write_text(f"{code}c.request('GET', '/')\nprint(c.getresponse().read())")
    line, server = f"{sys.executable} -IS ask.py", f"{SERVER} --port {port}"
    assert standin.bisect_command(line, "--serve", server, cwd=tmp_path).named == [fault]


def test_a_server_that_gets_no_request_gives_no_all_clear(standin, fault):
    result = standin.bisect_command("echo done", "--serve", SERVER, "--repeat", 2).json
    assert result["status"] == "untestable" and "no request" in result["message"]
