"""Keep hold of child processes and all that they start, even if we are killed."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Child = subprocess.Popen[bytes]
Launch = Callable[[Mapping[str, str], Mapping[str, Any]], Child]
"""Starts a child, given variables to add to its environment and arguments for `Popen`."""

if sys.platform == "win32":
    import psutil

    from llama_build.system.windows import CREATE_SUSPENDED, JobObject, suppress_dialogs

    class Keeper:
        """Each child has a job object, whose members end when its one handle, ours, closes."""

        def __init__(self) -> None:
            self._jobs: dict[Child, JobObject] = {}
            suppress_dialogs()

        def start(self, launch: Launch) -> Child:
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | CREATE_SUSPENDED
            child = launch({}, {"creationflags": flags})
            try:
                self._jobs[child] = JobObject(child.pid)
            except BaseException:
                child.kill()
                raise
            psutil.Process(child.pid).resume()
            return child

        def peak_bytes(self, child: Child) -> int:
            return job.peak_bytes() if (job := self._jobs.get(child)) else 0

        def end(self, child: Child) -> None:
            if job := self._jobs.pop(child, None):
                job.end()

        def close(self, may_have_strays: bool) -> None:
            pass

    def stopped_members(_child: Child) -> set[tuple[int, float]]:
        return set()  # there is no SIGSTOP

    def leaving_nothing(command: Sequence[str] | str, _costs: Path) -> Sequence[str] | str:
        return command  # no process can leave its job

else:
    import uuid

    from llama_build.system import reaper

    class Keeper:
        """Each child has a session. A guardian process ends them if our pipe to it closes.

        It finds them by a mark in their environment, so even one that has only just started.
        """

        def __init__(self) -> None:
            self._mark = f"LLAMA_BISECT_RUN_{uuid.uuid4().hex}"
            self._guardian: Child | None = None

        def start(self, launch: Launch) -> Child:
            self._guardian = self._guardian or subprocess.Popen(
                reaper.command("guard", self._mark),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            return launch({self._mark: "1"}, {"start_new_session": True})

        def peak_bytes(self, _child: Child) -> int:
            return 0  # the system's figure would include ours, which the child had before `exec`

        def end(self, child: Child) -> None:
            if child.poll() is None:
                reaper.end_tree(child.pid)
            else:
                reaper.end_group(child.pid)

        def close(self, may_have_strays: bool) -> None:
            if self._guardian:
                if not may_have_strays:  # its search takes a moment
                    self._guardian.kill()
                self._guardian.communicate()
                self._guardian = None

    def stopped_members(child: Child) -> set[tuple[int, float]]:
        """The processes that a signal has stopped, each with the CPU time that it has had."""
        return reaper.stopped_members(child.pid)

    def leaving_nothing(command: Sequence[str] | str, costs: Path) -> Sequence[str] | str:
        """A command whose daemons end with it. `costs` may get its seconds and peak bytes."""
        return reaper.command("keep", str(costs), *command)
