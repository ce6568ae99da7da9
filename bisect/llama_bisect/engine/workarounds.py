"""Find the flags that a fault needs, and the switches that cure it."""

import logging
from collections.abc import Sequence
from itertools import accumulate

from llama_bisect.aspects import FAILURE
from llama_bisect.engine.noisy import Found, measure_part
from llama_bisect.engine.sampler import Sampler
from llama_bisect.observations import NOT_RUN, Job, Variant
from llama_bisect.search.shrink import shrink_set
from llama_build import HostError, InputError

logger = logging.getLogger(__name__)

_WELL, _ILL = "well", "ill"


class Trials:
    """Runs of the two sides of a change under other flags. If that is a fix, the older is ill."""

    def __init__(self, sampler: Sampler, found: Found) -> None:
        self._sampler, self._found = sampler, found
        self._case, self._aspect = found.symptom
        self._oracle = sampler.observer.oracle_of(sampler.cases[self._case])
        sides = found.boundary.before[0], found.boundary.after
        self._well, self._ill = sides[::-1] if found.is_fix else sides

    def _run(self, well: Job, ill: Job) -> Sampler | None:
        """Each trial has its own baseline. None if these flags do not suit the build or machine."""
        trial = Sampler(self._sampler.observer, self._sampler.cases)
        trial.jobs = {_WELL: well, _ILL: ill}
        try:
            trial.add([_WELL, _ILL], [self._case])
        except (HostError, InputError) as error:
            self._oracle.resources.host.runner.check()
            logger.info("That cannot be tried: %s", error)
            return None
        return trial

    def _is_measured_apart(self, trial: Sampler) -> bool:
        """Whether at least half of the change lies between the two."""
        across = self._found.across
        assert across
        runs = measure_part(
            trial, *((_ILL, _WELL) if self._found.is_fix else (_WELL, _ILL)), across
        )
        return runs.is_established and runs.size / across.size > 0.5

    def _is_plainly_no_cure(self, trial: Sampler) -> bool:
        """Most switches change nothing, which a few failures show long before pairs of runs do."""
        across, case = self._found.across, self._case
        assert across
        if trial.typical(_WELL, case).outcome in NOT_RUN:
            return True
        if self._aspect != FAILURE:
            return False
        halfway = len(across.values) * (across.effect.before + across.effect.after) / 2
        runs = (trial.repeat([_WELL], [case])[_WELL] for _ in across.values)
        failures = accumulate(across.quantity.of(run) or 0 for run in runs)
        return any(so_far > halfway for so_far in failures)

    def _agree(self, trial: Sampler) -> bool | None:
        well, ill = (trial.typical(name, self._case) for name in (_WELL, _ILL))
        agree = well.agrees(ill, self._aspect)
        if agree is False:
            return self._aspect.is_slight(well.get(self._aspect), ill.get(self._aspect))
        return agree

    def _shows(self, variant: Variant) -> bool:
        """Whether the sides still differ in the same way."""
        trial = self._run(Job(self._well, variant=variant), Job(self._ill, variant=variant))
        if not trial or self._found.across:
            return trial is not None and self._is_measured_apart(trial)
        return self._agree(trial) is False and all(
            trial.typical(name, self._case).agrees(self._sampler.typical(side, self._case), FAILURE)
            for name, side in ((_WELL, self._well), (_ILL, self._ill))
        )

    def _cures(self, variant: Variant) -> bool:
        """It must make the ill side like the well one as that is, and not make both ill."""
        logger.info("Trying %s", variant.added or " ".join(variant.variables))
        switched = Job(self._ill, variant=variant)
        if self._found.across:
            trial = self._run(switched, Job(self._ill))
            if trial is None or self._is_plainly_no_cure(trial):
                return False
            return self._is_measured_apart(trial)
        trial = self._run(Job(self._well), switched)
        return trial is not None and bool(self._agree(trial))

    def needed_flags(self) -> list[str] | None:
        """None where no flags are known."""
        if (flags := self._oracle.flags) is None:
            return None

        def suffice(kept: Sequence[str]) -> bool:
            logger.info("Trying %d of %d flags", len(kept), len(flags))
            return self._shows(Variant(dropped=frozenset(flags).difference(kept)))

        needed = [] if not flags or suffice([]) else shrink_set(flags, suffice)
        return [flag for flag in flags if flag in needed]

    def cures(self) -> list[str]:
        """A backend has dozens of variables, so those are first tried all at once."""
        cures = [it for it in self._oracle.switches if self._cures(Variant(added=it))]
        build = self._sampler.observer.build(Job(self._ill, [self._sampler.cases[self._case]]))
        names = self._oracle.variables_of(build) if build else []

        def cure(some: Sequence[str]) -> bool:
            return self._cures(Variant(variables=dict.fromkeys(some, "1")))

        if names and cure(names):
            cures.append(" ".join(f"{name}=1" for name in shrink_set(names, cure)))
        return cures
