"""Upstream numbers a build by counting the commit and all its ancestors."""

from collections.abc import Mapping, Sequence


def number_builds(parents: Mapping[str, Sequence[str]], tip: str) -> dict[int, str]:
    """The commits of a main line by number, oldest first. A merge skips some numbers."""
    line = [tip]
    while parents[line[-1]]:
        line.append(parents[line[-1]][0])

    builds: dict[int, str] = {}
    counted: set[str] = set()
    for commit in reversed(line):
        waiting = [commit]
        while waiting:
            ancestor = waiting.pop()
            if ancestor not in counted:
                counted.add(ancestor)
                waiting.extend(parents[ancestor])
        builds[len(counted)] = commit
    return builds
