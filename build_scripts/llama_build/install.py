"""Copy a build into a folder of the user's, replacing only what an earlier install put there."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from llama_build.errors import InputError
from llama_build.native.options import Build

_RECORD = ".llama-bisect-installed.json"


def _contents(path: Path) -> str | None:
    """A short text that is equal for equal files, and for equal links. None if nothing is there."""
    if path.is_symlink():
        return f"a link to {os.readlink(path)}"
    if not path.is_file():
        return "no file" if path.exists() else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(path: Path) -> dict[str, list[str]]:
    """For each file that we have installed, the contents that we may have left in it."""
    if not os.path.lexists(path):
        return {}
    try:
        if not path.is_symlink():
            return {name: list(kept) for name, kept in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, TypeError):
        pass
    raise InputError(f"{path} is damaged, or is not ours: remove it, or choose another --prefix")


def _obstacles(target: Path) -> list[Path]:
    return [folder for folder in target.parents if os.path.lexists(folder) and not folder.is_dir()]


def install(build: Build, prefix: Path) -> None:
    """Raise `InputError`, before anything is written, if a file of the user's is in the way."""
    record = _read_record(prefix / _RECORD)
    files = [path for path in build.prefix.glob("*/**/*") if path.is_symlink() or path.is_file()]
    wanted: dict[str, list[str]] = {}
    in_the_way: set[Path] = set()
    for source in sorted([*files, build.log]):
        name = source.relative_to(build.prefix).as_posix()
        new, old = _contents(source), _contents(prefix / name)
        if new == old:  # if that file is the user's, it stays theirs
            continue
        wanted[name] = [contents for contents in (new, old) if contents]
        if not old:
            in_the_way.update(_obstacles(prefix / name))
        elif old not in record.get(name, ()):
            in_the_way.add(prefix / name)
    if in_the_way:
        others = f" and {len(in_the_way) - 1} more" if len(in_the_way) > 1 else ""
        raise InputError(
            f"installing would replace {min(in_the_way)}{others}, which llama-bisect did not"
            " install or which changed since: choose an empty --prefix, or remove what is there"
        )
    # The record comes first and allows both contents, so an interrupted install can be repeated.
    (prefix / _RECORD).write_text(json.dumps(record | wanted), encoding="utf-8")
    for name in wanted:
        _replace(prefix / name, build.prefix / name)
    record |= {name: contents[:1] for name, contents in wanted.items()}
    (prefix / _RECORD).write_text(json.dumps(record), encoding="utf-8")


def _replace(target: Path, source: Path) -> None:
    """Never write through a link or into a running program, and never leave half a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".llama-bisect-{os.getpid()}")
    try:
        shutil.copy2(source, unfinished, follow_symlinks=False)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
