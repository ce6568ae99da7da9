"""Reading, recording and replaying requests."""

import json
import random
import shlex
import sys
import threading
from pathlib import Path

import pytest

from llama_bisect import Command, InputError
from llama_bisect.inputs.requests import (
    CHAT,
    Request,
    as_a_recording,
    parse_requests,
    read_requests,
)
from llama_bisect.oracles.command.client import requests_of, send
from llama_bisect.oracles.command.relay import Relay
from llama_bisect.oracles.command.server import Server
from llama_bisect.oracles.command.ties import Generation, Generations, Token, by_chance, up_to_a_tie
from support import stages
from support.command import cli
from support.servers import serve

HI = {"messages": [{"role": "user", "content": "it's é\n"}]}
BODY = json.dumps(HI, ensure_ascii=False)
URL = f"http://10.0.0.7:8080{CHAT}"


def parsed(text):
    return parse_requests(text, "the file", lambda name: {"b.json": BODY}[name])


@pytest.mark.quick
@pytest.mark.parametrize(
    "text",
    [
        BODY,
        f"```json\r\n{BODY}\r\n```\r\n",
        json.dumps(HI["messages"], indent=1),
        json.dumps(HI["messages"][0]),
        f"curl {URL} -d {shlex.quote(BODY)}",
        f"$ curl -sN -X POST '{URL}' \\\r\n -H 'Referer: http://a:1/b' \\\n"
        f" --data-raw {shlex.quote(BODY)} | jq",
        f"curl.exe {URL} ^\n --json {json.dumps(BODY, ensure_ascii=False)}",
        f"curl --url={URL} --data-binary @b.json",
        f"curl $HOST{CHAT} -d@b.json",
        f"curl {URL} -d @- <<'EOF'\n{BODY}\nEOF\n",
        f"curl '{URL}' --data-raw $'"
        + BODY.replace("\\", "\\\\").replace("'", "\\'").replace("é", "\\u00e9")
        + "'",
    ],
)
def test_a_chat_is_read_however_it_is_written(text):
    [request] = parsed(text)
    assert (request.method, request.page, request.fields) == ("POST", CHAT, HI)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fields", "page"),
    [
        ({"prompt": "a"}, "/completion"),
        ({"input": ["a"]}, "/v1/embeddings"),
        ({"input": "a", "max_output_tokens": 1}, "/v1/responses"),
        ({"query": "a", "documents": []}, "/v1/rerank"),
        ({**HI, "system": "a"}, "/v1/messages"),
    ],
)
def test_a_body_tells_its_page(fields, page):
    assert parsed(json.dumps(fields))[0].page == page


@pytest.mark.quick
def test_curl_lines_in_the_background_overlap_up_to_a_wait():
    line = f"curl {URL} -d @b.json"
    requests = parsed(f"{line} > a &\n{line} && {line}\nwait\n{line}")
    assert [request.overlaps for request in requests] == [(), (0,), (0,), ()]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no request"),
        ("[]", "holds no request"),
        ("[1]", "must hold a request"),
        ('{"content": "a"}', "write it as a curl line"),
        ('{"prompt": "a",}', "not valid JSON"),
        ("curl -d {}", "has no address"),
        (f'curl {URL} -d "$(cat secret)"', "not valid JSON"),
        ('{"format": 2, "requests": []}', "format 1"),
        ('{"format": 1, "requests": [{"page": "/a", "overlaps": [0]}]}', "request 1 is damaged"),
        ('{"format": 1, "requests": [{"page": "//host/a"}]}', "request 1 is damaged"),
        ('{"prompt": "a"}\n' * 1001, "limit of 1000"),
    ],
)
def test_a_bad_file_gets_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parsed(text)


@pytest.mark.quick
def test_a_recording_keeps_all_but_credentials(tmp_path):
    fields = {"prompt": "\ud83d key", "max_tokens": 1, "timings_per_token": True}
    secret = Request.of("/completion?api_key=s3cret&a=1", {**fields, "api_key": "s3cret"})
    odd = Request("/tokenize", b"\xff{", "PUT", (0,), (0,))
    (tmp_path / "a.json").write_bytes(b"\xef\xbb\xbf" + as_a_recording([secret, odd]))
    assert read_requests(tmp_path / "a.json") == [Request.of("/completion?a=1", fields), odd]


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(12))
def test_what_is_replayed_is_recorded_with_the_same_order_and_overlap(seed, host):
    """Each reply ends only once all that are to interrupt it have arrived."""
    draw, requests, still_open = random.Random(seed), [], []
    for at in range(5):
        still_open = [it for it in still_open if draw.random() < 0.6]
        requests.append(Request(f"/{at}", b"{}", "POST", tuple(still_open), tuple(still_open)))
        still_open.append(at)
    arrived = [threading.Event() for _ in requests]

    def answer(handler):
        at = int(handler.path[1:])
        handler.rfile.read(2)
        arrived[at].set()
        handler.reply(b"begun", "text/plain", length=30)
        later = [event for event, it in zip(arrived, requests, strict=True) if at in it.overlaps]
        handler.wfile.write(b"." * 25 * all(event.wait(20) for event in later))

    with serve(answer) as server, Relay(0, server.server_port).running() as relay:
        done, _ = send(Server(host, None, relay.port, None), requests, "", 60)
    recorded = requests_of(relay.exchanges)
    assert (done.status, [it.page for it in recorded]) == (0, [it.page for it in requests])
    for at, (again, request) in enumerate(zip(recorded, requests, strict=True)):
        assert set(request.interrupts) <= set(again.interrupts)
        waited_for = {*range(at)} - {*request.overlaps}
        assert waited_for.isdisjoint(again.overlaps)


@pytest.mark.quick
def test_a_step_with_no_probabilities_is_passed_over_but_is_never_a_tie():
    def sampled(*tokens):
        return Generations(lambda: [Generation(tokens, is_greedy=False, length=len(tokens))])

    one, other = Token(1, {1: 0.5, 2: 0.5}), Token(2, {1: 0.49, 2: 0.51})
    assert "at token 2" in by_chance(sampled(Token(1, {}), one), sampled(one, other))
    assert not by_chance(sampled(Token(1, {})), sampled(Token(2, {})))


@pytest.mark.quick
def test_a_text_that_leaves_its_lone_one_at_a_tie_is_rounding_only_where_the_builds_round_apart():
    def generation(drift, text):
        pieces = {1: "a", 2: "b", 3: "c"}
        tokens = [Token(1, {1: 0.5 + drift, 2: 0.4, 3: 0.1}, pieces)] * 3
        alone = Generation(tokens, length=3)
        return Generations(lambda: [alone if text == "aaa" else up_to_a_tie(alone, "aaa", text)])

    assert "near tie, at token 2" in by_chance(generation(0, "aaa"), generation(0.01, "abb"))
    assert "near tie, at token 2" in by_chance(generation(0, "aba"), generation(0.01, "abb"))
    assert not by_chance(generation(0, "aaa"), generation(0, "abb"))
    assert not by_chance(generation(0, "aaa"), generation(0.01, "acc"))


@pytest.mark.quick
@pytest.mark.parametrize(
    "given",
    [{"ask": print}, {"serve": "s", "record": "a"}, {"serve": "s", "line": "a", "ask": print}],
)
def test_a_client_needs_a_server_and_no_rival(given):
    with pytest.raises(InputError):
        Command(**given)


def test_openais_client_is_recorded_and_replayed_past_a_key(tiny_llama, tmp_path):
    client = shlex.join([sys.executable, str(Path(stages.__file__).with_name("two_streams.py"))])
    line = f"llama-server -m '{tiny_llama}' --chat-template chatml -c 512 -np 2 -t 1"
    given = ["run", "--repo", "conda-forge", "--good", "b8606", "--bad", "b8646", "--json"]
    given += ["--repeat", 1, "--serve", f"{line} --api-key sk-the-users-own"]
    recording = tmp_path / "client.json"
    cli(*given, "--exec", client, "--exit-code", "--record", recording)
    assert [it.fields["max_tokens"] for it in read_requests(recording)] == [150, 8]
    assert "sk-" not in recording.read_text()
    given += ["--match", r"\[DONE\]"]  # the texts vary with how the streams meet
    [bad] = cli(*given, "--request", recording).json["endpoints"][1]["results"]
    assert (bad["exit_status"], bad["output"].count("[DONE]")) == (0, 2)
