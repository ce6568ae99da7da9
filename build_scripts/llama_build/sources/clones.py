"""The user's clone, which is only read, and our own blobless clone of a URL."""

import logging
import re
from pathlib import Path

import filelock

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, first_error
from llama_build.host import Host
from llama_build.sources.base import parse_date
from llama_build.sources.history import GitSource
from llama_build.sources.urls import without_secrets
from llama_build.sources.work_tree import WorkTree
from llama_build.tree import Tree

logger = logging.getLogger(__name__)


class LocalClone(GitSource):
    def __init__(self, host: Host, folder: Path) -> None:
        self.name = str(folder)
        super().__init__(host, folder)
        if not self._text("rev-parse", "--git-dir", check=False):
            raise InputError(f"{folder} is not a git repository that git will open")
        self._top = self._text("rev-parse", "--show-toplevel", check=False)
        self._folder = Path(self._top or folder)
        if self._promisor:
            # Blobs that a partial clone lacks are fetched into the cache, not into the clone.
            theirs = self._text("rev-parse", "--path-format=absolute", "--git-path", "objects")
            ours = host.cache.ensure(
                "clones", digest("blobs", theirs), lambda _: None, growing=True
            )
            (ours.path / "info").mkdir(exist_ok=True)
            (ours.path / "info" / "alternates").write_text(theirs + "\n")
            self._env["GIT_OBJECT_DIRECTORY"] = str(ours.path)

    def work_tree(self) -> Tree:
        """The files as they are on disk, with uncommitted changes."""
        if not self._top:
            return super().work_tree()
        listing = self._text("ls-tree", "-r", "-z", "--name-only", "HEAD", check=False)
        return WorkTree(self._folder, listing.split("\0")[:-1], self._host.cache.root).read()


class RemoteClone(GitSource):
    def __init__(self, host: Host, url: str) -> None:
        self.name = without_secrets(url)
        self._fresh = False

        def clone(folder: Path) -> None:
            logger.info("Cloning %s (history only)", self.name)
            command = [
                "git",
                "clone",
                "--bare",
                "--filter=blob:none",
                "--",
                url,
                str(folder / "git"),
            ]
            done = host.runner.run(command, env={"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"})
            if done.status:
                raise HostError(
                    f"cannot clone {self.name}: {first_error(without_secrets(done.log))}"
                )
            self._fresh = True

        while True:
            entry = host.cache.ensure("clones", digest(url), clone, growing=True)
            if (entry.path / "git").is_dir():
                super().__init__(host, entry.path / "git")
                self._env["GIT_DIR"] = str(self._folder)
                if self._fresh or self._text("rev-list", "-1", "--branches", check=False):
                    break
            host.cache.discard(entry)  # damaged

    def _refresh(self) -> None:
        if not self._fresh:
            logger.info("Fetching %s", self.name)
            with filelock.FileLock(self._folder.parent / "fetching"):
                # A fetch that was killed leaves locks behind; no other can be under way now.
                for lock in (*self._folder.glob("*.lock"), *self._folder.glob("refs/**/*.lock")):
                    lock.unlink()
                self._fetch("--force", "--tags", "origin", "refs/heads/*:refs/heads/*")
            self._fresh = True

    def resolve(self, revision: str) -> str:
        name = re.split(r"[~^@]", revision)[0] or "HEAD"
        if not self._find(revision):
            self._refresh()
        elif name == "HEAD" or parse_date(revision) or self._commit(f"refs/heads/{name}"):
            try:  # these move
                self._refresh()
            except HostError as error:
                logger.warning("Using %s as last fetched: %s", revision, error)
        return super().resolve(revision)
