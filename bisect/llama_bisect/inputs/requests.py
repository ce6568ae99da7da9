"""Requests to a server: read them from JSON, `curl` lines or a recording, and write a recording."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from llama_bisect.inputs.cases import CASE_LIMIT, Case, process_escapes, text_fields
from llama_bisect.inputs.files import StrPath, parse_json, read_text
from llama_bisect.inputs.shell_line import VARIABLE, Step, joined, steps_of
from llama_build import InputError

CHAT, COMPLETION, EMBEDDINGS, RERANK = (
    "/v1/chat/completions",
    "/completion",
    "/v1/embeddings",
    "/v1/rerank",
)
FORMAT = 1
_MOST_REQUESTS = 1000
_CREDENTIAL = re.compile(r"(?i)(api[-_]?)?key|(\w+[-_])?(token|secret|password)|authorization")
_NO_CREDENTIAL = re.compile(r"(?i)(bos|eos|per|stop)[-_]token|\w+_per_token")
_DATA = ("-d", "--data", "--data-raw", "--data-binary", "--data-ascii", "--json")
_URL = re.compile(
    rf"(?:https?://[^/\s]+|[\w.\[\]:-]+:\d+|localhost|{VARIABLE.pattern})(?P<page>/\S*)"
)
_PAGE = re.compile(r"/(?!/)[!-~]*")  # after two slashes a client would read a host
_HERE_DOCUMENT = re.compile(r"""<<-? *["']?(\w+)["']?[^\n]*\n(.*?)\n\t*\1\r?$""", re.S | re.M)
_ESCAPED_STRING = re.compile(r"(?<=\s)\$'((?:\\.|[^'\\])*)'", re.DOTALL)
_OF_RESPONSES = {"instructions", "max_output_tokens", "tools", "reasoning", "stream", "temperature"}


@dataclass(frozen=True)
class Request:
    """It is sent once all earlier ones have been answered, but for those that it `overlaps`."""

    page: str
    body: bytes = b""
    method: str = "POST"
    overlaps: tuple[int, ...] = ()
    """The indexes of the earlier requests that were still open when it was sent."""
    interrupts: tuple[int, ...] = ()
    """Those among them whose replies had begun."""

    @classmethod
    def of(cls, page: str, fields: object) -> "Request":
        text = json.dumps(fields, ensure_ascii=False)
        return cls(page, text.encode(errors="backslashreplace"))  # which is JSON's escape too

    @property
    def fields(self) -> dict[str, Any]:
        """Those of its body, if that is a JSON object."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(self.body), dict):
                return fields
        return {}

    @property
    def is_a_chat(self) -> bool:
        page = self.page.partition("?")[0]
        return page.endswith(("/chat/completions", "/apply-template")) and "messages" in self.fields


def _page_for(fields: dict[str, Any], name: object) -> str:
    given = fields.get("input")
    has_turns = isinstance(given, list) and any(isinstance(item, dict) for item in given)
    if "messages" in fields:
        return "/v1/messages" if "system" in fields else CHAT
    if "input_prefix" in fields:
        return "/infill"
    if "prompt" in fields:
        return COMPLETION
    if "query" in fields:
        return RERANK
    if "input" in fields:
        return "/v1/responses" if has_turns or fields.keys() & _OF_RESPONSES else EMBEDDINGS
    raise InputError(
        f'{name} has no "messages", "prompt", "input" or "query", so it does not tell which page'
        " it is for: write it as a curl line"
    )


def _recorded(record: Any, index: int) -> Request:
    page, method = record["page"], record.get("method", "POST")
    if not _PAGE.fullmatch(page) or not re.fullmatch("[A-Z]+", method):
        raise ValueError("its page or its method is not valid")
    overlaps, interrupts = (tuple(record.get(key, ())) for key in ("overlaps", "interrupts"))
    if not set(interrupts) <= set(overlaps) <= set(range(index)):
        raise ValueError("it can overlap only earlier requests, and interrupt only those")
    body = record.get("text", "").encode()
    if "text_hex" in record:
        body = bytes.fromhex(record["text_hex"])
    elif "body" in record:
        body = Request.of(page, record["body"]).body
    return Request(page, body, method, *(tuple(map(int, it)) for it in (overlaps, interrupts)))


def _from_a_recording(recording: dict[str, Any], name: object) -> Iterator[Request]:
    if recording.get("format") != FORMAT or not isinstance(recording["requests"], list):
        raise InputError(f"{name} is not a recording of format {FORMAT}")
    for index, record in enumerate(recording["requests"]):
        try:
            yield _recorded(record, index)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{name}: request {index + 1} is damaged ({error})") from error


def _from_json(text: str, name: str) -> list[Request]:
    values = [value for _, value in parse_json(text, name)]
    values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not all(isinstance(value, dict) for value in values):
        raise InputError(f"{name} must hold a request, or a list of messages")
    if len(values) == 1 and "requests" in values[0]:
        return list(_from_a_recording(values[0], name))
    if values and all("role" in value for value in values):
        values = [{"messages": values}]
    return [Request.of(_page_for(fields, name), fields) for fields in values]


def _from_curl(step: Step, name: str, read: Callable[[str], str]) -> Request:
    words, page, method, body = [word.text for word in step.from_the_program[:0:-1]], "", "", ""
    while words:
        word = words.pop()
        flag, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if flag in (*_DATA, "-X", "--request") and (value or words):
            value = value or words.pop()
            if flag not in _DATA:
                method = value.upper()
            else:
                body = read(value[1:]) if value[:1] == "@" and flag != "--data-raw" else value
        elif flag in ("-e", "--referer", "-x", "--proxy", "-H", "--header") and not value:
            del words[-1:]
        elif url := _URL.fullmatch(word.removeprefix("--url=")):
            page = url["page"]
    if not _PAGE.fullmatch(page) or not re.fullmatch("[A-Z]*", method):
        raise InputError(f"{name}: a curl line has no address such as localhost:8080{CHAT}")
    if body:
        parse_json(body, f"{name}: what curl sends to {page}")
    return Request(page, body.encode(), method or ("POST" if body else "GET"))


def _as_a_plain_string(found: re.Match[str]) -> str:
    """Browsers write `$'…'` when they copy a request for curl."""
    text = re.sub(r"\\\\|\\u(\w{4})", lambda it: chr(int(it[1], 16)) if it[1] else it[0], found[1])
    text = process_escapes(Case(text.encode(errors="replace"))).text.decode(errors="replace")
    return "'" + text.replace("'", "'\"'\"'") + "'"


def _from_curl_lines(text: str, name: str, read: Callable[[str], str]) -> Iterator[Request]:
    """One that ends in `&` is overlapped by the later ones, up to a `wait`."""
    with contextlib.suppress(ValueError):
        text = _ESCAPED_STRING.sub(_as_a_plain_string, text)
    text, count, in_the_background = joined(text), 0, list[int]()
    documents = iter(found[2] for found in _HERE_DOCUMENT.finditer(text))
    for step in steps_of(text):
        if step.name == "wait":
            in_the_background = []
        elif step.name == "curl":
            request = _from_curl(
                step, name, lambda it: read(it) if it != "-" else next(documents, "")
            )
            yield replace(request, overlaps=tuple(in_the_background))
            ends = [step.words[-1].end, *((file or it).end for it, file in step.redirections)]
            in_the_background += [count] * bool(re.match(r" *&(?!&)", text[max(ends) :]))
            count += 1


def parse_requests(text: str, name: str, read: Callable[[str], str]) -> list[Request]:
    """`read` gives the text of a file that a curl line names. No such line is ever run."""
    text = re.sub(r"\A\s*```\w*\r?\n|\n```\s*\Z", "", text)
    is_json = text.lstrip()[:1] in ("{", "[")
    requests = _from_json(text, name) if is_json else list(_from_curl_lines(text, name, read))
    if not requests:
        raise InputError(f"{name} holds no request: give its JSON, a curl line or a recording")
    if len(requests) > _MOST_REQUESTS:
        raise InputError(f"{name} holds more than the limit of {_MOST_REQUESTS} requests")
    return requests


def read_requests(path: StrPath) -> list[Request]:
    def read(name: str) -> str:
        return read_text(os.path.expanduser(name), CASE_LIMIT)

    return parse_requests(read_text(path, CASE_LIMIT), os.fspath(path), read)


def _is_a_credential(key: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(key)) and not _NO_CREDENTIAL.fullmatch(key)


def _record(request: Request) -> dict[str, Any]:
    page, _, query = request.page.partition("?")
    query = urlencode([pair for pair in parse_qsl(query) if not _is_a_credential(pair[0])])
    record: dict[str, Any] = {"method": request.method, "page": f"{page}?{query}".rstrip("?")}
    if fields := request.fields:
        record["body"] = {key: it for key, it in fields.items() if not _is_a_credential(key)}
    elif request.body:
        record |= text_fields(request.body)
    order = {"overlaps": request.overlaps, "interrupts": request.interrupts}
    return record | {key: indexes for key, indexes in order.items() if indexes}


def as_a_recording(requests: Sequence[Request]) -> bytes:
    """A line for each request. It has no header, and no field or parameter that is a credential."""
    lines = ",\n".join(json.dumps(_record(request), ensure_ascii=False) for request in requests)
    return f'{{"format": {FORMAT}, "requests": [\n{lines}\n]}}\n'.encode(errors="backslashreplace")


def write_recording(path: StrPath, requests: Sequence[Request]) -> None:
    Path(path).write_bytes(as_a_recording(requests))
