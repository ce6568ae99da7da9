"""Wall time on several machines: the real engine on made-up histories, with measured step times."""

import contextlib
import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

from llama_bisect.engine.bisection import Question
from llama_bisect.engine.proof import answer
from support.worlds import CASE, Tokens, World, straight, told

COMMITS, HISTORIES, WORKERS = 1024, 200, (1, 4, 16, 64)
NEAR = 16  # commits; over more, the generated histories have changed a header that all units read


class Machines(World):
    """A build is quick on a worker that has built a revision near it, and slow on any other."""

    def __init__(self, fault: int, count: int, whole: float, near: float) -> None:
        does = {str(n): "A" if n < fault else "B" for n in range(COMMITS + 1)}
        super().__init__(straight(COMMITS + 1), does)
        self.whole, self.near, self.wall = whole, near, 0.0
        self.caches: list[set[int]] = [set() for _ in range(count)]
        self.usable = self.caches

    @property
    def machines(self) -> int:
        return len(self.usable)

    @contextlib.contextmanager
    def one_machine(self):
        self.usable = [None]
        try:
            yield
        finally:
            self.usable = self.caches

    def at_once(self, work, jobs):
        """As `Workers` chooses: one that has the build, or else the first that is idle."""
        busy = [0.0] * len(self.caches)
        for job in jobs:
            commit = int(job.subject)
            owners = [at for at, cache in enumerate(self.caches) if commit in cache]
            at = owners[0] if owners else busy.index(min(busy))
            if self.usable is not self.caches:
                at = self.usable[0] = at if self.usable[0] is None else self.usable[0]
            distance = min((abs(commit - other) for other in self.caches[at]), default=COMMITS)
            if distance:
                busy[at] += self.near if distance <= NEAR else self.whole
            self.caches[at].add(commit)
        self.wall += max(busy)
        return list(map(work, jobs))


def wall_time(fault: int, count: int, whole: float, near: float) -> float:
    world = Machines(fault, count, whole, near)
    observer = replace(world.observer(Tokens(full=True)), at_once=world.at_once)
    result = answer(
        Question(("0", str(COMMITS)), [CASE], lambda cases: [None] * len(cases)), observer
    )
    assert told(result) == f"found {fault}"
    return world.wall


def measure(work: Path) -> dict[str, float]:
    steps = json.loads((work / "command-floor.json").read_text())
    whole, near = steps["a full build, seconds"], steps["its neighbour's, seconds"]
    faults = random.Random(1).sample(range(1, COMMITS + 1), HISTORIES)
    return {
        f"{count} workers: seconds": statistics.median(
            wall_time(fault, count, whole, near) for fault in faults
        )
        for count in WORKERS
    }
