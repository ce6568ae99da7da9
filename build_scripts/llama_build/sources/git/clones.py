"""The user's clone, which is only read, and our own blobless clone of a URL."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from llama_build.cache import Cache, Entry, digest
from llama_build.errors import InputError
from llama_build.host import Host
from llama_build.progress import Progress
from llama_build.sources.base import parse_date
from llama_build.sources.git.history import GitSource
from llama_build.sources.git.names import split_steps
from llama_build.sources.git.repository import GitRefused, Repository, Setting
from llama_build.sources.git.work_tree import WorkTree
from llama_build.tree import Tree
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)


class LocalClone(GitSource):
    def __init__(self, host: Host, folder: Path) -> None:
        self._top = Repository(host, folder).ask("rev-parse", "--show-toplevel")
        repository = Repository(host, Path(self._top or folder))
        try:
            _ = repository.git_folder
        except GitRefused as error:
            raise InputError(
                f"{folder} is not a git repository that git will open ({error.reason})"
            ) from error
        super().__init__(str(folder), repository, ours=False)

    def work_tree(self) -> Tree:
        """The files as they are on disk, with uncommitted changes."""
        if not self._top:
            return super().work_tree()
        head = self._repository.commit("HEAD")
        committed = [path for *_, path in self._entries(head)] if head else []
        return WorkTree(Path(self._top), committed, self._repository.host.cache.root).read()


def _login_of(host: Host, url: str) -> list[Setting]:
    """Settings under which git goes to `url` when it is given that URL without its login."""
    if (name := without_secrets(url)) == url:
        return []
    # git rewrites a URL only once, so the user's own rules have to be applied first.
    with host.cache.temporary() as folder:
        target = Repository(host, folder).write(
            f"cannot clone {name}",
            *("ls-remote", "--get-url", "llama-bisect"),
            settings=[("remote.llama-bisect.url", url)],
        )
    return [(f"url.{target.strip()}.insteadOf", name)]


def _discard_clones_with_logins(cache: Cache) -> None:
    """Remove the clones whose config holds a login, as earlier versions left them."""
    for path in cache.folder_of("clones").glob("*/git/config"):
        with contextlib.suppress(FileNotFoundError):  # another run was faster
            settings = path.read_text(errors="replace")
            if without_secrets(settings) != settings:
                cache.discard(Entry(path.parent.parent, None))


class RemoteClone(GitSource):
    def __init__(self, host: Host, url: str) -> None:
        name, login = without_secrets(url), _login_of(host, url)
        _discard_clones_with_logins(host.cache)
        self._fresh = False

        def clone(folder: Path) -> None:
            with Progress(f"Cloning {name} (history only)"):
                Repository(host, folder, login=login).write(
                    f"cannot clone {name}",
                    *("clone", "--bare", "--template=", "--filter=blob:none", "--", name, "git"),
                    settings=[("clone.defaultRemoteName", "origin")],
                )
            self._fresh = True

        while True:
            entry = host.cache.ensure("clones", digest(name), clone, growing=True)
            folder = entry.path / "git"
            repository = Repository(host, folder, {"GIT_DIR": str(folder)}, login)
            if self._fresh or repository.ask("rev-list", "-1", "--branches"):
                break
            host.cache.discard(entry)  # damaged
        super().__init__(name, repository, ours=True)

    def resolve(self, revision: str) -> str:
        if self._fresh:
            return super().resolve(revision)
        if self._moves(revision):
            try:
                self._refresh()
            except GitRefused as error:
                logger.warning("Using %s as last fetched: %s", revision, error)
            return super().resolve(revision)
        with contextlib.suppress(InputError):
            return self._names.resolve(revision)
        self._refresh()
        return super().resolve(revision)

    def _moves(self, revision: str) -> bool:
        name, _ = split_steps(revision)
        if name in ("HEAD", "@") or parse_date(name):
            return True
        branch = name.removeprefix("refs/").removeprefix("heads/")
        return "\0" not in branch and bool(self._repository.commit(f"refs/heads/{branch}"))

    def _refresh(self) -> None:
        logger.info("Fetching %s", self.name)
        refs = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*")
        with self._alone():
            # Without pruning, a deleted branch `a/b` stands in the way of a new `a/b/c`.
            self._repository.fetch(self.name, "--force", "--prune", "origin", *refs)
            if not self._repository.commit("HEAD"):
                self._follow_default_branch()
        self._fresh = True

    def _follow_default_branch(self) -> None:
        attempt = f"cannot find the default branch of {self.name}"
        listing = self._repository.write(attempt, "ls-remote", "--symref", "origin", "HEAD")
        if default := re.match(r"ref: (refs/heads/\S+)", listing):
            self._repository.write(attempt, "symbolic-ref", "HEAD", default[1])

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Wait for other runs' fetches, and clear away the locks of one that was killed."""
        folder = self._repository.folder
        with self._repository.host.locked(folder.parent / "fetching"):
            for pattern in ("*.lock", "refs/**/*.lock", "reftable/*.lock", "packed-refs.new"):
                for lock in folder.glob(pattern):
                    lock.unlink()
            yield
