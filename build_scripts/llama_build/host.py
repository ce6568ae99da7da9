"""What one run has of this machine: the cache, its child processes and its cores."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self, TypeVar

import filelock

from llama_build.cache import Cache
from llama_build.errors import BuildError
from llama_build.fork_servers import ForkServers
from llama_build.process import Arguments, Finished, Runner
from llama_build.system import compiling
from llama_build.tree import Tree
from llama_build.workspace import Workspace

T = TypeVar("T")
R = TypeVar("R")


class Host:
    """Close it, or use `with`: that ends every child and removes the scratch folders."""

    def __init__(self, cache: Path | None = None, jobs: int | None = None) -> None:
        self.cache = Cache(cache)
        self.runner = Runner()
        self.jobs = jobs or os.cpu_count() or 1
        self.fork_servers = ForkServers(self.runner, most_idle=3 * (self.jobs + 1))
        self.cores = ThreadPoolExecutor(self.jobs)
        """For tasks that keep one core busy and wait for no other task."""
        self.counts: Counter[str] = Counter()
        """The work that was really done: `builds`, `objects`, `conversions`, `downloads`."""
        self._idle: dict[str, list[Workspace]] = {}
        self._lending = threading.Lock()
        self._background = ThreadPoolExecutor(1)
        self._pools = [self.cores, self._background]

    def each(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        *,
        tidily: bool = False,
        at_least: int = 1,
    ) -> list[R]:
        """Run `function` on all items, and fail as soon as one does.

        As many run at once as keep the cores busy, and `at_least` so many.
        To fail `tidily` is to let those that have begun end first.
        """
        items = list(items)
        if len(items) < 2:
            return [function(item) for item in items]
        pool = ThreadPoolExecutor(min(len(items), max(self.jobs + 1, at_least)))
        self._pools.append(pool)
        futures = [pool.submit(function, item) for item in items]
        try:
            pending = set(futures)
            while pending:  # on Windows, a wait without end would not hear Ctrl-C
                done, pending = wait(pending, 0.1, FIRST_EXCEPTION)
                for future in done:
                    future.result()
        except Exception:
            pool.shutdown(wait=tidily, cancel_futures=True)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self._pools.remove(pool)
        return [future.result() for future in futures]

    def run_on_a_core(
        self, command: Arguments, cwd: Path, env: Mapping[str, str] | None = None
    ) -> Finished:
        """Run a compiler, or the like, as soon as a core is free."""
        return self.cores.submit(self.runner.run, command, cwd=cwd, env=env).result()

    def in_background(self, work: Callable[[], object]) -> None:
        """`close` waits for it, so it must heed `runner.check`. Its errors are dropped."""
        self._background.submit(work)

    @contextlib.contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Wait until no other thread or run holds the lock file `path`."""
        lock = filelock.FileLock(path)
        while not lock.is_locked:
            self.runner.check()
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.1)
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def checkout(self, tree: Tree, purpose: str, kept_from: str = "") -> Iterator[Workspace]:
        """Lend a scratch folder that holds `tree` and nothing else.

        If one is at hand that is `configured_for` the key `kept_from`, its build folder stays.
        """
        with self._lending:
            idle = self._idle.setdefault(purpose, [])
            kept = [each for each in idle if kept_from and each.configured_for == kept_from]
            if idle:
                workspace = (kept or idle)[-1]
                idle.remove(workspace)
            else:
                workspace = Workspace(self._folder_to_build_in())
        self.runner.check()
        workspace.sync(tree, keeps_the_build=bool(kept))
        try:
            yield workspace
        except BuildError:
            idle.append(workspace)
            raise
        idle.append(workspace)  # but not after Ctrl-C, when other threads may still work in it

    def _folder_to_build_in(self) -> Path:
        if longest := compiling.LONGEST_WORKSPACE:
            return self.cache.short_scratch(longest, compiling.short_places(self.cache.root))
        return self.cache.scratch()

    def close(self) -> None:
        self.runner.stop()
        for pool in self._pools[:]:
            # Queued tasks fail at once by now. To cancel them would hang those who wait for them.
            pool.shutdown()
        self.fork_servers.close()
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
