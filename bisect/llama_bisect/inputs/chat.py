"""Read chats, render them with a model's own template, and take dates out of the prompts."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, NoReturn

from llama_bisect.inputs.cases import CASE_LIMIT, Case, Kind
from llama_bisect.inputs.files import StrPath, parse_json, read_text
from llama_bisect.inputs.gguf_metadata import TEMPLATE_KEY, WRONG_TYPE, Metadata
from llama_build import InputError
from llama_build.convert.folders import ModelFolder

Messages = Sequence[Mapping[str, Any]]
Request = Mapping[str, Any]
"""A request as it is sent to llama-server's chat endpoint."""
_ID_KEYS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
}
# What else a request can hold that would change its prompt.
_NOT_RENDERED = ("tools", "chat_template_kwargs")

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tue|Tues|Wed|Wednes|Thu|Thurs|Fri|Sat|Satur|Sun)(?:day)?,? +)?"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|\d\d? {_MONTH},? \d{{4}}|{_MONTH} +\d\d?,? \d{{4}}"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?"
_MOMENT = re.compile(rf"(?<!\d)(?:{_WEEKDAY}(?:{_DAY})(?:(?:T|,? +|,? at ){_TIME})?|{_TIME})(?!\d)")


def without_dates(prompt: str, request: str) -> str:
    """Mask the dates and times that a template wrote. Those that the request holds stay."""
    return _MOMENT.sub(lambda found: found[0] if found[0] in request else "[date]", prompt)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or "tool_calls" in value


def read_request(path: StrPath) -> Request:
    """Read a JSON list of messages, or a request that has one under `messages`."""
    values = [value for _, value in parse_json(read_text(path, CASE_LIMIT), path)]
    return as_request(values[0] if len(values) == 1 else values, path)


def as_request(given: Any, name: object = "the chat") -> Request:
    if not isinstance(given, Mapping):
        given = {"messages": given}
    request = dict(given) if "messages" in given else {"messages": [given]}
    if not isinstance(request["messages"], list | tuple) or not request["messages"]:
        raise InputError(f"{name} must hold a list of messages")
    for number, message in enumerate(request["messages"], 1):
        if not _is_message(message):
            raise InputError(f'{name}: message {number} needs a "role" and a "content", as text')
    if request.get("system"):  # Anthropic's form, which llama.cpp's /apply-template would drop
        raise InputError(f'{name} has a system key: make it a message of the role "system"')
    return request


def messages_of(request: Request) -> Messages:
    """Rendering here takes only the messages, so a request that needs more is refused."""
    for key in _NOT_RENDERED:
        if request.get(key):
            raise InputError(f"the chat has {key}, which only --watch template renders")
    return list(request["messages"])


def needs_a_server(case: Case) -> bool:
    return case.kind == Kind.CHAT and any(map(json.loads(case.text).get, _NOT_RENDERED))


def as_case(request: Request, name: str = "") -> Case:
    try:
        text = json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError) as error:
        raise InputError(f"the chat cannot be sent as JSON: {error}") from error
    return Case(text, kind=Kind.CHAT, name=name)


def read_template(path: StrPath) -> str:
    """Read a template, with its line ends as Jinja reads them."""
    if not (source := re.sub("\r\n?", "\n", read_text(path, CASE_LIMIT))).strip():
        raise InputError(f"{path} is empty")
    if not re.search(r"\{[{%]", source):
        raise InputError(f"{path} is not a Jinja template")
    if re.match(r'\s*\{\s*"', source):
        raise InputError(f"{path} is JSON: --chat-template takes the Jinja template itself")
    return source


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _value(metadata: Metadata, key: str, default: Any, is_needed: bool) -> Any:
    if is_needed and key + WRONG_TYPE in metadata:
        raise InputError(f"the model's {key} has the wrong type, and a chat needs it")
    return metadata.get(key, default)


def _folder_template(folder: ModelFolder, config: Mapping[str, Any]) -> str:
    if (file := folder.path / "chat_template.jinja").is_file():
        return read_text(file, CASE_LIMIT)
    source = config.get("chat_template")
    source = source or folder.read_json("chat_template.json").get("chat_template") or ""
    if isinstance(source, list) and all(isinstance(item, dict) for item in source):
        named = (item.get("template") for item in source if item.get("name") == "default")
        source = next(named, "")
    if not isinstance(source, str):
        raise InputError(f"the chat_template of {folder.name} has the wrong type")
    return source


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]
    """`bos_token` and its like."""

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "ChatTemplate":
        source = _value(metadata, TEMPLATE_KEY, b"", is_needed=True).decode(errors="replace")
        tokens = {}
        for name, key in _ID_KEYS.items():
            token = _value(metadata, key, -1, is_needed=name in source)
            texts = _value(metadata, "tokenizer.ggml.tokens", [], is_needed=name in source)
            if 0 <= token < len(texts):
                tokens[name] = texts[token].decode(errors="replace")
        return cls(source, tokens)

    @classmethod
    def from_folder(cls, folder: ModelFolder) -> "ChatTemplate":
        config = folder.read_json("special_tokens_map.json")
        config |= folder.read_json("tokenizer_config.json")
        source = _folder_template(folder, config)
        tokens = {}
        for name in _ID_KEYS:
            given = config.get(name)
            text = given.get("content") if isinstance(given, dict) else given
            if isinstance(text, str):
                tokens[name] = text
            elif given and name in source:
                raise InputError(f"the {name} of {folder.name} has the wrong type")
        return cls(source, tokens)

    def render(self, messages: Messages) -> Case:
        """The prompt for the assistant's turn. If the template writes BOS, none is added."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=date.today().strftime)
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        # transformers' `generation` block only marks text for training.
        source = re.sub(r"(\{%-?\s*)generation\b(?=\s*-?%\})", r"\1if true", self.source)
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        variables = {"messages": messages, "add_generation_prompt": True, **self.tokens}
        try:
            text = environment.from_string(source).render(variables).encode()
        except Exception as error:  # a template is a program, and can fail in any way
            odd = [n for n, m in enumerate(messages, 1) if not isinstance(m.get("content"), str)]
            hint = f"; it may need the content of message {odd[0]} as one string" if odd else ""
            raise InputError(f"the model's chat template failed: {error}{hint}") from error
        for number, message in enumerate(messages, 1):
            parts = message.get("content")
            if isinstance(parts, list) and parts and str(parts).encode() in text:  # Python's repr
                raise InputError(
                    f"the model's chat template needs the content of message {number} as one string"
                )
        bos = self.tokens.get("bos_token", "").encode()
        return Case(text, add_special=False if bos and text.startswith(bos) else None)
