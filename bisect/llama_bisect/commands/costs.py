"""Add to a result what it cost and what it depends on."""

import time
from collections.abc import Iterable
from typing import TypeVar

from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.results import Result

R = TypeVar("R", bound=Result)

_WORK = ("builds", "objects", "conversions", "probes", "downloads")


class Costs:
    """Counts from the moment that it is made."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._start, self._counts = time.monotonic(), lab.host.counts.copy()

    def add_to(self, result: R, probes: Iterable[Probe]) -> R:
        resources = self._lab.resources
        done = resources.host.counts - self._counts
        result.watched = self._lab.oracle.name
        result.notes += resources.notes(probes)
        result.versions = resources.versions
        result.stats = {name: done[name] for name in _WORK}
        result.stats["seconds"] = round(time.monotonic() - self._start, 2)
        return result
