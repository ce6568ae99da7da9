"""Hold a revision's stop tokens against the model's own generation config."""

from llama_bisect.inputs.cases import VOCABULARY
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.tokens.facts import STOP_TOKENS, VOCABULARY_FACTS, tokens_of
from llama_bisect.results import Audit, Finding


def check_stop_tokens(result: Audit, seen: Observation, wanted: set[int], place: int) -> None:
    """A missing one is a finding, at `place`. Others are not: llama.cpp adds some on purpose."""
    facts = seen.get(VOCABULARY_FACTS) or {}
    if not wanted or STOP_TOKENS not in facts:
        lacking = "this revision" if wanted else "the model's generation config"
        result.notes.append(f"stop tokens were not compared, since {lacking} states none")
        return
    stops = set(facts[STOP_TOKENS])
    if missing := wanted - stops:
        right = {**facts, STOP_TOKENS: tuple(sorted(stops | wanted))}
        cause = f"it does not stop at {tokens_of(missing, facts)}, as the generation config asks"
        expected = Observation(Outcome.OK, {VOCABULARY_FACTS: right}, summary=seen.summary)
        result.findings.insert(place, Finding("stop", cause, VOCABULARY, seen, expected, 1))
        result.mismatches += 1
    else:
        result.notes.append("it stops at every token that the generation config lists")
    if extra := stops - wanted:
        result.notes.append(
            f"it also stops at {tokens_of(extra, facts)}, which the generation config does not list"
        )
