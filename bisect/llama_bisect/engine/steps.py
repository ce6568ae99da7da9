"""Divide a difference under noise into the steps that make it, and confirm each on new runs."""

import logging
import math
from dataclasses import dataclass, replace

from llama_bisect.engine.contrast import Contrast, Effort, Reckoning, contrast
from llama_bisect.engine.locator import ALLOWED_DOUBT, Locator, all_between
from llama_bisect.engine.sampler import Sampler
from llama_bisect.quoting import short
from llama_bisect.search.boundaries import Boundary

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.15  # a smaller part of the whole is neither sought nor blamed
_ERRORS_OF_A_REST = 2  # noise alone leaves a larger one in about one search of twenty
_UNDOES = 2 / 3  # a later step the other way, of so much of its size, undoes a step
# The search is sure already if runs behave as it assumes. This guards against their not doing so.
_CONFIRMING_DOUBT = 0.01
_HIGHEST_CONFIDENCE = 0.9999  # beyond that, the assumptions are the greater risk


@dataclass(frozen=True)
class Found:
    boundary: Boundary
    confidence: float
    contrast: Contrast
    """Across it."""
    shortfall: str = ""
    """Why it is a range, unless skipped revisions are why."""

    @property
    def size(self) -> float:
        return self.contrast.followed.size


class Steps:
    """`whole` is an established difference between a revision and a descendant of it."""

    def __init__(self, sampler: Sampler, whole: Contrast, most_runs: int) -> None:
        self._sampler, self._whole = sampler, whole
        ends = [seen for pair in whole.followed.pairs for seen in pair]
        self._gauge = whole.followed.gauge.following(ends)
        self._least = _LEAST_SHARE * abs(whole.followed.size)
        self._last_run = sampler.count + most_runs

    def find(self) -> tuple[list[Found], Found]:
        """All steps, oldest first, and the largest that goes the whole's way and is not undone."""
        whole = self._whole
        steps = self._within(replace(whole, followed=replace(whole.followed, gauge=self._gauge)))
        lasting = [
            step
            for index, step in enumerate(steps)
            if step.size / whole.followed.size > 0
            and all(later.size / step.size > -_UNDOES for later in steps[index + 1 :])
        ]
        if lasting:
            return steps, max(lasting, key=lambda step: abs(step.size))
        shortfall = (
            f"no single one was confirmed to make {_LEAST_SHARE:.0%} of the difference for good,"
            " so it may have crept in"
        )
        boundary = all_between(self._sampler, whole.old, whole.new)
        confidence = min(1 - whole.followed.doubt, _HIGHEST_CONFIDENCE)
        unexplained = Found(boundary, confidence, whole, shortfall)
        return [*steps, unexplained], unexplained

    def is_new(self, step: Found, name: str) -> bool:
        """Whether something else than the step's two sides has at least half of its effect."""
        seen = self._contrast(step.contrast.old, name, step.contrast, _CONFIRMING_DOUBT).followed
        return seen.is_established and seen.size / step.size > 0.5

    def _within(self, total: Contrast) -> list[Found]:
        locator = Locator(self._sampler, total.old, total.new, total.followed, self._last_run)
        place = locator.locate()
        boundary, confidence = place.boundary, min(place.confidence, _HIGHEST_CONFIDENCE)
        if not place.is_final:
            return [Found(boundary, confidence, total, "the runs ended first; raise --max-runs")]
        steps = []
        if across := self._confirm(boundary, total):
            steps.append(Found(boundary, confidence, across))
            if not self._leaves_a_rest(across.followed, total.followed):
                return steps
        earlier = self._remainder(total.old, boundary.before[0], total)
        return [*earlier, *steps, *self._remainder(boundary.after, total.new, total)]

    def _leaves_a_rest(self, step: Reckoning, total: Reckoning) -> bool:
        """Looking for one that is only noise would take longer than all else."""
        rest = abs(total.size - step.size)
        is_large = rest > self._gauge.slack * abs(self._whole.followed.size)
        return is_large and rest > _ERRORS_OF_A_REST * math.hypot(step.error, total.error)

    def _confirm(self, boundary: Boundary, total: Contrast) -> Contrast | None:
        if (*boundary.before, boundary.after) == (total.old, total.new):
            return total
        logger.info("Confirming %s", short(boundary.after))
        contrasts = []
        for before in boundary.before:
            contrasts.append(self._contrast(before, boundary.after, total, _CONFIRMING_DOUBT))
            if not self._counts(contrasts[-1]):
                return None
            if contrasts[-1].followed.size / total.followed.size < 0:
                return None
        return contrasts[0]

    def _remainder(self, old: str, new: str, total: Contrast) -> list[Found]:
        if old == new or self._sampler.observer.source.merge_base(old, new) != old:
            return []
        rest = self._contrast(old, new, total, ALLOWED_DOUBT)
        return self._within(rest) if self._counts(rest) else []

    def _counts(self, seen: Contrast) -> bool:
        return seen.followed.is_established and abs(seen.followed.size) >= self._least

    def _contrast(self, old: str, new: str, like: Contrast, allowed_doubt: float) -> Contrast:
        pairs = len(like.followed.pairs)  # a part is harder to see than the whole, so up to thrice
        effort = Effort(pairs, 3 * pairs, allowed_doubt, negligible=self._least)
        seen = contrast(self._sampler, old, new, [self._gauge], effort)
        return seen.with_rows_of(self._whole)
