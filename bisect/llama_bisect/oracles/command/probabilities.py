"""Ask a build's server to generate a run's text again, and to tell each token's probability."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from llama_bisect.aspects import Key
from llama_bisect.inputs.cases import Case, process_escapes
from llama_bisect.inputs.pasted_line import for_this_shell, settings_before
from llama_bisect.inputs.requests import CHAT, COMPLETION
from llama_bisect.inputs.shell_line import Call, calls_in
from llama_bisect.oracles.command.eras import Flags
from llama_bisect.oracles.command.generated import NO_USABLE_REPLY, Request, tokens_of
from llama_bisect.oracles.command.relay import Exchange
from llama_bisect.oracles.command.replies import Answer, answer_in, split_replies
from llama_bisect.oracles.command.server import Server
from llama_bisect.oracles.command.text import as_on_a_screen
from llama_bisect.oracles.command.ties import Generation, up_to_a_tie
from llama_bisect.oracles.command.trial import Ran, Trial, flags_of
from llama_bisect.oracles.prompts import prompt_aspects
from llama_build import upstream

_CANDIDATES = 40  # the default of --top-k
_GENERATES = ("/completion", "/completions", "/infill")
_NOT_FOR_THE_SERVER = ("-p", "--prompt", "-f", "--file", "-sys", "--system-prompt", "--log-file")
_HEADERS = ("authorization", "x-api-key")
_OWN_PAGE = re.compile(r"(/v1)?(/chat)?/(completions?|infill)$")
# Bytes at the end that look like a cut character are in a whole reply, but are never streamed.
_HELD_BACK = re.compile(r"(\ufffd[^\ufffd]{0,2}){1,64}\Z")


def _is_greedy(request: Request, call: Call | None) -> bool:
    temperature = request.get("temperature", call and call.value("--temp", "--temperature"))
    top_k = request.get("top_k", call and call.value("--top-k"))
    with contextlib.suppress(ValueError):
        return str(top_k) == "1" or float(str(temperature)) <= 0
    return False


def _generate(
    server: Server, page: str, request: Request, call: Call | None, timeout: float, **more: Any
) -> tuple[Generation, Answer] | None:
    """None if the server gives no probabilities, as none did in this form before 2025."""
    is_greedy = _is_greedy(request, call)
    asked = {
        key: it for key, it in request.items() if "logprobs" not in key and "stream" not in key
    }
    asked |= {"n_probs": _CANDIDATES, "post_sampling_probs": not is_greedy}
    prefix = _OWN_PAGE.sub("", page)

    def post(name: str, fields: Request) -> Request:
        return dict(server.request("POST", prefix + name, timeout, json=fields, **more).json())

    with contextlib.suppress(*NO_USABLE_REPLY):
        reply = post(page.removeprefix(prefix), asked)
        answer = answer_in([reply])
        was_cut = answer.finish_reason in ("length", "limit")
        tokens = tokens_of(post, asked, reply, answer)
        length = answer.generated_tokens or len(tokens)
        return Generation(
            tokens, is_greedy, answer.prompt_tokens, length, was_cut, answer[:4]
        ), answer
    return None


def _as_a_chat(request: Request) -> Request:
    """Anthropic's and OpenAI's newer endpoints give no probabilities."""
    messages = request.get("messages") or request.get("input")
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if system := request.get("system") or request.get("instructions"):
        messages = [{"role": "system", "content": system}, *(messages or ())]
    limit = request.get("max_tokens") or request.get("max_output_tokens") or -1
    sampling: Request = {
        key: request[key] for key in ("temperature", "top_k", "top_p") if key in request
    }
    return {"messages": messages, "max_tokens": limit, **sampling}


def _generating(exchange: Exchange) -> tuple[str, Request] | None:
    """The page and the request that generate what this exchange did, if it did."""
    page, request = exchange.page.partition("?")[0], None
    with contextlib.suppress(ValueError):
        request = json.loads(exchange.body)
    if not isinstance(request, dict):
        return None
    if page.endswith(("/messages", "/responses")):
        return page.rpartition("/")[0] + "/chat/completions", _as_a_chat(request)
    return (page, request) if page.endswith(_GENERATES) else None


def _prompt_of(
    server: Server, page: str, request: Request, timeout: float, headers: dict[str, str]
) -> dict[Key[Any], Any]:
    if "messages" in request:
        page = _OWN_PAGE.sub("/apply-template", page)
        with contextlib.suppress(*NO_USABLE_REPLY):
            reply = server.request("POST", page, timeout, json=request, headers=headers).json()
            return prompt_aspects(reply["prompt"], request)
    return {}


def _of_a_reply(generation: Generation, again: Answer, first: Answer) -> Generation:
    for texts in ((again.reasoning, first.reasoning), (again.text, first.text)):
        own_text, text = (_HELD_BACK.sub("", it) for it in texts)
        if own_text != text:
            return up_to_a_tie(generation, own_text, text)
    return generation


def _of_a_server(
    server: Server, exchanges: Sequence[Exchange], call: Call | None, timeout: float
) -> list[Generation]:
    """One has no tokens unless the server generates the same again."""
    generations, variants = [], []
    for exchange in exchanges:
        headers = {name: value for name, value in exchange.headers.items() if name in _HEADERS}
        if not (asked := _generating(exchange)):  # it may change what the next one gives
            with contextlib.suppress(httpx2.HTTPError):
                body = {"content": bytes(exchange.body), "headers": headers}
                server.request(exchange.method, exchange.page, timeout, **body)
            continue
        generate = partial(_generate, server, asked[0], call=call, timeout=timeout, headers=headers)
        again, (replies, _) = (
            generate(asked[1]),
            split_replies(exchange.reply.decode("utf-8", "replace")),
        )
        generation = (
            _of_a_reply(*again, answer_in(replies[0])) if again and replies else Generation()
        )
        prompt = _prompt_of(server, *asked, timeout, headers)
        generations.append(replace(generation, prompt=prompt))
        if not _is_greedy(asked[1], call):  # a greedy text meets a tie far later, if at all
            variants.append(partial(generate, asked[1] | {"temperature": 0}))
    greedy = (again[0] if (again := variant()) else Generation() for variant in variants)
    return generations + [replace(each, is_a_variant=True) for each in greedy]


def _requests_for(call: Call, here: Path) -> Iterator[tuple[str, Request]]:
    """Whether a program took its prompt as a chat depends on its era and on the model."""
    prompt, request = call.value("-p", "--prompt"), dict[str, Any]()
    if file := call.value("-f", "--file"):
        prompt = (here / file).read_text(encoding="utf-8", errors="replace").removesuffix("\n")
    if call.name == "llama-simple":
        taken = {word for it in call.options for word in (it.flag, it.value)}
        prompt = " ".join(word.text for word in call.arguments if word not in taken)
        request = {"temperature": 0, "n_predict": int(call.value("-n") or 32)}
    elif not call.find("--no-escape"):
        prompt = process_escapes(Case(prompt.encode(errors="replace"))).text.decode(
            errors="replace"
        )
    if call.name != "llama-simple" and not call.find("-no-cnv", "--no-conversation"):
        system = call.value("-sys", "--system-prompt")
        yield CHAT, _as_a_chat({"messages": prompt, "system": system})
    yield COMPLETION, {"prompt": prompt, **request}


def server_for(takes: Flags, line: str, call: Call, chats: bool) -> str:
    """The line of a server with the program's variables and settings."""
    options = [it for it in call.options if it.flag.raw in takes.keys() - _NOT_FOR_THE_SERVER]
    uses_jinja = call.find("--jinja") or (chats and call.name == "llama-cli")
    front = settings_before(line, call) + line[call.step.words[0].start : call.program[0].start]
    words = ["--parallel 1", *["--no-jinja"] * (not uses_jinja), *(it.raw for it in options)]
    return f"{front}llama-server {' '.join(words)}"


def _as_printed(text: str) -> str:
    """A program streams its text, and cannot print a null character."""
    return as_on_a_screen(_HELD_BACK.sub("", text).replace("\0", "")).strip()


def _of_a_program(trial: Trial, line: str, call: Call, printed: str) -> Generation:
    takes = flags_of(trial.host, trial.build, trial.build.program("llama-server"))
    started = trial.started(server_for(takes, line, call, trial.chats))
    with started as (server, folder), contextlib.suppress(OSError, ValueError):
        server.becomes_healthy(trial.timeout)
        for page, request in _requests_for(call, folder.here):
            again = _generate(server, page, request, call, trial.timeout)
            if again and all(_as_printed(text) in printed for text in again[1][:2]):
                return again[0]
    return Generation()


def replay(trial: Trial, ran: Ran) -> Sequence[Generation]:
    if serve := trial.command.serve:
        call = next(iter(calls_in(for_this_shell(serve))), None)
        with trial.started(serve) as (server, _):
            server.becomes_healthy(trial.timeout)
            return _of_a_server(server, ran.exchanges, call, trial.timeout)
    assert ran.done
    line = for_this_shell(trial.command.line)
    printed = as_on_a_screen(ran.done.output.decode(errors="replace"))
    calls = [call for call in calls_in(line) if call.name in upstream.GENERATING]
    return [_of_a_program(trial, line, call, printed) for call in calls]
