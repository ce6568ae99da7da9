"""Weigh what changes in a rendered prompt: its content, its wording, or only its spacing."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llama_bisect.aspects import PROMPT, Aspect, Items, Key, Weight

_NO_CONTENT = ("role", "type", "id", "tool_call_id")  # templates spell or drop these as they like
_MOST_CHECKED = 500  # strings of each kind; each is searched for in the whole prompt
_WORDING: Items[str] = Items("prompt's wording", Weight.VALUE, each_step_counts=True)
_SPACING = replace(PROMPT, given=_WORDING)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in _NO_CONTENT])


def _of_a_call(call: Any) -> Iterator[str]:
    """Among them is each argument's name in escaped quotes, which shows if it is quoted twice."""
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        yield call["function"]["name"]
        arguments = call["function"]["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        for name, value in arguments.items():
            yield from (f'\\"{name}\\"', *_strings(value))


def _content(request: dict[str, Any]) -> dict[str, list[str]]:
    messages = [it for it in request.get("messages") or () if isinstance(it, dict)]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return {
        "messages": [*_strings([message.get("content") for message in messages])],
        "reasoning": [*_strings([message.get("reasoning_content") for message in messages])],
        "tools": [*_strings(request.get("tools"))],
        "tool calls": [text for call in calls for text in _of_a_call(call)],
    }


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", "", text)


def prompt_aspects(prompt: str, request: dict[str, Any]) -> dict[Key[Any], Any]:
    """For each kind of content in the request, the strings of it that the prompt holds."""
    squeezed = _squeezed(prompt)

    def is_there(text: str) -> bool:
        as_json = json.dumps(text, ensure_ascii=False)[1:-1]
        return _squeezed(text) in squeezed or (text[:1] != "\\" and _squeezed(as_json) in squeezed)

    values: dict[Key[Any], Any] = {}
    for kind, texts in _content(request).items():
        distinct = list(dict.fromkeys(texts))
        checked = dict.fromkeys(distinct[: _MOST_CHECKED // 2] + distinct[-_MOST_CHECKED // 2 :])
        values[Aspect(f"prompt's {kind}", each_step_counts=True)] = [*filter(is_there, checked)]
    return values | {_WORDING: squeezed, _SPACING: prompt.encode()}
