"""Read-only questions to a git repository."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from llama_build.errors import HostError, InputError, first_error
from llama_build.host import Host
from llama_build.process import GIT_LOCATIONS
from llama_build.sources.base import History, Revision, Source, parse_date
from llama_build.tree import File, Tree

try:
    import git
except ImportError as error:  # GitPython looks for the program when it is imported
    raise HostError("git is not installed, or is not on PATH") from error

_SETTINGS = ("-c", "log.showSignature=false", "-c", "core.fsmonitor=false")


class GitSource(Source):
    """A repository that may lack blobs. They are fetched in one request a tree."""

    def __init__(self, host: Host, folder: Path) -> None:
        self._host = host
        self._folder = folder
        self._env = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        self._promisor = self._config(r"^remote\..*\.promisor$").partition(".promisor")[0][7:]

    def _bytes(self, *arguments: str, stdin: bytes = b"", check: bool = True) -> bytes:
        # GitPython cannot remove variables, and runs in our own folder if it cannot enter another.
        unset = [f"-u{name}" for name in GIT_LOCATIONS if name not in self._env]
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            status, output, errors = git.Git().execute(
                ["env", *unset, "git", "-C", str(self._folder), *_SETTINGS, *arguments],
                istream=source,
                env=self._env,
                with_exceptions=False,
                with_extended_output=True,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
            )
        if status and (check or status < 0):
            raise HostError(f"git {arguments[0]} failed in {self._folder}: {first_error(errors)}")
        return b"" if status else bytes(output)

    def _text(self, *arguments: str, check: bool = True) -> str:
        return os.fsdecode(self._bytes(*arguments, check=check)).rstrip("\n")

    def _config(self, pattern: str) -> str:
        return self._text("config", "--get-regexp", pattern, check=False)

    def _fetch(self, *arguments: str, stdin: bytes = b"") -> None:
        quiet = ["-c", "fetch.negotiationAlgorithm=noop"] if stdin else []
        flags = ["--no-write-fetch-head", "--no-auto-gc", "--recurse-submodules=no"]
        command = ["git", *quiet, "-c", "fetch.writeCommitGraph=false", "fetch", *flags, *arguments]
        done = self._host.runner.run(command, cwd=self._folder, env=self._env, stdin=stdin)
        if done.status:
            raise HostError(f"cannot fetch from {self.name}: {first_error(done.log)}")

    def _commit(self, name: str) -> str:
        if name.startswith("^"):
            return ""
        arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        return self._text(*arguments, check=False)

    def _main_line(self) -> str:
        """Where dates and pull requests are looked up. HEAD may be anywhere during a bisect."""
        names = ("refs/remotes/origin/HEAD", "refs/heads/master", "refs/heads/main", "HEAD")
        return next(filter(None, map(self._commit, names)), "HEAD")

    def _find(self, revision: str) -> str:
        if revision.startswith("-") or "\0" in revision or not revision:
            return ""
        if pull := re.fullmatch(r"(?:pr/|#)(\d+)", revision, re.IGNORECASE):
            # Only a subject's end counts: reverts and follow-ups quote the number too.
            log = self._text("log", "--format=%H %s", f"--grep=#{pull[1]}", self._main_line(), "--")
            merged = rf"^(\w+) (?:.*\(#{pull[1]}\)|Merge pull request #{pull[1]} .*)$"
            if found := re.findall(merged, log, re.MULTILINE):
                return str(found[-1])
        if commit := self._commit(revision):
            return commit
        if moment := parse_date(revision):
            before = f"--before={moment.isoformat()}"
            return self._text("rev-list", "-1", "--first-parent", before, self._main_line(), "--")
        return self._commit(f"refs/remotes/origin/{revision}")

    def resolve(self, revision: str) -> str:
        if commit := self._find(revision):
            return commit
        raise InputError(f"unknown revision {revision!r} in {self.name}{self._shallow_hint()}")

    def _shallow_commits(self) -> set[str]:
        path = self._folder / self._text("rev-parse", "--git-path", "shallow")
        return set(path.read_text().split()) if path.is_file() else set()

    def _shallow_hint(self) -> str:
        return "; the clone is shallow, so run git fetch --unshallow" * bool(
            self._shallow_commits()
        )

    def describe(self, revision: str) -> Revision:
        output = self._bytes("log", "-1", "--format=%P%x00%s%x00%an%x00%cs", revision, "--")
        parents, subject, author, date = output.decode(errors="replace").rstrip("\n").split("\0")
        remote = self._config(r"^remote\.origin\.url$")
        project = re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", remote)
        link = f"https://github.com/{project[1]}/commit/{revision}" if project else ""
        return Revision(revision, tuple(parents.split()), subject, author, date, link)

    def merge_base(self, one: str, other: str) -> str:
        if base := self._text("merge-base", one, other, check=False):
            return base
        raise InputError(f"{one[:10]} and {other[:10]} share no history{self._shallow_hint()}")

    def history(self, old: str, new: str) -> History:
        log = self._text(
            *("log", "--topo-order", "--reverse", "--format=%x00%H %P", "--name-only"),
            *("--no-renames", "--diff-merges=first-parent", f"{old}..{new}", "--"),
        )
        parents, touched = {}, {}
        for record in log.split("\0")[1:]:
            header, *paths = record.splitlines()
            commit, *ancestors = header.split()
            parents[commit], touched[commit] = tuple(ancestors), list(filter(None, paths))
        if self._shallow_commits() & parents.keys():
            raise InputError(f"part of the range is missing{self._shallow_hint()}")
        return History(parents, touched)

    def tree(self, revision: str) -> Tree:
        store = partial(self._blobs, revision)
        listing = self._text("ls-tree", "-r", "-z", "--full-tree", revision)
        rows = re.findall(r"(\d+) blob (\w+)\t([^\0]+)\0", listing)
        return Tree({path: File(blob, mode, store) for mode, blob, path in rows})

    def _blobs(self, commit: str, ids: Collection[str]) -> Iterator[tuple[str, bytes]]:
        if self._promisor:
            with self._host.cache.making("fetch", "blobs"):
                listing = self._text(
                    "rev-list", "--objects", "--missing=print", f"{commit}^{{tree}}"
                )
                if missing := set(re.findall(r"^\?(\w+)", listing, re.MULTILINE)).intersection(ids):
                    options = ("--no-tags", "--filter=blob:none", "--stdin", self._promisor)
                    self._fetch(*options, stdin="\n".join(missing).encode())
        output = self._bytes("cat-file", "--batch", stdin="\n".join(ids).encode())
        at = 0
        while at < len(output):
            start = output.index(b"\n", at) + 1
            blob, *details = output[at:start].decode().split()
            if details[0] != "blob":
                raise HostError(f"the repository {self._folder} has lost the blob {blob}")
            at = start + int(details[1]) + 1
            yield blob, output[start : at - 1]
