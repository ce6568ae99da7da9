"""Have one build's server render and tokenize requests."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

import httpx2

from llama_bisect.aspects import IDS, PIECES
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.chat import without_dates
from llama_bisect.inputs.confinement import Confinement
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.shell_line import Call
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command import eras
from llama_bisect.oracles.command.endings import server_failure
from llama_bisect.oracles.command.server import Server, serving
from llama_bisect.oracles.command.trial import flags_of
from llama_bisect.oracles.probing import Record
from llama_bisect.oracles.prompts import prompt_aspects
from llama_build import Build, Host
from llama_build.native.lean.link import require_nothing_left_out
from llama_build.system.files import as_an_argument
from llama_build.system.shells import users_shell

_SETTINGS = ("--ctx-size", "256", "--parallel", "1", "--threads", "1", "-ngl", "0")


def _post(server: Server, page: str, timeout: float, **body: Any) -> Any:
    return server.request("POST", page, timeout, **body).raise_for_status().json()


def _refusal(answer: httpx2.Response) -> Observation:
    if answer.status_code == 404:
        detail = "its server has no /apply-template, which came in January 2025"
        return Observation(Outcome.UNSUPPORTED, detail=detail)
    try:
        detail = str(answer.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        detail = answer.text
    detail = f"HTTP {answer.status_code}, {' '.join(detail.split())[:300]}"
    return Observation(Outcome.ERROR, detail=detail)


def _render(server: Server, case: Case, timeout: float) -> Observation:
    prompt = _post(server, "/apply-template", timeout, content=case.text)["prompt"]
    prompt = without_dates(prompt, case.text.decode())
    asked = {"content": prompt, "add_special": case.add_special, "with_pieces": True}
    tokens = _post(server, "/tokenize", timeout, json=asked)["tokens"]
    pieces = [token["piece"] for token in tokens]  # a list of bytes where it is not UTF-8
    values = prompt_aspects(prompt, json.loads(case.text))
    values[IDS] = tuple(token["id"] for token in tokens)
    values[PIECES] = tuple(it.encode() if isinstance(it, str) else bytes(it) for it in pieces)
    return Observation(Outcome.OK, values)


def _until_it_fails(server: Server, cases: Sequence[Case], timeout: float) -> list[Observation]:
    results = []
    for case in cases:
        try:
            results.append(_render(server, case, timeout))
        except httpx2.HTTPStatusError as error:
            results.append(_refusal(error.response))
        except httpx2.TimeoutException:
            return [*results, Observation(Outcome.TIMEOUT)]
        except httpx2.TransportError:
            if server.has_died():
                return [*results, server_failure(server)]
            return [*results, Observation(Outcome.ERROR, detail="the server dropped the request")]
    return results


def render_all(
    host: Host,
    build: Build,
    model: ModelFile,
    line: str,
    cases: Sequence[Case],
    timeout: float,
    confinement: Confinement | None,
) -> list[Record]:
    """A server that dies or hangs is replaced for the remaining cases."""
    host.counts["probes"] += 1
    quote = shlex.join if confinement else users_shell().command
    path = str(as_an_argument(model.path))
    settings = quote(["--model", path, *_SETTINGS])
    confinement = confinement and Confinement(confinement.files | {path})

    def ask(call: Call) -> eras.Flags:
        return flags_of(host, build, build.program(call.name))

    line, _ = eras.adjusted(f"{line} {settings}", ask, pins_the_seed=False, chats=False)
    results: list[Observation] = []
    while remaining := cases[len(results) :]:
        with serving(host, line, build.environment(), confinement=confinement) as server:
            if server.becomes_healthy(timeout):
                results += _until_it_fails(server, remaining, timeout)
            else:
                results += [server_failure(server)] * len(remaining)
            require_nothing_left_out(server.log)
    return [("seen" if seen.ok else "passing", at, seen) for at, seen in enumerate(results)]
