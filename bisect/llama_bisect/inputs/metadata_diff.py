"""Say in a few lines how two GGUFs' metadata differ."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llama_bisect.inputs.gguf_metadata import Metadata
from llama_bisect.quoting import counted, quoted

_TOKENS, _TYPES, _MERGES = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges"))
_ADDED_TYPES = (3, 4)  # control, user-defined
_MOST_GROUPS = 4


def _show(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} values"
    return quoted(value) if isinstance(value, bytes) else str(value).lower()


def _edit(old: bytes, new: bytes) -> str:
    for verb, shorter, longer in (("gained", old, new), ("lost", new, old)):
        if shorter and longer.endswith(shorter):
            return f"{verb} the prefix {quoted(longer.removesuffix(shorter))}"
        if shorter and longer.startswith(shorter):
            return f"{verb} the suffix {quoted(longer.removeprefix(shorter))}"
    return "changed text"


def _retyped(old: int, new: int) -> str:
    from gguf import TokenType

    names = {kind.value: kind.name.lower() for kind in TokenType}
    return f"went from type {names.get(old, old)} to {names.get(new, new)}"


def _per_token(key: str, old: Metadata, new: Metadata) -> Iterator[str]:
    tokens, types = old.get(_TOKENS, []), old.get(_TYPES, [])
    groups = defaultdict(list)
    for token, (a, b) in enumerate(zip(old[key], new[key], strict=False)):
        if a != b:
            groups[_edit(a, b) if key == _TOKENS else _retyped(a, b)].append(token)
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    for what, members in ranked[:_MOST_GROUPS]:
        added = all(token < len(types) and types[token] in _ADDED_TYPES for token in members)
        example = "".join(f" {quoted(text)}" for text in tokens[members[0] : members[0] + 1])
        how_many = counted(len(members), "added token" if added else "token")
        yield f"{how_many} {what} (first: {members[0]}{example})"
    if rest := sum(len(members) for _, members in ranked[_MOST_GROUPS:]):
        yield f"{rest} more entries of {key} changed in other ways"
    if len(old[key]) != len(new[key]):
        yield f"{key} went from {len(old[key])} to {len(new[key])} entries"


def _changes(key: str, old: Metadata, new: Metadata) -> Iterator[str]:
    a, b = old.get(key), new.get(key)
    if a is None:
        yield f"{key} was added: {_show(b)}"
    elif b is None:
        yield f"{key} was removed (it was {_show(a)})"
    elif not (isinstance(a, list) and isinstance(b, list)):
        yield f"{key} went from {_show(a)} to {_show(b)}"
    elif key in (_TOKENS, _TYPES):
        yield from _per_token(key, old, new)
    elif key == _MERGES and set(a) == set(b):
        yield "merges changed order"
    elif key == _MERGES:
        yield f"merges: {len(set(b) - set(a))} added, {len(set(a) - set(b))} removed"
    else:
        changed = sum(x != y for x, y in zip(a, b, strict=False)) + abs(len(a) - len(b))
        yield f"{changed} of {len(b)} values of {key} changed"


def summarise(old: Metadata, new: Metadata) -> list[str]:
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    keys.sort(key=lambda key: (not key.startswith("tokenizer."), key))
    return [line for key in keys for line in _changes(key, old, new)]
