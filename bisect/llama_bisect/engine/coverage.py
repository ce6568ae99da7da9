"""Say what an answer covers, and what it does not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from llama_bisect.engine.observer import Observer
from llama_bisect.engine.sampler import Sampler
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import NOT_RUN
from llama_bisect.quoting import listed, short

_MOST_NAMED = 6


def passed_over(sampler: Sampler, good: str | None, *others: str) -> dict[int, str]:
    """The workloads that a side cannot run, the optional ones that the good side fails, and why.

    If that would leave no case, none is passed over.
    """
    reasons = {}
    for at, case in enumerate(sampler.cases):
        for name in filter(None, (*others[::-1], good)) if case.workload else ():
            seen = sampler.typical(name, at)
            if seen.outcome in NOT_RUN:
                reasons[at] = seen.detail
            elif name == good and case.is_optional and not seen.ok:
                reasons[at] = f"{short(name)} fails with {seen.summary}"
    return reasons if len(reasons) < len(sampler.cases) else {}


def not_watched(sampler: Sampler, reasons: Mapping[int, str]) -> list[str]:
    """One note for each reason."""
    names = defaultdict(list)
    for at, reason in reasons.items():
        names[reason].append(sampler.cases[at].name or sampler.cases[at].workload)
    return [f"not watched: {listed(its, _MOST_NAMED)} ({reason})" for reason, its in names.items()]


def scope(observer: Observer, cases: Iterable[Case] = (), left_out: Iterable[int] = ()) -> str:
    """What an all-clear covers. `left_out` are the indexes of cases that were passed over."""
    descriptions, skipped = observer.descriptions, set(left_out)
    watched = "; ".join(each.watched for each in descriptions)
    workloads = [case.workload for at, case in enumerate(cases) if at not in skipped]
    if names := list(dict.fromkeys(filter(None, workloads))):
        watched += f", in the workload{'s' * (len(names) > 1)} {', '.join(names)}"
    topics = [each.topic for each in descriptions]
    unwatched = [item for each in descriptions for item in each.unwatched if item not in topics]
    unwatched.append("what the runs answer" if observer.is_timed else "speed")
    return f"watched: {watched}; not watched: {', '.join(dict.fromkeys(unwatched))}"
