"""List every change in a range, whether or not it lasts until the newer endpoint."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from llama_bisect.aspects import Weight
from llama_bisect.engine import changes
from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.bisection import RangeSearch
from llama_bisect.engine.coverage import Coverage
from llama_bisect.engine.endpoints import Reason, is_right, shows_nothing, varies
from llama_bisect.engine.explain import smallest_input
from llama_bisect.engine.guides import Priors
from llama_bisect.engine.judging import Effort, Verdict, judge
from llama_bisect.engine.noisy import Found
from llama_bisect.engine.sampler import Symptom
from llama_bisect.engine.search import Search
from llama_bisect.observations import SETUP_FAILURES, Observation, Outcome, Probe
from llama_bisect.quoting import counted, short
from llama_bisect.results import Bisection, Column, Status
from llama_bisect.search.boundaries import main_line
from llama_build import upstream

_TRENDS = {
    (True, False): "better",
    (False, True): "worse",
    (True, True): "mixed",
    (False, False): "neither",
}


class Timeline(RangeSearch):
    roles = "older", "newer"

    def attempt(self, is_noisy: bool) -> Bisection | Reason | None:
        sampler, (old, new), cases = self.sampler, self.ends, range(len(self.sampler.cases))
        if all(sampler.typical(end, 0).outcome in SETUP_FAILURES for end in self.ends):
            message = f"The model works at neither end ({sampler.typical(new, 0).summary})."
            return Reason(Status.UNTESTABLE, message)
        effort = Effort(runs=0 if self.is_a_guide else 1, most_pairs=0)
        self.judgement = judge(sampler, old, new, cases, effort)
        if unknown := self.judgement.that_are(Verdict.UNKNOWN):
            return varies(sampler, unknown[0])
        varying = set(sampler.varying)
        self.judgement.set_aside = [it for it in sampler.varying if it.aspect.may_vary]
        behaviours = Behaviours(sampler, self._symptoms(), self.ends, every_crash_counts=True)
        search = Search([behaviours], self.cheaper, self.so_far)
        line = main_line(self.history(new).parents, old, new)
        search.test(self._required(line, behaviours))
        found = [
            Found(symptom, boundary)
            for boundary in search.narrow(self.history(new), old, new)[behaviours]
            for symptom in behaviours.beyond_rounding(boundary)
        ]
        # A corpus puts common text first. A wrong answer says more than a crash does.
        found.sort(
            key=lambda it: (it.symptom.aspect.weight == Weight.FAILURE, it.symptom.aspect.weight)
        )
        self.keep(search)
        self.confirm(found)
        if unsteady := [
            it for it, names in sampler.varying.items() if names and not it.aspect.may_vary
        ]:
            return varies(sampler, unsteady[0])
        if sampler.varying.keys() > varying:
            return None
        if not found and (reason := shows_nothing(sampler, old, new)):
            return reason
        return self._list(found, line, behaviours)

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.sampler, None, *self.ends)

    def _symptoms(self) -> list[Symptom]:
        """Each aspect that both endpoints' eras can state, although a case may crash at one."""
        sides = [self.sampler.first[end].results for end in self.ends]
        old, new = ({aspect for seen in side for aspect in seen.aspects} for side in sides)
        if not all(any(seen.ok and not seen.failure for seen in side) for side in sides):
            old = new = old | new
        watched = set(self.coverage.watched)
        return [
            Symptom(case, aspect)
            for case, (one, other) in enumerate(zip(*sides, strict=True))
            for aspect in dict.fromkeys([*one.aspects, *other.aspects])
            if aspect in old and aspect in new and case in watched
            if Symptom(case, aspect) not in self.judgement.set_aside
        ]

    def _required(self, line: Sequence[str], behaviours: Behaviours) -> list[str]:
        """The revisions to test even if their neighbours agree."""
        history = self.history(line[-1])
        if self.cheaper.findings:
            return self.cheaper.suggest(line, behaviours)
        if self.question.exhaustive or not history.touched:
            return list(line)
        suspects = Priors(self.observer, history, ()).likely
        if any(upstream.TOKENIZER in each.likely for each in self.observer.descriptions):
            edits = [
                name for name, paths in history.touched.items() if upstream.TABLE_HOST in paths
            ]
            if edits and not self._lacks_the_table(edits[0]):  # it had the table, and lost it once
                suspects.update(edits[: bisect_left(edits, True, key=self._lacks_the_table)])
        return [revision for revision in line if revision in suspects]

    def _lacks_the_table(self, revision: str) -> bool:
        """The table of pre-tokenizers was for a while in a file that is not the tokenizer's."""
        tree = self.observer.source.tree(revision).only(upstream.TABLE_HOST.__eq__)
        return not any(upstream.TABLE_MARK in text for _, text in tree.read(tree.files))

    def _row(self, name: str) -> Probe:
        """Between the endpoints, only the cases that are watched have been run."""
        sampler, not_run = self.sampler, Observation(Outcome.UNSUPPORTED, detail="not watched")
        results = (
            sampler.typical(name, at) if at in sampler.samples[name] else not_run
            for at in range(len(sampler.cases))
        )
        return replace(sampler.first[name], results=tuple(results))

    def _list(self, found: list[Found], line: Sequence[str], seen: Behaviours) -> Bisection:
        sampler, (old, new), cases = self.sampler, self.ends, range(len(self.sampler.cases))
        result = self.result(Status.NO_CHANGE, "No change of behaviour was found.", 0)
        described = changes.describe(sampler, found, self.judgement, self.order)
        result.cases, result.changes = list(sampler.cases), list(described.values())
        del result.endpoints[2:]
        answers = enumerate(self.question.expected(sampler.cases))
        known = {case: right for case, right in answers if right and right.ok}

        def right_in(name: str, some: Sequence[int]) -> int:
            return sum(is_right(sampler.typical(name, at), known[at]) for at in some if at in known)

        for boundary, (first, *_) in changes.by_boundary(found).items():
            change = described[boundary]
            if not self.is_a_guide:
                small = smallest_input(sampler, first, change)
                change.case, change.before, change.after = small.case, small.before, small.after
            [change.expected] = self.question.expected([change.case])
            if known.keys() & change.changed_cases:
                sides = boundary.after, boundary.before[0]
                mended, broken = (right_in(side, change.changed_cases) > 0 for side in sides)
                change.trend = _TRENDS[mended, broken]
        steps = [old, *(boundary.after for boundary in described)]
        result.grid = [Column(short(name), self._row(name)) for name in steps]

        if described:
            result.status = Status.FOUND if all(it.proven for it in described) else Status.RANGE
            result.message = f"{counted(len(described), 'change')} of behaviour."
            result.notes += [f"taken for rounding: {words}" for words in seen.slight_steps]
        elif seen.slight_steps:
            result.status, result.message = Status.ROUNDING, self.only_rounding
        else:
            result.notes.append(self.coverage.scope)
            for case, aspect in self.judgement.verdicts:
                if aspect.rounding(*(sampler.typical(end, case).get(aspect) for end in self.ends)):
                    result.status = Status.ROUNDING
                    result.message = "No revision was found to change more than the rounding."
        if known:
            count = f"{right_in(new, cases)} of {len(known)}"
            result.notes.append(f"{short(new)} gives the expected ids for {count} cases")
        if unseen := [revision for revision in line if seen.verdicts.get(revision) is None]:
            lean = sum(it.get(name) is not None for it in self.cheaper.findings for name in unseen)
            how = f" ({lean} of them were, on lean builds)" if lean else ""
            more = "" if seen.verdicts.keys() >= set(unseen) else "; --exhaustive tries them all"
            result.notes.append(
                f"{len(unseen)} of {len(line)} revisions were not observed{how}, so a change that"
                f" is made and undone among them can be missed{more}"
            )
        return result
