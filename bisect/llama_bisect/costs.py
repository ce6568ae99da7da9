"""Add to a result what it cost and what it depends on."""

import time
from collections.abc import Iterable
from typing import TypeVar

from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.results import Result

R = TypeVar("R", bound=Result)


class Account:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._start, self._counts = time.monotonic(), lab.host.counts.copy()

    def close(self, result: R, probes: Iterable[Probe]) -> R:
        done = self._lab.host.counts - self._counts
        result.notes += self._lab.notes(probes)
        result.versions = self._lab.versions
        result.stats = {
            name: done[name] for name in ("builds", "objects", "conversions", "probes", "downloads")
        }
        result.stats["seconds"] = round(time.monotonic() - self._start, 2)
        return result
