"""Run git on one repository, as a child that ends when we do."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

from llama_build.errors import WITHOUT_TOOLS, HostError, first_error
from llama_build.host import Host
from llama_build.process import GIT_LOCATIONS
from llama_build.system.children import Child
from llama_build.urls import without_secrets

try:
    import git
except ImportError as error:  # GitPython looks for the program when it is imported
    raise HostError(f"git is not installed, or is not on PATH. {WITHOUT_TOOLS}") from error

Setting = tuple[str, str]

# Those of `git rev-parse --local-env-vars` that would lead to another repository's files.
_REDIRECTIONS = (
    *GIT_LOCATIONS,
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_CONFIG",
    "GIT_SHALLOW_FILE",
)
_SETTINGS = ("core.fsmonitor=false", "gc.auto=0", "maintenance.auto=false")
_ALWAYS = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
    # An id must mean the same history and contents in every clone: it is a key of the cache.
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_GRAFT_FILE": "",
}
_READING = {
    # git would fetch what a partial clone lacks, an object at a time, and into that clone.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",  # the same for a git that does not know the line above
    # No question needs the index, and just loading a split or sparse one touches files.
    "GIT_INDEX_FILE": "",
}


class GitRefused(HostError):
    """git ran to its end, and failed. `reason` has its words."""

    def __init__(self, attempt: str, log: str) -> None:
        self.reason = first_error(without_secrets(log))
        super().__init__(f"{attempt}: {self.reason}")


class Repository:
    """Ask it with plumbing commands only: users' settings reshape the output of the others."""

    def __init__(
        self,
        host: Host,
        folder: Path,
        env: Mapping[str, str] | None = None,
        login: Sequence[Setting] = (),
    ) -> None:
        """`login` holds settings for reaching a remote, which are never written to the disk."""
        self.host = host
        self._login = login
        self.folder = folder
        self.env = {**_ALWAYS, **(env or {})}

    def read(self, *arguments: str, stdin: str = "") -> bytes:
        """The output of a command that changes nothing and reaches no remote."""
        with tempfile.TemporaryFile() as source:
            source.write(stdin.encode())
            source.seek(0)
            status, output, errors = self._execute(arguments, source)
        attempt = f"git {arguments[0]} failed in {self.folder}"
        if status < 0:
            raise HostError(f"{attempt}: it got signal {-status}")
        if status:
            raise GitRefused(attempt, errors.decode(errors="backslashreplace"))
        return output

    def text(self, *arguments: str, stdin: str = "") -> str:
        return os.fsdecode(self.read(*arguments, stdin=stdin)).removesuffix("\n")

    def ask(self, *arguments: str) -> str:
        """Run a command that says no by failing. The answer is then empty."""
        try:
            return self.text(*arguments)
        except GitRefused:
            return ""

    def commit(self, name: str) -> str:
        """The id of the commit that git takes `name` for; empty if there is none."""
        if name.startswith("^"):
            return ""
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", name + "^{commit}")

    def log(self, fields: Sequence[str], *selection: str) -> list[list[str]]:
        """For each commit that `rev-list` selects, the values of placeholders such as `%s`."""
        layout = "--format=" + "".join(f"%x00{field}" for field in fields)
        output = self.read("rev-list", "--encoding=UTF-8", layout, *selection, "--")
        lines = output.decode(errors="replace").split("\n")
        return [line.split("\0")[1:] for line in lines if line.startswith("\0")]

    def parents(self, selection: str) -> dict[str, tuple[str, ...]]:
        """The commits of a range with their parents, oldest first."""
        listing = self.text("rev-list", "--topo-order", "--reverse", "--parents", selection, "--")
        rows = map(str.split, listing.splitlines())
        return {commit: tuple(parents) for commit, *parents in rows}

    @cached_property
    def settings(self) -> list[Setting]:
        """Every setting in force, in git's order."""
        settings = []
        for entry in self.text("config", "--list", "-z").split("\0")[:-1]:
            key, has_value, value = entry.partition("\n")
            settings.append((key, value if has_value else "true"))
        return settings

    @cached_property
    def git_folder(self) -> Path:
        """Where the objects are, which linked work trees share."""
        return Path(self.text("rev-parse", "--path-format=absolute", "--git-common-dir"))

    def shallow_commits(self) -> set[str]:
        """The commits whose parents were not cloned."""
        path = self.git_folder / "shallow"
        return set(path.read_text().split()) if path.is_file() else set()

    def shallow_hint(self) -> str:
        """The end of a message about something that was not found."""
        if self.shallow_commits():
            return "; the clone is shallow, so run git fetch --unshallow"
        return ""

    def write(
        self, attempt: str, *arguments: str, stdin: str = "", settings: Sequence[Setting] = ()
    ) -> str:
        """Run a command that may write and reach a remote. Never use it on a user's clone."""
        env = {**self.env, **_as_variables([*self._login, *settings])}
        done = self.host.runner.run(self._command(arguments, env), env=env, stdin=stdin.encode())
        if done.status:
            raise GitRefused(attempt, done.log)
        return os.fsdecode(done.output)

    def fetch(
        self, name: str, *arguments: str, stdin: str = "", settings: Sequence[Setting] = ()
    ) -> None:
        """Fetch what is asked for and no more. `name` is the remote as an error shows it."""
        command = ["fetch", "--no-tags", "--no-prune-tags", "--recurse-submodules=no"]
        command += ["--no-write-fetch-head", "--no-write-commit-graph", "--no-auto-gc"]
        self.write(
            f"cannot fetch from {name}", *command, *arguments, stdin=stdin, settings=settings
        )

    def _command(self, arguments: Sequence[str], env: Mapping[str, str]) -> list[str]:
        # GitPython cannot remove variables, and runs in our own folder if it cannot enter another.
        unset = [f"-u{name}" for name in _REDIRECTIONS if name in os.environ and name not in env]
        start = ["env", *unset] if unset else []  # on Windows only git's own hooks have `env`
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        return [*start, "git", "-C", str(self.folder), *settings, *arguments]

    def _execute(self, arguments: Sequence[str], stdin: IO[bytes]) -> tuple[int, bytes, bytes]:
        env = {**self.env, **_READING}
        handles = []  # GitPython ends a process when its handle is dropped

        def launch(variables: Mapping[str, str], popen: Mapping[str, Any]) -> Child:
            options = {"istream": stdin, "env": {**env, **variables}, **popen}
            handle = git.Git().execute(self._command(arguments, env), as_process=True, **options)
            handles.append(handle)
            return cast(Child, handle.proc)

        runner = self.host.runner
        try:
            child = runner.adopt(launch)
        except (OSError, git.GitCommandNotFound) as error:
            raise HostError(f"cannot start git: {first_error(str(error))}") from error
        try:
            output, errors = child.communicate()
        finally:
            status = runner.reap(child)
        runner.check()
        return status, output, errors


def _as_variables(settings: Sequence[Setting]) -> dict[str, str]:
    """Settings may hold secrets, and a command line is there for all to see."""
    inherited = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(inherited + len(settings))}
    for number, (key, value) in enumerate(settings, inherited):
        variables[f"GIT_CONFIG_KEY_{number}"] = key
        variables[f"GIT_CONFIG_VALUE_{number}"] = value
    return variables
