"""Sort revisions by what they do in some symptoms, and tell which cannot be judged."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from llama_bisect.aspects import FAILURE
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.observations import NOT_RUN, SETUP_FAILURES, Observation
from llama_bisect.quoting import short
from llama_bisect.search.boundaries import Boundary


class Behaviours:
    """A failure that no endpoint has hides the answer, unless `every_crash_counts`."""

    def __init__(
        self,
        sampler: Sampler,
        symptoms: Sequence[Symptom],
        ends: Sequence[str],
        every_crash_counts: bool = False,
    ) -> None:
        self.sampler, self.symptoms, self._ends = sampler, symptoms, ends
        self._every_crash_counts = every_crash_counts
        self.cases = sorted({symptom.case for symptom in symptoms})
        self.verdicts: dict[str, int | None] = {}
        """Behaviours are numbered as they are met. None is a revision that is skipped."""
        self.slight_steps: list[str] = []
        """Words for each step that was found to be no more than rounding."""
        self._examples: defaultdict[Symptom, list[Observation]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        for end in ends:
            self.record(end)

    def between(self, old: str, new: str) -> "Behaviours":
        """A new sorting by the same symptoms, for trials that must leave no trace in this one."""
        return Behaviours(self.sampler, self.symptoms, (old, new), self._every_crash_counts)

    def record(self, revision: str) -> None:
        self.verdicts[revision] = self.verdict(revision)

    def verdict(self, name: str) -> int | None:
        kinds = tuple(self._kind(name, symptom) for symptom in self.symptoms)
        if self._every_crash_counts:
            if not self._has_run(name):
                return None
        elif None in kinds:
            return None
        return self._numbers.setdefault(kinds, len(self._numbers))

    def _has_run(self, name: str) -> bool:
        """One of many models or workloads that does not load is a behaviour, as a crash is."""
        sampler = self.sampler
        of_ends = {sampler.typical(end, self.cases[0]).outcome for end in self._ends}
        outcomes = {case: sampler.typical(name, case).outcome for case in self.cases}
        required = {its for case, its in outcomes.items() if not sampler.cases[case].is_optional}
        hiding = SETUP_FAILURES - of_ends
        return not (set(outcomes.values()) <= NOT_RUN | hiding or required & hiding)

    def _kind(self, name: str, symptom: Symptom) -> int | None:
        """The number of the example that a revision agrees with. The endpoints' come first."""
        seen, aspect = self.sampler.typical(name, symptom.case), symptom.aspect
        if aspect not in seen.values:
            return None
        examples = self._examples[symptom]
        agreement = [example.agrees(seen, aspect) for example in examples]

        def distance(at: int) -> tuple[bool, float]:
            return at > 1, aspect.distance(examples[at].values[aspect], seen.values[aspect])

        if any(agreement):
            return min((at for at, agrees in enumerate(agreement) if agrees), key=distance)
        is_hidden = False not in agreement or (aspect == FAILURE and seen.failure)
        if is_hidden and name not in self._ends and not self._every_crash_counts:
            return None
        examples.append(seen)
        return len(examples) - 1

    def across(self, boundary: Boundary) -> list[Symptom]:
        """The symptoms that change at a boundary."""
        old, new = boundary.before[0], boundary.after
        differing = [it for it in self.symptoms if self._kind(old, it) != self._kind(new, it)]
        return [it for it in differing if self._agree(old, new, it) is not None] or differing

    def beyond_rounding(self, boundary: Boundary) -> list[Symptom]:
        """Those of them whose step is a real one. It is all of them if none is."""
        every = self.across(boundary)
        return [it for it in every if not self._is_slight(boundary, it)] or every

    def _is_slight(self, boundary: Boundary, symptom: Symptom) -> bool:
        sides = boundary.before[0], boundary.after
        can_be_compared = self._agree(*sides, symptom) is not None
        return can_be_compared and symptom.aspect.is_slight(*self._values(symptom, *sides))

    def _agree(self, old: str, new: str, symptom: Symptom) -> bool | None:
        typical = self.sampler.typical
        return typical(old, symptom.case).agrees(typical(new, symptom.case), symptom.aspect)

    def _values(self, symptom: Symptom, *names: str) -> list[object]:
        return [self.sampler.typical(name, symptom.case).get(symptom.aspect) for name in names]

    def merge_slight(self, boundaries: Sequence[Boundary]) -> bool:
        """Make one behaviour of two that meet with no real step between them. True if any did.

        Small differences add up, and some revision is the first past any threshold.
        """
        for boundary in boundaries:
            sides = boundary.before[0], boundary.after
            kept, dropped = sorted(self.verdicts[side] or 0 for side in sides)
            if kept != dropped and all(
                self._is_slight(boundary, it) for it in self.across(boundary)
            ):
                each = (
                    it.aspect.rounding(*self._values(it, *sides)) for it in self.across(boundary)
                )
                if words := next(filter(None, each), ""):
                    self.slight_steps.append(f"at {short(boundary.after)}, {words}")
                self.verdicts.update({k: kept for k, n in self.verdicts.items() if n == dropped})
                self._numbers.update({k: kept for k, n in self._numbers.items() if n == dropped})
                return True
        return False

    def lasts(self, boundary: Boundary, later: Collection[str]) -> bool:
        """Whether none of the `later` revisions behaves again as those before a boundary did."""
        return self.verdicts[boundary.before[0]] not in map(self.verdicts.get, later)

    def goodness(self) -> dict[str, bool]:
        """For each revision that was judged, whether it is free of the one symptom."""
        [symptom], (good, bad) = self.symptoms, self._ends
        judged = {name: number for name, number in self.verdicts.items() if number is not None}
        like_good = {
            number
            for name, number in judged.items()
            if number == judged[good]
            or symptom.aspect.lacks_the_fault(*self._values(symptom, name, good, bad))
        }
        return {name: number in like_good - {judged[bad]} for name, number in judged.items()}
