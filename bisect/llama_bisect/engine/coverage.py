"""Say what an answer covers, and what it does not."""

from collections import defaultdict
from collections.abc import Iterable

from llama_bisect.engine.observer import Observer
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.observations import NOT_RUN
from llama_bisect.quoting import listed, short

_MOST_NAMED = 6


class Coverage:
    """It leaves out the workloads that a side cannot run, and optional ones that `good` fails.

    If that would leave no case, all are watched.
    """

    def __init__(self, sampler: Sampler, good: str | None, *others: str) -> None:
        self._sampler, reasons = sampler, {}
        for at, case in enumerate(sampler.cases):
            for name in filter(None, (*others[::-1], good)) if case.workload else ():
                seen = sampler.typical(name, at)
                if seen.outcome in NOT_RUN:
                    reasons[at] = seen.detail
                elif name == good and case.is_optional and not seen.ok:
                    reasons[at] = f"{short(name)} fails with {seen.summary}"
        self._reasons = reasons if len(reasons) < len(sampler.cases) else {}
        self.watched = [at for at in range(len(sampler.cases)) if at not in self._reasons]

    @property
    def gaps(self) -> list[str]:
        """One note for each reason why cases were left out."""
        cases, names = self._sampler.cases, defaultdict(list)
        for at, reason in self._reasons.items():
            names[reason].append(cases[at].name or cases[at].workload)
        return [f"not watched: {listed(its, _MOST_NAMED)} ({why})" for why, its in names.items()]

    @property
    def scope(self) -> str:
        cases = self._sampler.cases
        return scope(self._sampler.observer, (cases[at].workload for at in self.watched))


def set_aside(sampler: Sampler, symptoms: Iterable[Symptom]) -> list[str]:
    """A note, if there are any."""
    names = listed([*dict.fromkeys(map(sampler.name_of, symptoms))], _MOST_NAMED)
    return [f"set aside, since it varies between runs of one build: {names}"] if names else []


def scope(observer: Observer, workloads: Iterable[str] = ()) -> str:
    """What an all-clear covers."""
    descriptions = observer.descriptions
    watched = "; ".join(each.watched for each in descriptions)
    if names := list(dict.fromkeys(filter(None, workloads))):
        watched += f", in the workload{'s' * (len(names) > 1)} {', '.join(names)}"
    topics = [each.topic for each in descriptions]
    unwatched = [item for each in descriptions for item in each.unwatched if item not in topics]
    unwatched.append("what the runs answer" if observer.is_timed else "speed")
    return f"watched: {watched}; not watched: {', '.join(dict.fromkeys(unwatched))}"
