"""Render chat messages with a model's own template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NoReturn

from llama_bisect.inputs.cases import CASE_LIMIT, Case
from llama_bisect.inputs.files import StrPath, parse_json, read_text
from llama_bisect.inputs.gguf_metadata import Metadata
from llama_build import InputError
from llama_build.convert.folders import ModelFolder

Messages = Sequence[Mapping[str, Any]]
_TOKENS = ("bos", "eos", "unk", "pad")


def read_messages(path: StrPath) -> Messages:
    """Read a JSON list of messages, or a request that has one under `messages`."""
    values = [value for _, value in parse_json(read_text(path, CASE_LIMIT), path)]
    messages = values[0] if len(values) == 1 else values
    if isinstance(messages, dict):
        if messages.get("tools"):
            raise InputError(f"{path} has tools, which --chat does not render: use --file")
        messages = messages.get("messages", [messages])
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{path} must hold a list of messages")
    for number, message in enumerate(messages, 1):
        complete = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not complete or not (
            isinstance(message.get("content"), str | list) or "tool_calls" in message
        ):
            raise InputError(f'{path}: message {number} needs a "role" and a "content", as text')
    return messages


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]
    """`bos_token` and its like."""

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "ChatTemplate":
        texts = metadata.get("tokenizer.ggml.tokens", [])
        keys = {"unk": "unknown", "pad": "padding"}
        ids = {
            name: metadata.get(f"tokenizer.ggml.{keys.get(name, name)}_token_id", -1)
            for name in _TOKENS
        }
        return cls(
            metadata.get("tokenizer.chat_template", b"").decode(errors="replace"),
            {
                f"{n}_token": texts[i].decode(errors="replace")
                for n, i in ids.items()
                if 0 <= i < len(texts)
            },
        )

    @classmethod
    def from_folder(cls, folder: ModelFolder) -> "ChatTemplate":
        config = folder.read_json("special_tokens_map.json") | folder.read_json(
            "tokenizer_config.json"
        )
        source = config.get("chat_template") or folder.read_json("chat_template.json").get(
            "chat_template"
        )
        if (file := folder.path / "chat_template.jinja").is_file():
            source = file.read_text(encoding="utf-8")
        if isinstance(source, list):
            source = next((item["template"] for item in source if item["name"] == "default"), "")
        given = {f"{name}_token": config.get(f"{name}_token") for name in _TOKENS}
        return cls(
            source or "",
            {k: v["content"] if isinstance(v, dict) else v for k, v in given.items() if v},
        )

    def render(self, messages: Messages) -> Case:
        """The prompt for the assistant's turn. If the template writes BOS, none is added."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=date.today().strftime)
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        # transformers' `generation` block only marks text for training.
        source = re.sub(r"(\{%-?\s*)generation\b(?=\s*-?%\})", r"\1if true", self.source)
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        try:
            template = environment.from_string(source)
            text = template.render(
                messages=messages, add_generation_prompt=True, **self.tokens
            ).encode()
        except Exception as error:  # a template is a program, and can fail in any way
            odd = [n for n, m in enumerate(messages, 1) if not isinstance(m.get("content"), str)]
            hint = f"; it may need the content of message {odd[0]} as one string" if odd else ""
            raise InputError(f"the model's chat template failed: {error}{hint}") from error
        bos = self.tokens.get("bos_token", "").encode()
        return Case(text, add_special=False if bos and text.startswith(bos) else None)
