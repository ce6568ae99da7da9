"""The ways in which llama.cpp's programs, images and archives state their version."""

import logging
import re
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_NUMBER, _COMMIT = r"(?P<number>\d{1,6})", r"(?P<commit>[0-9a-f]{7,40})"
_LABEL = r"(?:(?:\w+: )?(?:version|build|build_info) *[:=] *)?"
_SPELLINGS = [
    re.compile(spelling, re.DOTALL)
    for spelling in (
        rf"{_LABEL}{_NUMBER} \((?:{_COMMIT}|unknown)\)(?:\s.*)?",
        rf"{_LABEL}\S+ \(build {_NUMBER}, commit (?:{_COMMIT}|unknown)\)(?:\s.*)?",
        rf"{_LABEL}{_COMMIT} \({_NUMBER}\)(?:\s.*)?",
        rf"{_LABEL}b{_NUMBER}-{_COMMIT}",
        rf"(?:\S+:)?(?:server|full|light)(?:-[\w.]+)*-b{_NUMBER}",
        rf"llama-b{_NUMBER}-bin-\S+",
    )
]
# A build from a shallow clone counts only the commits that it has. Upstream's numbers were past
# this before any of its programs printed one.
_LEAST_REAL_NUMBER = 400


@dataclass(frozen=True)
class Stated:
    """Either may be missing."""

    build: str
    """Such as `b4349`."""
    commit: str


def stated_version(text: str) -> Stated | None:
    for spelling in _SPELLINGS:
        if found := spelling.fullmatch(text.strip(" \t\r\n`")):
            number = int(found["number"])
            build = f"b{number}" if number >= _LEAST_REAL_NUMBER else ""
            return Stated(build, found.groupdict().get("commit") or "")
    return None


def tell(text: str, revision: str) -> str:
    """Show what a spelling was taken to mean, and return that."""
    logger.warning("%r is %s", text.strip().partition("\n")[0], revision[:12])
    return revision
