"""Tell whether a command reads anything of the build."""

import contextlib
import os
from collections.abc import Iterator

from llama_build import Build, Host


class ReadWatch:
    """Tells, by their access times, whether anything reads a build's files from now on."""

    def __init__(self, build: Build) -> None:
        self._files = [*build.library.parent.glob("*llama*"), *build.library.parent.glob("*ggml*")]
        self._files += build.programs
        with contextlib.suppress(PermissionError):  # another user made the build
            for path in (*self._files, build.log):
                os.utime(path, ns=(0, path.stat().st_mtime_ns))
        was_reset = not build.log.stat().st_atime_ns
        build.log.read_bytes()
        self.works = was_reset and bool(build.log.stat().st_atime_ns)
        """False on a file system that keeps no access times."""

    @property
    def saw_a_read(self) -> bool:
        return any(path.stat().st_atime_ns for path in self._files)


@contextlib.contextmanager
def watching_reads(host: Host, build: Build) -> Iterator[ReadWatch]:
    """All who share a cache share its access times, so commands take turns on a build."""
    with host.locked((build.linked_to or build.prefix) / ".in-use"):
        yield ReadWatch(build)
