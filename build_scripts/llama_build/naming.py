"""The revisions that a user's names mean in any source, other products' versions included."""

import logging
from dataclasses import dataclass, field

from llama_build import products
from llama_build.errors import InputError
from llama_build.host import Host
from llama_build.sources.base import Gap, Source
from llama_build.upstream import number_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ends:
    revisions: tuple[str, str]
    notes: list[str] = field(default_factory=list)
    """What each name became, where that is not plain."""
    own_change: str = ""
    """If both are versions of one product, where to look if their llama.cpp is not to blame."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """For each end that stands in for another, the build that was asked for."""


def _in_upstreams_words(host: Host, source: Source, name: str) -> tuple[str, list[str]]:
    if not (release := products.release_named(name)):
        return name, []
    if release.product is products.PYTHON and source.name == "pypi":
        return release.version, []
    pin = release.pin(host)
    logger.warning("%s", note := f"{release} holds llama.cpp {pin[:12]}")
    return f"llama.cpp@{pin}" if pin.startswith("v") else pin, [note]


def resolve(host: Host, source: Source, name: str) -> str:
    return source.resolve(_in_upstreams_words(host, source, name)[0])


def _is_older(source: Source, gap: Gap, other: str | Gap) -> bool:
    if isinstance(other, Gap):
        return number_of(gap.build) < number_of(other.build)
    return gap.older is None or source.merge_base(gap.older, other) != other


def _outwards(source: Source, end: str | Gap, other: str | Gap) -> tuple[str, list[str]]:
    """A neighbour inside the range might leave the fault out of it."""
    if not isinstance(end, Gap):
        return end, []
    side, neighbour = (
        ("before", end.older) if _is_older(source, end, other) else ("after", end.newer)
    )
    kind = "" if end.backend == "cpu" else f"a {end.backend} build of "
    lack = f"{source.name} lacks {kind}{end.build}"
    if not neighbour:
        inner = str(end) if str(end) != other else ""
        advice = f"; inside the range, the nearest is {inner}" if inner else ""
        advice += "; for the CPU's builds, give --backend cpu" * bool(kind)
        raise InputError(f"{lack}, and has nothing near {side} it{advice}")
    logger.warning("%s", note := f"{lack}, so the nearest {side} it stands in: {neighbour}")
    return neighbour, [note]


def _products_own_change(one: str, other: str) -> str:
    first, second = products.release_named(one), products.release_named(other)
    if not first or not second or first.product is not second.product or first == second:
        return ""
    if first.order > second.order:
        first, second = second, first
    return f"the change is likely {first.product.title}'s own: {first.changes_until(second)}"


def resolve_ends(host: Host, source: Source, one: str, other: str) -> Ends:
    """Where the source lacks an end, its nearest neighbour outside the range stands in."""
    names, notes = zip(*(_in_upstreams_words(host, source, it) for it in (one, other)), strict=True)
    own_change = _products_own_change(one, other)
    if own_change and names[0] == names[1]:
        return Ends((names[0], names[0]), [*notes[0], *notes[1]], own_change)
    located = {name: source.locate(name) for name in dict.fromkeys(names)}
    first, second = located[names[0]], located[names[1]]
    if first == second and isinstance(first, Gap):
        raise InputError(f"{source.name} lacks {first.build}: try {first}")
    (start, moved), (end, also_moved) = (
        _outwards(source, first, second),
        _outwards(source, second, first),
    )
    stand_ins = {
        it: gap.build for it, gap in ((start, first), (end, second)) if isinstance(gap, Gap)
    }
    return Ends((start, end), [*notes[0], *notes[1], *moved, *also_moved], own_change, stand_ins)
