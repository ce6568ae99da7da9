"""The limits that this process hands down to its children."""

import resource

_USUAL_STACK = 8_000_000  # a little under the 8 MiB of Linux and macOS
_KINDS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA, "-s": resource.RLIMIT_STACK}


def memory_limits() -> dict[str, int]:
    """The limits that are set, in bytes, by their option of `ulimit`."""
    soft = {option: resource.getrlimit(kind)[0] for option, kind in _KINDS.items()}
    return {option: size for option, size in soft.items() if size != resource.RLIM_INFINITY}


def tight_limit(wanted: float) -> str | None:
    """The `ulimit` command that denies a child `wanted` bytes, or a stack of the usual size."""
    for option, size in memory_limits().items():
        if size < (_USUAL_STACK if option == "-s" else wanted):
            return f"ulimit {option} {size // 1024}"
    return None
