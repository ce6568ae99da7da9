"""Search first with probes that stop where the endpoints part, and let that guide the search."""

import logging

from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.guides import CheaperSearch
from llama_bisect.engine.sampler import Symptom
from llama_bisect.engine.search import Search, SoFar
from llama_build.sources import History

logger = logging.getLogger(__name__)

_WORTH_FOLLOWING = 4  # revisions; in a shorter range, most get a whole probe anyway


def follow_the_clue(
    whole: Behaviours, history: History, ends: tuple[str, str], so_far: SoFar
) -> CheaperSearch:
    """It finds nothing if there is no clue, or if the short probes miss the ends' difference."""
    sampler, [symptom] = whole.sampler, whole.symptoms
    oracle = sampler.observer.oracle_of(sampler.cases[symptom.case])
    clue = oracle.clue(symptom.aspect, *(sampler.typical(end, symptom.case) for end in ends))
    if not clue or len(history.parents) < _WORTH_FOLLOWING:
        return CheaperSearch()
    short = sampler.stopping_early(symptom.case, clue.until)
    short.add(ends, [0])
    behaviours = Behaviours(short, [Symptom(0, clue.aspect)], ends)
    if set(behaviours.verdicts.values()) != {0, 1}:
        return CheaperSearch()
    logger.info("The endpoints part at %s, so probes stop there", clue.place)
    Search([behaviours], CheaperSearch(), so_far, clue.files).narrow(history, *ends)
    sampler.built.update(behaviours.verdicts)
    return CheaperSearch([behaviours.verdicts])
