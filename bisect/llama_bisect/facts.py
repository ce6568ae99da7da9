"""What a library makes of a vocabulary, and how two such accounts differ."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from llama_bisect.quoting import counted, quoted

Facts = tuple[tuple[str, Any], ...]
"""Names and values. A fact that an era cannot state is absent."""

STOP_TOKENS, SPELLINGS = "stop tokens", "spellings"
PER_TOKEN = ("attributes", "pieces", "special pieces", SPELLINGS)
"""Their values have an item for each token, which is None where the fact does not apply."""
_MOST_GROUPS, _MOST_TOKENS = 4, 8


def stated_by_all(accounts: Iterable[Facts]) -> list[str]:
    names = [dict(facts) for facts in accounts if facts]
    return [name for name in names[0] if all(name in each for each in names)] if names else []


def _token(token: int, facts: dict[str, Any]) -> str:
    spellings = facts.get(SPELLINGS, ())
    return f"{token} {quoted(spellings[token])}" if token < len(spellings) else str(token)


def tokens_of(ids: Iterable[int], facts: Facts) -> str:
    ordered = sorted(ids)
    shown = [_token(token, dict(facts)) for token in ordered[:_MOST_TOKENS]]
    if len(ordered) > len(shown):
        shown.append(f"{len(ordered) - len(shown)} more")
    return ", ".join(shown) or "none"


def worded(value: object) -> str:
    if isinstance(value, bytes):
        return quoted(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None or value == "" else str(value)


def _per_token(name: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    groups = defaultdict(list)
    for token, (one, other) in enumerate(zip(old[name], new[name], strict=False)):
        if one != other and None not in (one, other):  # or its attributes have changed too
            groups[(one, other) if name == "attributes" else None].append(token)
    for tokens in sorted(groups.values(), key=len, reverse=True)[:_MOST_GROUPS]:
        first = tokens[0]
        change = f"from {worded(old[name][first])} to {worded(new[name][first])}"
        how_many = counted(len(tokens), "token")
        yield f"the {name} of {how_many} changed, such as {_token(first, new)} {change}"
    if len(groups) > _MOST_GROUPS:
        yield f"the {name} changed in {len(groups) - _MOST_GROUPS} more ways"


def differences(before: Facts, after: Facts) -> list[str]:
    """A line for each kind, among the facts that both state."""
    old, new = dict(before), dict(after)
    lines: list[str] = []
    for name in stated_by_all([before, after]) if before and after else ():
        if old[name] == new[name]:
            continue
        if name in PER_TOKEN:
            lines += _per_token(name, old, new)
        elif name == STOP_TOKENS:
            for verb, one, other in (("gained", new, old), ("lost", old, new)):
                if changed := set(one[name]) - set(other[name]):
                    lines.append(f"the stop tokens {verb} {tokens_of(changed, after)}")
        else:
            lines.append(f"{name} went from {worded(old[name])} to {worded(new[name])}")
    return lines
