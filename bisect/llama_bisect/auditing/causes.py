"""Tell what kind of mismatch an audit has met, and name its likely cause."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from llama_bisect.aspects import DECODE_FAILURE, DECODED
from llama_bisect.inputs.cases import VOCABULARY, Case, Kind
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.tokens.facts import STOP_TOKENS, VOCABULARY_FACTS, differences, tokens_of
from llama_bisect.reference.client import OWN_ANSWER
from llama_bisect.results import Finding

_LONG = 32  # characters from which the length itself is part of the cause
DISPUTED = "disputed"
# Of the kinds of character in a smallest input, the first of these names it.
_CLASSES = {
    "Cs": "invalid UTF-8",
    "Cc": "control characters",
    "Cf": "invisible format characters",
    "Co": "private-use characters",
    "Cn": "unassigned characters",
    "M": "combining marks",
    "decomposable": "characters that can be decomposed",
    "Z": "unusual spaces",
    "S": "symbols",
    "N": "digits",
    "P": "punctuation",
    "foreign": "letters beyond ASCII",
    "white": "white space",
    "L": "plain letters",
}


def disagreement(case: Case, seen: Observation, expected: Observation) -> str | None:
    """The kind of mismatch, if there is one."""
    if seen.outcome == Outcome.UNSUPPORTED:
        return None
    if not seen.ok:
        return None if seen.failure == expected.failure else str(seen.outcome)
    if not expected.ok:
        return None
    if differences(expected, seen):
        return "vocabulary"
    own = expected.get(OWN_ANSWER)
    # The same tokens in another order score the same, and rounding picks one.
    if own and not (seen.ids == expected.ids and sorted(seen.ids) == sorted(own.ids)):
        return DISPUTED if seen.ids == own.ids else "ids"
    if seen.ids != expected.ids:
        return "ids"
    if case.kind != Kind.TEXT:
        return None
    # Decoders differ by design where a tokenizer loses text, so only a lost round trip counts.
    lost = expected.get(DECODED) == case.text and seen.get(DECODED) not in (None, case.text)
    return "decode" if lost or (seen.failure and not expected.failure) else None


def _class_of(character: str) -> str:
    category = unicodedata.category(character)
    if character in " \t\r\n":
        return "white"
    if category[0] in "CMZ":
        return category if category in _CLASSES else category[0]
    if not unicodedata.is_normalized("NFKD", character):
        return "decomposable"
    return "foreign" if category[0] == "L" and not character.isascii() else category[0]


def decoding_fault(case: Case, seen: Observation) -> str:
    if (decoded := seen.get(DECODED)) is None:
        return f"it ends with {seen.get(DECODE_FAILURE)}"
    if decoded.removeprefix(b" ") == case.text:
        return "a space is added at the start"
    spaces_only = b"".join(decoded.split()) == b"".join(case.text.split())
    return "white space changes" if spaces_only else "the text changes"


def _substitution(seen: Observation, expected: Observation) -> str | None:
    if len(seen.ids) == len(expected.ids):
        pairs = {(a, b) for a, b in zip(seen.ids, expected.ids, strict=True) if a != b}
        if len(pairs) == 1:
            return "id {} in place of {}".format(*pairs.pop())
    return None


def name_all(found: Sequence[tuple[str, Case, Observation, Observation]]) -> list[str]:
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
            first = min(map(_class_of, text), key=list(_CLASSES).index)
            names.append(f"text with {_CLASSES[first]}")
    return names


def check_stop_tokens(seen: Observation, wanted: set[int]) -> tuple[list[Finding], list[str]]:
    """A missing stop token is a finding. An extra one is a note: llama.cpp adds some on purpose."""
    facts = seen.get(VOCABULARY_FACTS) or {}
    if not wanted or STOP_TOKENS not in facts:
        lacking = "this revision" if wanted else "the model's generation config"
        return [], [f"stop tokens were not compared, since {lacking} states none"]
    stops, notes = set(facts[STOP_TOKENS]), []
    if extra := stops - wanted:
        tokens = tokens_of(extra, facts)
        notes.append(f"it also stops at {tokens}, which the generation config does not list")
    if not (missing := wanted - stops):
        return [], ["it stops at every token that the generation config lists", *notes]
    right = {**facts, STOP_TOKENS: tuple(sorted(stops | wanted))}
    cause = f"it does not stop at {tokens_of(missing, facts)}, as the generation config asks"
    expected = Observation(Outcome.OK, {VOCABULARY_FACTS: right}, summary=seen.summary)
    return [Finding("stop", cause, VOCABULARY, seen, expected, 1)], notes
