"""Read-only questions to a git repository."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from llama_build.errors import HostError, InputError
from llama_build.sources.base import History, Revision, Source
from llama_build.sources.git.names import Names, split_steps
from llama_build.sources.git.objects import Fetcher, attach_store
from llama_build.sources.git.remotes import Remotes
from llama_build.sources.git.repository import GitRefused, Repository
from llama_build.sources.spellings import Stated, stated_version, tell
from llama_build.tree import File, Tree

logger = logging.getLogger(__name__)


class GitSource(Source):
    """A repository that may lack blobs or trees. Only one that is `ours` is ever written to."""

    def __init__(self, name: str, repository: Repository, *, ours: bool) -> None:
        self.name = name
        self._repository = repository
        self._remotes = Remotes(repository)
        self._names = Names(repository, self._remotes, name)
        self._fetcher: Fetcher | None = None
        if self._remotes.promisors:
            store = repository if ours else attach_store(repository)
            self._fetcher = Fetcher(repository, self._remotes, store)

    def resolve(self, revision: str) -> str:
        try:
            return self._names.resolve(revision)
        except InputError:
            if stated := stated_version(revision):
                return tell(revision, self._resolve_stated(stated))
            name, _ = split_steps(revision)
            if not self._fetcher or not re.fullmatch(r"[0-9a-f]{40}", name):
                raise
        # A server may hold a commit that no branch does, such as an open pull request's.
        with contextlib.suppress(GitRefused):
            self._fetcher.commit(name)
        return self._names.resolve(revision)

    def _resolve_stated(self, stated: Stated) -> str:
        """The hash comes first: a fork's or a patched build's number is not upstream's."""
        if not stated.commit and not stated.tag:
            raise InputError("that version names no commit and no real build number: try its date")
        try:
            return self.resolve(stated.commit or stated.tag)
        except InputError as error:
            if not stated.commit or not stated.tag:
                raise
            raise InputError(
                f"{error}: it may be a fork's commit; for upstream's build of that number, write"
                f" {stated.tag}"
            ) from error

    def earlier(self, revision: str) -> list[str]:
        return self._repository.text("rev-list", "--first-parent", revision, "--").split()[1:]

    def describe(self, revision: str) -> Revision:
        [row] = self._repository.log(("%P", "%s", "%an", "%cs"), "-1", revision)
        parents, subject, author, date = row
        link = self._remotes.link(revision)
        return Revision(revision, tuple(parents.split()), subject, author, date, link)

    def merge_base(self, one: str, other: str) -> str:
        if base := self._repository.ask("merge-base", one, other):
            return base
        hint = self._repository.shallow_hint()
        raise InputError(f"{one[:10]} and {other[:10]} share no history{hint}")

    def history(self, old: str, new: str) -> History:
        parents = self._repository.parents(f"{old}..{new}")
        if self._repository.shallow_commits() & parents.keys():
            raise InputError(f"part of the range is missing{self._repository.shallow_hint()}")
        try:
            return History(parents, self._touched(parents))
        except GitRefused as error:
            if not self._fetcher:
                raise
            logger.warning("Going on without knowing which files the commits touch: %s", error)
            return History(parents)

    def _touched(self, parents: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """The paths in which each commit differs from its first parent."""
        pairs = [(commit, *ancestors[:1]) for commit, ancestors in parents.items()]
        listing = self._read_trees(
            {commit for pair in pairs for commit in pair},
            *("diff-tree", "--stdin", "-r", "-z", "--name-only", "--root", "--always"),
            stdin="".join(" ".join(pair) + "\n" for pair in pairs),
        )
        touched: dict[str, list[str]] = {}
        for word in listing.split("\0")[:-1]:
            if word in parents:
                paths = touched[word] = []
            else:
                paths.append(word)
        return touched

    def tree(self, revision: str) -> Tree:
        store = partial(self._blobs, revision)
        rows = self._entries(revision)
        return Tree(
            {path: File(blob, mode, store) for mode, kind, blob, path in rows if kind == "blob"}
        )

    def _entries(self, commit: str) -> list[tuple[str, str, str, str]]:
        """The mode, kind, id and path of each file and submodule."""
        listing = self._read_trees([commit], "ls-tree", "-r", "-z", "--full-tree", commit)
        return re.findall(r"(\d+) (\w+) (\w+)\t([^\0]+)\0", listing)

    def _read_trees(self, commits: Collection[str], *command: str, stdin: str = "") -> str:
        """Run a command that needs the trees of `commits`, and fails if one is not there."""
        try:
            return self._repository.text(*command, stdin=stdin)
        except GitRefused:
            if not self._fetcher:
                raise
        self._fetcher.trees(commits)
        return self._repository.text(*command, stdin=stdin)

    def _blobs(self, commit: str, ids: Collection[str]) -> Iterator[tuple[str, bytes]]:
        if self._fetcher:
            self._fetcher.blobs(commit, ids)
        output = self._repository.read("cat-file", "--batch", stdin="\n".join(ids))
        at = 0
        while at < len(output):
            start = output.index(b"\n", at) + 1
            blob, *details = output[at:start].decode().split()
            if details[0] != "blob":
                raise HostError(f"the repository {self.name} has lost the blob {blob}")
            at = start + int(details[1]) + 1
            yield blob, output[start : at - 1]
