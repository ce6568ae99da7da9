"""Which remote is upstream, and which branch is its main line."""

import re
from functools import cached_property
from typing import NamedTuple

from llama_build.sources.git.repository import Repository
from llama_build.upstream import UPSTREAM

# Any host will do: ssh aliases and mirrors keep the path.
_OFFICIAL = re.compile(r"[:/](ggml-org|ggerganov)/llama\.cpp(\.git)?/?$", re.IGNORECASE)
_GITHUB = re.compile(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$")
# HEAD comes last, since it may be anywhere during a bisect.
_OWN_BRANCHES = (
    "refs/remotes/origin/HEAD",
    "refs/heads/master",
    "refs/heads/main",
    "refs/remotes/origin/master",
    "refs/remotes/origin/main",
    "HEAD",
)
_FALSE = ("false", "no", "off", "0", "")


class Branch(NamedTuple):
    name: str
    tip: str


class Remotes:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    @cached_property
    def urls(self) -> dict[str, str]:
        """By remote, as the user wrote them. git fetches from a remote's first URL."""
        return dict(reversed(self._values("url")))

    @cached_property
    def upstreams(self) -> list[str]:
        """The remotes with upstream's URL, else the one that is named so."""
        official = [name for name, url in self.urls.items() if _OFFICIAL.search(url)]
        return official or [name for name in self.urls if name == "upstream"]

    @cached_property
    def promisors(self) -> list[str]:
        """The remotes that hold what a partial clone lacks, upstream first."""
        names = {name for name, value in self._values("promisor") if value.lower() not in _FALSE}
        names.update(name for name, _ in self._values("partialclonefilter"))
        settings = self._repository.settings
        names.update(value for key, value in settings if key == "extensions.partialclone")
        return sorted(names, key=lambda name: (name not in self.upstreams, name))

    def upstream_line(self) -> Branch | None:
        """Upstream's main branch, from the remote that has the newest copy of it."""
        copies = []
        for remote in self.upstreams:
            refs = [f"refs/remotes/{remote}/{name}" for name in ("master", "main", "HEAD")]
            if branch := self._first_branch(*refs):
                copies.append(branch)
        if len(copies) > 1:
            tips = [copy.tip for copy in copies]
            newest = self._repository.text("rev-list", "-1", "--date-order", *tips, "--")
            return copies[tips.index(newest)]
        return copies[0] if copies else None

    def own_line(self) -> Branch | None:
        """The main branch of the clone itself, which may be a fork's."""
        return self._first_branch(*_OWN_BRANCHES)

    def main_line(self) -> Branch | None:
        return self.upstream_line() or self.own_line()

    def link(self, commit: str) -> str:
        """A commit's page: upstream's, unless only the fork has the commit."""
        page = self._page("origin")
        upstream = self._page(self.upstreams[0]) if self.upstreams else ""
        if upstream and upstream != page and (not page or self._is_upstreams(commit)):
            page = upstream
        return f"{page}/commit/{commit}" if page else ""

    def _page(self, remote: str) -> str:
        url = self.urls.get(remote, "")
        if _OFFICIAL.search(url):
            return UPSTREAM
        project = _GITHUB.search(url)
        return f"https://github.com/{project[1]}" if project else ""

    def _is_upstreams(self, commit: str) -> bool:
        line = self.upstream_line()
        return line is not None and self._repository.ask("merge-base", commit, line.tip) == commit

    def _first_branch(self, *refs: str) -> Branch | None:
        for ref in refs:
            if tip := self._repository.commit(ref):
                return Branch(re.sub(r"^refs/\w+/", "", ref), tip)
        return None

    def _values(self, variable: str) -> list[tuple[str, str]]:
        """Each remote's name and value, for the settings `remote.NAME.variable`."""
        return [
            (match[1], value)
            for key, value in self._repository.settings
            if (match := re.fullmatch(rf"remote\.(.+)\.{variable}", key))
        ]
