"""Fetch what a partial clone lacks: many objects a request, and only ever into our cache."""

import re
from collections.abc import Collection
from pathlib import Path

from llama_build.cache import digest
from llama_build.sources.git.remotes import Remotes
from llama_build.sources.git.repository import GitRefused, Repository, Setting
from llama_build.urls import without_secrets

# The settings that say where a remote is, and how to get in.
_TRANSPORT = re.compile(
    r"(url|http|credential|protocol|ssh)\..*|core\.(sshcommand|askpass|gitproxy)"
    r"|remote\..*\.(url|proxy|proxyauthmethod|uploadpack|vcs)"
)


def attach_store(clone: Repository) -> Repository:
    """A bare repository in the cache, whose objects `clone` sees from now on as its own."""

    def create(folder: Path) -> None:
        hashing = "--object-format=" + clone.text("rev-parse", "--show-object-format")
        Repository(clone.host, folder).write(
            "cannot make a repository in the cache", "init", "--bare", "--template=", hashing, "git"
        )

    key = digest("objects", str(clone.git_folder))
    store = clone.host.cache.ensure("clones", key, create, growing=True).path / "git"
    escaped = re.sub(r'["\\]', r"\\\g<0>", str(store / "objects"))
    clone.env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = f'"{escaped}"'  # quoted, for its colons
    # It runs in the clone's folder, since a remote may be a relative path.
    return Repository(clone.host, clone.folder, {"GIT_DIR": str(store)})


class Fetcher:
    """Completes `clone` by fetching into `store`, which is ours and may be the same."""

    def __init__(self, clone: Repository, remotes: Remotes, store: Repository) -> None:
        self._clone = clone
        self._remotes = remotes
        self._store = store
        self._lock = clone.host.cache.making("fetch", "objects")

    def commit(self, commit: str) -> None:
        with self._lock:
            self._fetch([commit], "tree:0")

    def trees(self, commits: Collection[str]) -> None:
        with self._lock:
            self._fetch(self._missing(commits, "--filter=blob:none"), "blob:none")

    def blobs(self, commit: str, ids: Collection[str]) -> None:
        with self._lock:
            self._fetch(self._missing([commit]).intersection(ids), "blob:none")

    def _missing(self, commits: Collection[str], *options: str) -> set[str]:
        command = ("rev-list", "--objects", "--no-object-names", "--missing=print", "--no-walk")
        listing = self._clone.text(*command, *options, "--stdin", stdin="\n".join(commits))
        return set(re.findall(r"^\?(\w+)", listing, re.MULTILINE))

    def _fetch(self, ids: Collection[str], leave_out: str) -> None:
        """Ask one remote after another: a fork lacks upstream's objects, and upstream a fork's."""
        if not ids:
            return
        failures = []
        for remote in self._remotes.promisors:
            name = without_secrets(self._remotes.urls.get(remote, remote))
            arguments = (f"--filter={leave_out}", "--stdin", "--", remote)
            settings = self._settings(remote)
            try:
                self._store.fetch(name, *arguments, stdin="\n".join(ids), settings=settings)
            except GitRefused as failure:
                failures.append(failure)
            else:
                return
        raise failures[0]

    def _settings(self, remote: str) -> list[Setting]:
        borrowed = [
            setting
            for setting in self._clone.settings
            if _TRANSPORT.fullmatch(setting[0]) and setting not in self._store.settings
        ]
        return [
            *borrowed,
            (f"remote.{remote}.promisor", "true"),
            (f"remote.{remote}.partialclonefilter", "blob:none"),
            # Told which commits we have, a server would leave out their trees and blobs.
            ("fetch.negotiationAlgorithm", "noop"),
        ]
