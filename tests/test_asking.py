"""`run --ask`, through a real terminal and on real servers."""

import contextlib
import json
import os
import re
import socket
import subprocess

import httpx2
import pytest

from llama_bisect import Command, Lab, run
from llama_bisect.inputs.requests import read_requests
from support.command import COMMAND, cli, heed_interrupts

pty = pytest.importorskip("pty")

HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


@pytest.fixture
def port():
    """It lies below those that the system hands out, so no other test gets it meanwhile."""
    for number in range(20_000 + os.getpid() % 10_000, 32_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", number)):
            return number
    raise AssertionError("no port is free")


@pytest.fixture
def line(tiny_llama, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"llama-server -m '{tiny_llama}' --chat-template chatml --host 0.0.0.0 --port {port}"


def try_it(port):
    """From b7327 on, a reply no longer has the name that the request gave the model."""
    asked = {"json": HI | {"model": "mine"}, "headers": {"authorization": "Bearer s3cret"}}
    with httpx2.Client(trust_env=False) as client:
        reply = client.post(f"http://127.0.0.1:{port}/v1/chat/completions", **asked).json()
    return "good" if reply["model"] == "mine" else "bad"


class Terminal:
    def __init__(self, *words):
        self.ours, theirs = pty.openpty()
        streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*COMMAND, *words], preexec_fn=heed_interrupts, **streams)
        os.close(theirs)

    def question(self):
        """What is shown up to the next one. It is empty once the command has ended."""
        shown = ""
        with contextlib.suppress(OSError):
            while not re.search(r" or \w+\? $", shown):
                shown += re.sub(
                    r"\x1b\[[\d;?]*\w", "", os.read(self.ours, 4096).decode(errors="replace")
                )
            return shown
        os.close(self.ours)
        return ""

    def answer(self, text):
        os.write(self.ours, f"{text}\n".encode())


def test_a_person_answers_undoes_interrupts_and_resumes(line, port):
    words = "run", "--repo", "conda-forge", "--good", "b6999", "--bad", "b7423", "--serve", line
    terminal = Terminal(*words, "--ask", "--record", "mine.json")
    for name in ("b6999", "b7423"):
        assert f"{name} is at http://127.0.0.1:{port}" in terminal.question()
        terminal.answer(try_it(port)[0])
    middle = re.search(r"b\d+ is at", terminal.question())[0]
    terminal.answer("perhaps")
    assert terminal.question().endswith("good, bad, skip or undo? ")
    terminal.answer("undo")
    assert "b7423 is at" in terminal.question()
    terminal.answer(try_it(port))
    assert middle in terminal.question()
    terminal.process.send_signal(2)
    assert not terminal.question() and terminal.process.wait() == 130
    assert [request.fields["model"] for request in read_requests("mine.json")] == ["mine"]

    terminal = Terminal(*words, "--ask", "--json")
    assert "b6999 good, b7423 bad" in terminal.question()
    terminal.answer("r")
    while shown := terminal.question():
        assert not re.search("(b6999|b7423) is at", shown)
        terminal.answer(try_it(port))
    result = json.loads(terminal.process.communicate()[0])
    assert result["changes"][result["culprit"]]["revision"] == "b7327"


def test_a_skip_gives_a_range_and_a_new_search_forgets_it(line):
    def person(verdicts):
        def ask(question, choices):
            return "new" if "new" in choices else verdicts[question.split()[0]]

        return Command(serve=line, ask=ask)

    with Lab(repo="conda-forge") as lab:
        for middle, status in (("skip", "range"), ("bad", "found")):
            lab.command = person({"b6999": "good", "b7126": middle, "b7327": "bad"})
            assert run(lab, "b6999", "b7327").status == status


def test_a_port_that_is_taken_is_told_before_any_build(line, port):
    with socket.create_server(("127.0.0.1", port)):
        done = cli("run", "--repo", "conda-forge", "--bad", "b7423", "--serve", line, "--ask")
    assert done.refused(2, f"port {port} cannot be used")
