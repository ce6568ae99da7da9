"""The time of all default workloads: for SmolLM2, and for every architecture of 0.3.38."""

import os
import time
from pathlib import Path

from llama_bisect import Lab, compare
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from support import faults, models
from support.repos import patch_of


def _timed(revisions: list[str], **settings):
    """The builds are made first, and a new variable keeps every probe out of the cache."""
    os.environ["A_NEW_VARIABLE"] = str(time.time_ns())
    with Lab(watch="output", **settings) as lab:
        jobs = [Subject.parse(lab, name).job() for name in revisions]
        assert all(map(Work(lab.resources).without_search(jobs).build, jobs))
        return compare(lab, revisions, [])


def smollm2(work: Path) -> dict[str, float]:
    f16 = models.converted(models.SMOLLM2, os.environ.get("LLAMA_TEST_TORCH_PYTHON"))
    model, figures = models.quantised(f16, "Q8_0", work), {}
    for revisions in (["b9222"], ["b6191"], ["b9222", "b6191"], ["b6191", "b9222"]):
        result = _timed(revisions, repo="conda-forge", model=model)
        assert result.differing == []
        figures[f"{' against '.join(revisions[::-1])}, seconds"] = result.stats["seconds"]
    return figures


def architectures(work: Path) -> dict[str, float]:
    patch = patch_of(faults.NEW, faults.IN_OLMOE, work)
    revisions = [faults.NEW, f"{faults.NEW}+{patch}"]
    result = _timed(revisions, repo="pypi", model="random:all", lean=True)
    return {
        "architectures": len({case.model.architecture for case in result.cases}),
        "of which differ": len({result.cases[at].model.architecture for at in result.differing}),
        "builds": result.stats["builds"],
        "seconds": result.stats["seconds"],
    }
