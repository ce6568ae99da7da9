"""Judge the work tree, for `git bisect run`."""

from dataclasses import replace

from llama_bisect.commands.compare import expectation, settle_input
from llama_bisect.costs import Account
from llama_bisect.engine.verdicts import Judge, forgotten_specials, is_right
from llama_bisect.lab import Cases, Lab
from llama_bisect.observations import Probe
from llama_bisect.results import Check, Column
from llama_build import InputError, Level

_MOST_SHOWN = 20


def check(lab: Lab, cases: Cases, *, good: str | None = None) -> Check:
    """Compare with the cases' own ids, the reference, or the revision `good`."""
    account = Account(lab)
    settled = settle_input(lab, cases)
    if bool(good) == bool(lab.reference or any(case.ids is not None for case in settled)):
        raise InputError(
            "say what is right with one of --expect, --reference, --good or cases with ids"
        )
    if not lab.source.work_tree().is_llama_cpp:
        raise InputError(f"{lab.source.name} is not a llama.cpp clone")
    good = good and lab.source.resolve(good)
    lab.prepare()

    def trusted_probe(revision: str | None) -> Probe:
        probe = lab.probe(revision, settled)
        doubtful = probe.level != Level.FULL and any(
            seen.broke and not seen.ok for seen in probe.results
        )
        return lab.probe(revision, settled, full=True) if doubtful else probe

    right = (
        Column("good", trusted_probe(good), lab.source.describe(good))
        if good
        else expectation(lab, settled)
    )
    assert right
    for number, answer in enumerate(right.probe.results, 1):
        if not answer.ok:
            raise InputError(
                f"the {right.name} answer to case {number} is missing ({answer.summary})"
            )
    probe = trusted_probe(None)
    pairs = list(zip(probe.results, right.probe.results, strict=True))
    wrong = [index for index, (seen, answer) in enumerate(pairs) if not is_right(seen, answer)]
    skipped = all(Judge().verdict(Probe((probe.results[index],))) is None for index in wrong)
    verdict = "good" if not wrong else "skip" if skipped else "bad"
    shown = wrong[: 1 if skipped else _MOST_SHOWN]
    columns = [
        replace(
            column,
            probe=replace(column.probe, results=tuple(column.probe.results[i] for i in shown)),
        )
        for column in (right, Column("work tree", probe))
    ]
    result = Check(verdict=verdict, cases=[settled[i] for i in shown], columns=columns)
    if verdict == "bad" and (hint := forgotten_specials(*pairs[wrong[0]])):
        result.notes.append(hint)
    if verdict == "bad" and len(settled) > 1:
        result.notes.append(f"{len(wrong)} of {len(settled)} cases are wrong")
    return account.close(result, [probe])
