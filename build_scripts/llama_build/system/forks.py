"""Do work in a fork of this process, which may then crash without ending this one."""

import os
import pickle
import select
import sys
from collections.abc import Callable

SERVE = "LLAMA_BISECT_SERVE_FORKS"
"""A script that finds this variable calls `serve_forks`."""

_GLANCE = 0.1  # seconds

if sys.platform != "win32":

    def in_a_fork(work: Callable[[], object], most_bytes: int) -> tuple[int, bytes]:
        """Return the fork's status, and the end of all that it printed."""
        reader, writer = os.pipe()
        if not (fork := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            work()
            os._exit(0)
        os.close(writer)
        output, has_ended = bytearray(), False
        while True:
            if select.select([reader], [], [], 0 if has_ended else _GLANCE)[0]:
                if not (chunk := os.read(reader, 1 << 16)):
                    break
                output += chunk
                del output[:-most_bytes]
            elif has_ended:  # something that it started holds the pipe open
                break
            else:
                has_ended = bool(os.waitid(os.P_PID, fork, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        os.close(reader)
        return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), bytes(output)

    def serve_forks(work: Callable[[], object]) -> None:
        """Work in each folder that `ForkServers` sends, and tell it how that ended."""
        del os.environ[SERVE]
        while True:
            try:
                folder, most_bytes = pickle.load(sys.stdin.buffer)
            except EOFError:
                return
            os.chdir(folder)
            pickle.dump(in_a_fork(work, most_bytes), sys.stdout.buffer)
            sys.stdout.buffer.flush()
