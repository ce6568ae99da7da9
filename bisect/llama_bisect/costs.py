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
        self._resources, self._watched = lab.resources, lab.oracle.name
        self._start, self._counts = time.monotonic(), lab.host.counts.copy()

    def add_to(self, result: R, probes: Iterable[Probe]) -> R:
        done = self._resources.host.counts - self._counts
        result.watched = self._watched
        result.notes += self._resources.notes(probes)
        result.versions = self._resources.versions
        result.stats = {name: done[name] for name in _WORK}
        result.stats["seconds"] = round(time.monotonic() - self._start, 2)
        return result
