"""Tell what kind of mismatch an audit has met, and name its likely cause."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.tokens.aspects import behaviour

_LONG = 32  # characters from which the length itself is part of the cause
_CLASSES = {
    "L": "letters",
    "M": "combining marks",
    "N": "digits",
    "P": "punctuation",
    "S": "symbols",
    "Z": "spaces",
}
_CONTROLS = {"Cc": "control characters", "Cf": "format characters", "Co": "private-use characters"}


def disagreement(case: Case, seen: Observation, expected: Observation) -> str | None:
    """The kind of mismatch, if there is one."""
    if seen.outcome == Outcome.UNSUPPORTED:
        return None
    if not seen.ok:
        return None if behaviour(seen) == behaviour(expected) else str(seen.outcome)
    if not expected.ok:
        return None
    if seen.ids != expected.ids:
        return "ids"
    # Decoders differ by design where a tokenizer loses text, so only a lost round trip counts.
    lost = expected.decoded == case.text and seen.decoded not in (None, case.text)
    return "decode" if lost or (seen.decode_failure and not expected.decode_failure) else None


def _class_of(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cs":
        return "invalid UTF-8"
    if character in " \t\r\n":
        return "white space"
    name = _CLASSES.get(category[0]) or _CONTROLS.get(category, "unassigned characters")
    if category[0] in "CM" or character.isascii():
        return name
    return (
        f"{'non-ASCII' if unicodedata.is_normalized('NFKD', character) else 'decomposable'} {name}"
    )


def decoding_fault(case: Case, seen: Observation) -> str:
    if seen.decoded is None:
        return f"it ends with {seen.decode_failure}"
    if seen.decoded.removeprefix(b" ") == case.text:
        return "a space is added at the start"
    spaces_only = b"".join(seen.decoded.split()) == b"".join(case.text.split())
    return "white space changes" if spaces_only else "the text changes"


def _substitution(seen: Observation, expected: Observation) -> str | None:
    if len(seen.ids) == len(expected.ids):
        pairs = {(a, b) for a, b in zip(seen.ids, expected.ids, strict=True) if a != b}
        if len(pairs) == 1:
            return "id {} in place of {}".format(*pairs.pop())
    return None


def name_causes(found: Sequence[tuple[str, Case, Observation, Observation]]) -> list[str]:
    """Name what is wrong with each smallest input, alike for those that seem to share a cause."""
    swaps = [_substitution(seen, expected) for _, _, seen, expected in found]
    shared = {swap for swap, count in Counter(swaps).items() if count > 1}
    names = []
    for (kind, case, seen, _), swap in zip(found, swaps, strict=True):
        text = case.text.decode(errors="surrogateescape")
        if kind == "decode":
            names.append(decoding_fault(case, seen))
        elif not text:
            names.append("the special tokens that are added" if case.add_special else "no text")
        elif len(text) > _LONG:
            names.append("a long run")
        elif swap and swap in shared:
            names.append(swap)
        else:
            names.append(" with ".join(sorted(set(map(_class_of, text)))))
    return names
