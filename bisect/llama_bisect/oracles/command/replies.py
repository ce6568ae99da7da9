"""Read the JSON that a command printed, be it whole replies or streams, and name what it says."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llama_bisect.aspects import Weight
from llama_bisect.inputs.files import split_at_objects
from llama_bisect.oracles.command.parts import Names, Part, ReliedOn, Said, generated
from llama_bisect.oracles.command.ties import Generations

Reply = list[dict[str, Any]]
"""One object, or the events of a stream."""

_PASSING = {"created", "created_at", "completed_at", "modified_at", "timings", "time_ms"}
_PASSING |= {"system_fingerprint", "build_info", "media_marker"}
_IDS = {"id", "call_id", "item_id", "tool_call_id"}
_COUNT = re.compile(r"\w+_n(_accepted)?")  # among the timings, such as cache_n
_LAST_EVENTS = ("message_stop", "response.completed")
_BETWEEN_REPLIES = re.compile(r"^(event: \S+|data: *|error: *|:.*|[\s\[\],]*)$\n?", re.MULTILINE)
# A field's path says what it is, in the dialects of llama.cpp, OpenAI and Anthropic. A list's
# item and a stream's event stand in it with their type. The first pattern that fits counts.
_KINDS = {
    "form": r"(.*\.)?(generation_settings|__verbose)\..*|\[response\.(?!completed|.*delta).*"
    r"|\[response\.completed\]\.response\.output.*|(.*\.)?(model|object|owned_by|id_slot)",
    "probabilities": r"(.*\.)?(logprobs|completion_probabilities)\b.*",
    "call id": r".*(tool_calls\[\w*\]|\[tool_use\]|content_block)\.id|.*\.call_id",
    "tool calls": r".*(tool_calls\[\w*\]\.function|\[tool_use\]|\[function_call\]|content_block)"
    r"\.(name|arguments|input)|.*\.partial_json|.*function_call_arguments\.delta\]\.delta",
    "reasoning": r"(.*\.)?(reasoning_content|reasoning|thinking)|.*\[reasoning\].*\.text"
    r"|.*reasoning\w*\.delta\]\.delta",
    "text": r"(.*\b(message|delta)\.)?content|(choices|.*content)\[\w*\]\.text|.*delta\.text"
    r"|.*output_text\.delta\]\.delta",
    "finish reason": r"(.*\.)?(finish_reason|stop_reason|stop_type|done_reason)",
    "prompt tokens": r"(.*\.)?(usage\.(prompt|input)_tokens|tokens_evaluated)",
    "generated tokens": r"(.*\.)?(usage\.(completion|output)_tokens|tokens_predicted)",
    "vectors": r"(.*\.)?(embedding|relevance_score|score)(\[\])*",
    "error": r"(\[error\]\.)?error\b.*",
}
_FOLLOWS_THE_TEXT = re.compile(r"tokens|stopping_word|has_new_line|truncated|delta|tool_|timings")


class _Field(NamedTuple):
    path: str
    place: tuple[int, ...]
    """The indexes of the list items that hold it."""
    value: Any


def _is_passing(key: str, value: Any) -> bool:
    return key in _PASSING or (key in _IDS and isinstance(value, str))  # a token's id is a number


def _lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lasting(item) for key, item in value.items() if not _is_passing(key, item)}
    return list(map(_lasting, value)) if isinstance(value, list) else value


def without_passing_fields(output: bytes) -> bytes:
    """Each JSON object is written anew with a line for each field, so that a diff shows which."""
    parts = [
        json.dumps(_lasting(part), indent=1, sort_keys=True, ensure_ascii=False)
        if isinstance(part, dict)
        else part
        for part in split_at_objects(output.decode(errors="backslashreplace"))
    ]
    return "".join(parts).encode(errors="backslashreplace")


def first_error(replies: Sequence[Reply]) -> str:
    errors = [event["error"] for reply in replies for event in reply if event.get("error")]
    return json.dumps(errors[0], ensure_ascii=False)[:300] if errors else ""


def split_replies(text: str) -> tuple[list[Reply], str]:
    """The replies in a text, and what else it holds."""
    with contextlib.suppress(ValueError, RecursionError):  # `jq` can leave a bare vector
        if isinstance(whole := json.loads(text), list) and re.match(r"[\s\[]+-?\d+\.", text):
            return [[{"embedding": whole}]], ""
    replies: list[Reply] = []
    rest, is_streaming = [], False
    for part in split_at_objects(text):
        if isinstance(part, str):
            rest.append(part)
            continue
        is_an_event = rest[-1].rstrip().endswith(("data:", "error:"))
        if not (is_an_event and is_streaming and "[DONE]" not in rest[-1]):
            replies.append([])
        replies[-1].append({"error": part} if rest[-1].rstrip().endswith("error:") else part)
        is_last = part.get("stop") is True or part.get("type") in _LAST_EVENTS
        is_streaming = is_an_event and not is_last
    return replies, _BETWEEN_REPLIES.sub("", "\n".join(rest)) if replies else text


def _fields(value: Any, path: str, place: tuple[int, ...]) -> Iterator[_Field]:
    is_whole = path.endswith((".arguments", "[tool_use].input"))
    if isinstance(value, dict) and value and not is_whole:
        for key in sorted(value.keys() - (_PASSING - {"timings"})):
            if path.endswith("timings") and not _COUNT.fullmatch(key):
                continue
            yield from _fields(value[key], f"{path}.{key}".lstrip("."), place)
    elif isinstance(value, list) and any(isinstance(it, dict | list) for it in value):
        for at, item in enumerate(value):
            named = item if isinstance(item, dict) else {}
            kind = "" if path.endswith("tool_calls") else named.get("type", "")
            index = named["index"] if isinstance(named.get("index"), int) else at
            yield from _fields(item, f"{path}[{kind}]", (*place, index))
    else:
        yield _Field(path, place, value)


def _sorted_out(reply: Reply) -> defaultdict[str, list[_Field]]:
    """The fields that hold something, by their kind."""
    kinds, known = defaultdict(list), dict[str, str]()
    for event in reply:
        name = f"[{event['type']}]" if len(reply) > 1 and "type" in event else ""
        index = (event["index"],) if name and isinstance(event.get("index"), int) else ()
        for field in _fields(event, name, index):
            if field.path not in known:
                fits = (kind for kind, path in _KINDS.items() if re.fullmatch(path, field.path))
                known[field.path] = next(fits, "")
            kinds["all"].append(field)
            if field.value not in (None, "", [], {}) or known[field.path] in ("call id", "vectors"):
                kinds[known[field.path]].append(field)
    return kinds


def _text(fields: Sequence[_Field]) -> str:
    """Several choices each get a line."""
    texts: defaultdict[tuple[int, ...], str] = defaultdict(str)
    for field in fields:
        texts[field.place[:1] if field.path.startswith("choices") else ()] += str(field.value)
    return "\n".join(text for _, text in sorted(texts.items()))


def _calls(fields: Sequence[_Field]) -> list[str]:
    """Arguments that are an object, where a string is due, are marked so."""
    names: defaultdict[tuple[int, ...], str] = defaultdict(str)
    arguments = names.copy()
    for path, place, value in fields:
        mark = "" if path.endswith(".input") else "an object: "
        text = value if isinstance(value, str) else mark + json.dumps(value, sort_keys=True)
        (names if path.endswith(".name") else arguments)[place] += text
    for place, text in arguments.items():
        with contextlib.suppress(ValueError, RecursionError):
            arguments[place] = json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False)
    return [f"{names[place]}({arguments[place]})" for place in sorted({*names, *arguments})]


def _form_of_an_id(value: Any) -> Any:
    return re.sub(r"[^_-]+$|(?<=[_-]).+", "…", value) if isinstance(value, str) else value


def _call_ids(fields: Sequence[_Field], calls: int) -> str:
    distinct = len({str(field.value) for field in fields if field.value})
    return "" if distinct == calls else f"{distinct} distinct ids for {calls} calls"


def _vectors(fields: Sequence[_Field]) -> Said:
    """What is no finite number, as JSON's `null` for NaN, goes into the value."""
    fields = sorted(fields, key=lambda field: field.place)
    rows = [it.value if isinstance(it.value, list) else [it.value] for it in fields]
    if not any(isinstance(field.value, list) for field in fields):
        rows = [[item for row in rows for item in row]]
    numbers = [
        [it for it in row if isinstance(it, int | float) and math.isfinite(it)] for row in rows
    ]
    others = sum(map(len, rows)) - sum(map(len, numbers))
    return Said(f"{others} values that are no numbers" if others else "", [*filter(None, numbers)])


def _probabilities(fields: Sequence[_Field], generations: Generations | None) -> Said:
    """Those of the tokens that were taken, and how many others stand beside each."""
    numbers = [it for it in fields if it.path.endswith((".logprob", ".prob"))]
    taken = [it for it in numbers if "top_" not in it.path and isinstance(it.value, int | float)]
    values = [math.exp(min(it.value, 0)) if "logprob" in it.path else it.value for it in taken]
    words = f"{len(taken)} tokens and {len(numbers) - len(taken)} candidates" if numbers else ""
    return Said(words, [values] if values else [], generations)


def _other_fields(
    kinds: dict[str, list[_Field]], generations: Generations | None
) -> Iterator[tuple[Part, Said]]:
    """One that a side lacks is not compared here, since it is among the `fields`."""
    values: defaultdict[tuple[str, Weight], list[Any]] = defaultdict(list)
    for kind in ("", "form", "call id", "error"):
        for path, _, value in kinds[kind]:
            key = path.rpartition(".")[2]
            is_made_up = _is_passing(key, value) and not path.startswith(("data[", "models["))
            is_form = kind == "form" or is_made_up
            found = values[path, Weight.FORM if is_form else Weight.VALUE]
            value = _form_of_an_id(value) if is_made_up else value
            if value not in found[-1:]:  # a stream repeats much in each event
                found.append(value)
    for (path, weight), found in values.items():
        follows = generations if _FOLLOWS_THE_TEXT.search(path) else None
        yield (
            Part(f".{path}", weight, may_vary=True),
            Said(found[0] if len(found) == 1 else found, (), follows),
        )


class Answer(NamedTuple):
    text: str
    reasoning: str
    calls: list[str]
    finish_reason: str
    prompt_tokens: int | None
    generated_tokens: int | None


def answer_in(reply: Reply) -> Answer:
    kinds = _sorted_out(reply)
    texts = _text(kinds["text"]), _text(kinds["reasoning"]), _calls(kinds["tool calls"])
    reasons = ", ".join(str(field.value) for field in kinds["finish reason"])
    prompt, completion = (
        kinds[kind][-1].value if kinds[kind] else None
        for kind in ("prompt tokens", "generated tokens")
    )
    return Answer(*texts, reasons, prompt, completion)


def reply_parts(reply: Reply, generations: Generations | None) -> dict[Part, Said]:
    kinds = _sorted_out(reply)
    text, reasoning, calls, reasons, prompt, completion = answer_in(reply)
    paths = {field.path for field in kinds["all"]} - {it.path for it in kinds["tool calls"]}
    fields = frozenset(paths - {"choices"})  # it is a field of its own only while it is empty
    return {
        generated("text"): Said(text, (), generations),
        generated("reasoning"): Said(reasoning, (), generations),
        generated("tool calls"): Said(calls, (), generations),
        Part("finish reason"): Said(reasons, (), generations),
        Part("vectors", each_step_counts=True): _vectors(kinds["vectors"]),
        ReliedOn("tool calls' ids", Weight.VALUE): Said(_call_ids(kinds["call id"], len(calls))),
        Part("prompt tokens", Weight.VALUE, each_step_counts=True): Said(prompt),
        Part("generated tokens", Weight.VALUE): Said(completion, (), generations),
        Part("whether it drafts", Weight.VALUE): Said(any("draft_n" in path for path in paths)),
        ReliedOn("an event with no choices", Weight.VALUE): Said("choices" in paths),
        Part("probabilities", Weight.VALUE): _probabilities(kinds["probabilities"], generations),
        Names("fields", Weight.FORM, may_vary=True, each_step_counts=True): Said(fields),
        **dict(_other_fields(kinds, generations)),
    }
