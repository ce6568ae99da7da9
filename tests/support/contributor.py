"""A clone like a contributor's: a long history, a stale fork as `origin`, a current `upstream`."""

import re
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

COMMITS = 11_000
FORKED_AT = 7_000
UNTAGGED = range(9_900, 9_960)
FILTERS = {"full": [], "blobless": ["--filter=blob:none"], "treeless": ["--filter=tree:0"]}


def git(folder, *arguments, stdin=None):
    command = ["git", "-C", folder, "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments]
    return subprocess.check_output(command, input=stdin).decode().strip()


def is_tagged(number):
    return number % 10 in (0, 3) and number not in UNTAGGED


def pull_request(number):
    return 20_000 + number


def moment(number):
    """Eight commits a day, of which commit 8 * n + 7 is the last."""
    return datetime(2022, 1, 1, tzinfo=UTC) + timedelta(hours=3 * number)


def add_remote(clone, name, project, folder):
    """A remote with the URL of a project on GitHub, which git finds in `folder`."""
    url = f"https://github.com/{project}.git"
    git(clone, "config", "protocol.https.allow", "never")
    git(clone, "config", "--add", f"url.{folder.as_uri()}.insteadOf", url)
    git(clone, "config", f"remote.{name}.url", url)
    git(clone, "config", f"remote.{name}.fetch", f"+refs/heads/*:refs/remotes/{name}/*")


def fast_import(folder, commits):
    """Make a bare repository of (subject, moment, parents, files), and return ids by position.

    Positions count from 1, and parents are positions. `master` is the last commit. A file's
    contents are bytes, or None to delete it; one that starts with `#!` is executable.
    """
    stream = []
    for position, (subject, when, parents, files) in enumerate(commits, 1):
        stream.append(b"commit refs/heads/master\nmark :%d\n" % position)
        stream.append(b"committer Test <test@example.invalid> %d +0000\n" % when.timestamp())
        stream.append(_data(subject.encode()))
        stream += [b"from :%d\n" % parent for parent in parents[:1]]
        stream += [b"merge :%d\n" % parent for parent in parents[1:]]
        stream += [_change(path, data) for path, data in files.items()]
    folder.mkdir(parents=True)
    git(folder, "init", "-q", "--bare", "-b", "master")
    in_bare(folder, "config", "uploadpack.allowFilter", "true")
    in_bare(folder, "fast-import", "--quiet", "--export-marks=marks", stdin=b"".join(stream))
    marks = re.findall(r":(\d+) (\w+)", (folder / "marks").read_text())
    return {int(position): commit for position, commit in marks}


def in_bare(folder, *arguments, stdin=None):
    return git(folder, "--git-dir=.", *arguments, stdin=stdin)


def _data(data):
    return b"data %d\n%s\n" % (len(data), data)


def _change(path, data):
    if data is None:
        return f"D {path}\n".encode()
    mode = 755 if data.startswith(b"#!") else 644
    return f"M {mode} inline {path}\n".encode() + _data(data)


def _publish(folder, ids, last):
    """Set `master` and the tags of a repository whose last commit is number `last`."""
    refs = {f"refs/tags/b{n}": ids[n] for n in range(1, last + 1) if is_tagged(n)}
    (folder / "packed-refs").write_text("".join(f"{id} {ref}\n" for ref, id in refs.items()))
    in_bare(folder, "update-ref", "refs/heads/master", ids[last])


@dataclass(frozen=True)
class Project:
    upstream: Path
    fork: Path
    ids: dict[int, str]
    """The commits by build number, from 1 to `COMMITS`."""

    def clone(self, folder, variant="full"):
        """Clone the fork, whose `master` is checked out, then add upstream and fetch it."""
        git(self.fork.parent, "clone", "-q", *FILTERS[variant], self.fork.as_uri(), folder)
        add_remote(folder, "origin", "contributor/llama.cpp", self.fork)
        add_remote(folder, "upstream", "ggml-org/llama.cpp", self.upstream)
        git(folder, "fetch", "-q", *FILTERS[variant], "upstream")
        return folder


def make_project(folder, files, edits):
    """Upstream and its fork. Commit 1 has `files`, and commit n writes `edits[n]`.

    Both are {path: bytes}. Every other commit writes a note that nothing builds.
    """

    def commit(number):
        note = {f"notes/{number % 16}.md": b"Note %d\n" % number}
        changes = files if number == 1 else edits.get(number, note)
        parents = [number - 1] if number > 1 else []
        return f"Change {number} (#{pull_request(number)})", moment(number), parents, changes

    upstream, fork = folder / "upstream.git", folder / "fork.git"
    ids = fast_import(upstream, map(commit, range(1, COMMITS + 1)))
    _publish(upstream, ids, COMMITS)
    fast_import(fork, map(commit, range(1, FORKED_AT + 1)))
    _publish(fork, ids, FORKED_AT)
    return Project(upstream, fork, ids)


def contributor_clone(folder, files, edits, variant="full"):
    """Make the project and one clone in `folder`. Returns the clone and the ids by number."""
    project = make_project(folder, files, edits)
    return project.clone(folder / "llama.cpp", variant), project.ids


class GitTrace:
    """Counts the commands that git runs from now on, those that it starts itself included."""

    def __init__(self, folder, monkeypatch):
        self._file = folder / "git-trace"
        self._file.touch()
        monkeypatch.setenv("GIT_TRACE", str(self._file))

    def count(self, command):
        return self._file.read_text().count(f"trace: built-in: git {command} ")
