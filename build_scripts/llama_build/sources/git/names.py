"""The commit that a user's words mean: git's own names, build numbers, dates, pull requests."""

import logging
import re
from datetime import UTC, datetime, timedelta

from llama_build.errors import InputError
from llama_build.sources.base import parse_date
from llama_build.sources.git.build_numbers import number_builds
from llama_build.sources.git.remotes import Branch, Remotes
from llama_build.sources.git.repository import Repository

logger = logging.getLogger(__name__)

# Shorter than any hash that git prints, which has seven characters or more.
_BUILD = re.compile(r"(b?)([1-9][0-9]{0,4})", re.IGNORECASE)
_PULL_REQUEST = re.compile(r"(?:pr/|#)([0-9]+)", re.IGNORECASE)


def split_steps(revision: str) -> tuple[str, str]:
    """A name and the steps from it: `b9930~2` is `b9930` and `~2`."""
    name = re.split(r"[~^]", revision)[0]
    return name, revision.removeprefix(name)


class Names:
    def __init__(self, repository: Repository, remotes: Remotes, source_name: str) -> None:
        self._repository = repository
        self._remotes = remotes
        self._source_name = source_name
        self._builds: dict[str, dict[int, str]] = {}

    def resolve(self, revision: str) -> str:
        name, steps = split_steps(revision)
        if not name or name.startswith("-") or "\0" in revision:
            raise self._unknown(revision)
        commit = self._find(name)
        if commit and steps:
            commit = self._repository.commit(commit + steps)
        if not commit:
            raise self._unknown(revision)
        return commit

    def _unknown(self, revision: str, why: str = "") -> InputError:
        hint = self._repository.shallow_hint()
        if re.fullmatch(r"0\.\d\.\d+", revision):
            hint = f"; for a version of llama-cpp-python, write llama-cpp-python=={revision}"
            if self._first_ref(f"tags/v{revision}"):
                hint += f", and llama.cpp's own is v{revision}"
        return InputError(f"unknown revision {revision!r} in {self._source_name}{why}{hint}")

    def _find(self, name: str) -> str:
        if build := _BUILD.fullmatch(name):
            return self._first_ref(f"tags/{name}", f"heads/{name}") or self._build(
                name, int(build[2])
            )
        pull = _PULL_REQUEST.fullmatch(name)
        if pull and (commit := self._merged(pull[1])):
            return commit
        if commit := self._repository.commit(name):
            return commit
        if moment := parse_date(name):
            return self._last_before(name, moment)
        remotes = dict.fromkeys(["origin", *self._remotes.upstreams])
        return self._first_ref(*(f"remotes/{remote}/{name}" for remote in remotes))

    def _first_ref(self, *refs: str) -> str:
        commits = (self._repository.commit(f"refs/{ref}") for ref in refs)
        return next(filter(None, commits), "")

    def _build(self, word: str, number: int) -> str:
        """git would take such a word for the start of a hash, which it seldom is meant as."""
        build = self._first_ref(f"tags/b{number}") or self._counted(number)
        if build and not word.isdigit():
            return build
        hashed = self._repository.commit(word)
        if word.isdigit() and hashed and hashed != build:
            raise InputError(
                f"{word} is ambiguous: write b{number} for the build of that number,"
                f" or {hashed[:12]} for the commit whose hash starts so"
            )
        if build:
            return build
        why = f": there is no tag b{number}, and {self._why_not_counted(number)}"
        if hashed:
            why += f" (write {hashed[:12]} for the commit whose hash starts so)"
        raise self._unknown(word, why)

    def _numbered(self, line: Branch) -> dict[int, str]:
        """Empty if the line's start was not cloned, so that every count would be too low."""
        if line.tip not in self._builds:
            parents = self._repository.parents(line.tip)
            whole = self._repository.shallow_commits().isdisjoint(parents)
            self._builds[line.tip] = number_builds(parents, line.tip) if whole else {}
        return self._builds[line.tip]

    def _counted(self, number: int) -> str:
        line = self._remotes.main_line()
        if not line or number not in self._numbered(line):
            return ""
        self._require_tags_to_agree(line, number)
        return self._numbered(line)[number]

    def _why_not_counted(self, number: int) -> str:
        line = self._remotes.main_line()
        if not line or not (builds := self._numbered(line)):
            return "the commits cannot be counted"
        if number > max(builds):
            return f"by the count of its commits {line.name} ends at b{max(builds)}"
        before = max(other for other in builds if other < number)
        after = min(other for other in builds if other > number)
        return f"a merge takes {line.name} from b{before} to b{after}"

    def _require_tags_to_agree(self, line: Branch, number: int) -> None:
        """A fork's own commits shift the count, which the next tag on either side may show."""
        listing = self._repository.text("for-each-ref", "--format=%(refname)", "refs/tags/b*")
        tags = [int(n) for n in re.findall(r"^refs/tags/b([1-9][0-9]*)$", listing, re.MULTILINE)]
        builds = self._numbered(line)
        below = sorted(tag for tag in tags if tag < number)
        above = sorted(tag for tag in tags if number < tag <= max(builds))
        for tag in below[-1:] + above[:1]:
            if builds.get(tag) != self._first_ref(f"tags/b{tag}"):
                raise InputError(
                    f"there is no tag b{number}, and the tag b{tag} is not where counting along"
                    f" {line.name} puts it: fetch upstream's tags, or name the commit (the count"
                    f" gives {builds[number][:10]})"
                )

    def _merged(self, number: str) -> str:
        # Only a subject's end counts: reverts and follow-ups quote the number too.
        merged = re.compile(rf".*\(#{number}\)|Merge pull request #{number} .*")
        search = ("--fixed-strings", f"--grep=#{number}")
        for find_line in (self._remotes.upstream_line, self._remotes.own_line):
            if line := find_line():
                rows = self._repository.log(("%H", "%s"), *search, line.tip)
                if commits := [commit for commit, subject in rows if merged.fullmatch(subject)]:
                    return commits[-1]
        return ""

    def _last_before(self, date: str, moment: datetime) -> str:
        line = self._remotes.main_line()
        if not line:
            return ""
        [[seconds]] = self._repository.log(["%ct"], "-1", line.tip)
        newest = datetime.fromtimestamp(int(seconds), UTC)
        if moment - newest > timedelta(days=1):
            logger.warning(
                "%s is later than the newest commit of %s, so it means that one, of %s",
                *(date, line.name, newest.date()),
            )
        if moment >= newest:
            return line.tip
        limit = f"--min-age={max(0, int(moment.timestamp()))}"
        return self._repository.text("rev-list", "-1", "--first-parent", limit, line.tip, "--")
