"""`--prebuilt`: narrow a range on upstream's binaries, and compile only what is left.

The binaries choose what to compile. A commit is named only on our own builds.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from llama_bisect.lab import Lab
from llama_bisect.quoting import short
from llama_bisect.results import Bisection, Status
from llama_bisect.search.boundaries import main_line
from llama_build import InputError

logger = logging.getLogger(__name__)


class Search(Protocol):
    def __call__(
        self, good: str, bad: str, hints: Sequence[str] = (), last: bool = True
    ) -> Bisection:
        """With the lab's present settings. Only the `last` stage's answer is explained."""


def search_in_two_stages(lab: Lab, good: str, bad: str, search: Search) -> Bisection:
    from llama_build.prebuilt.releases import UpstreamBuilds
    from llama_build.sources.git.history import GitSource

    def compile_everything(reason: str) -> Bisection:
        logger.info("Compiling the whole range, since %s", reason)
        result = search(good, bad)
        result.notes.append(f"the whole range was compiled, since {reason}")
        return result

    if not isinstance(lab.source, GitSource):
        raise InputError("--prebuilt needs a git source: a clone or a URL")
    if lab.patches or lab.convert:
        raise InputError("--prebuilt cannot have --patch or --convert: binaries have no sources")
    lab.prepare()  # a missing compiler shows now, and not after the downloads
    old = lab.source.merge_base(good, bad)
    if old not in (good, bad):
        return compile_everything("the endpoints have diverged")
    new = bad if old == good else good
    binaries = UpstreamBuilds(lab.host, lab.backend)
    builds = binaries.builds_by_commit()
    line = main_line(lab.source.history(old, new).parents, old, new)
    commits = {builds[commit]: commit for commit in line if commit in builds}
    if len(commits) < 2:
        return compile_everything("upstream published fewer than two of its commits")

    first, *_, last = commits
    with lab.changed(repo=binaries, defines={}, cuda_arch=None):
        coarse = search(*((first, last) if old == good else (last, first)), last=False)
    if not coarse.culprit:
        said = coarse.message.removesuffix(".")
        return compile_everything(f"upstream's builds {first} to {last} gave no answer ({said})")

    pair = coarse.culprit.previous.id, coarse.culprit.candidates[-1].id
    before, after = commits[pair[0]], commits[pair[1]]
    logger.info("Upstream's builds change between %s and %s; compiling there", *pair)
    # An endpoint without a binary has not been seen yet, and the change may lie next to it.
    ends = {old: before if old in builds else old, new: after if new in builds else new}
    fine = search(ends[good], ends[bad], hints=[before, after])
    if not fine.culprit:
        return _only_in_binaries(lab, coarse, fine, before, after)
    fine.path[:0] = coarse.path
    fine.notes.append("upstream's builds change between {} and {}".format(*pair))
    return fine


def _only_in_binaries(
    lab: Lab, coarse: Bisection, fine: Bisection, before: str, after: str
) -> Bisection:
    assert coarse.culprit
    pair = f"{coarse.culprit.previous.id} and {coarse.culprit.candidates[-1].id}"
    commits = lab.source.history(before, after).parents
    change = replace(
        coarse.culprit,
        revision=None,
        previous=lab.source.describe(before),
        candidates=[lab.source.describe(commit) for commit in commits],
    )
    message = (
        f"Upstream's builds change between {pair}, but our own builds do not show it."
        f" {fine.message} The cause is in {short(before)}..{short(after)}, or in how upstream"
        " builds; -D can bring our builds closer to those."
    )
    path = [*coarse.path, *fine.path]
    return replace(
        coarse, status=Status.RANGE, message=message, changes=[change], culprit=change, path=path
    )
