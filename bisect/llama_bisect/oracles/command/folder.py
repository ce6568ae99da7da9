"""Give each run its own view of the user's files, so that it finds and leaves them unchanged.

The view is a tree under a scratch folder, in which a file has the place that it has under the root.
What a run may write is a copy there, and the rest is a link.
"""

import contextlib
import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from llama_bindings.linking import plug_ins_in
from llama_bisect.inputs.pasted_line import is_for_sh, scripts_in
from llama_bisect.inputs.shell_line import (
    VARIABLE,
    Edit,
    Step,
    Word,
    call_of,
    edited,
    steps_of,
)
from llama_bisect.oracles.command.writes import (
    converted_by,
    may_write_unseen,
    note_variables,
    possible_paths,
    values_of,
    written_by,
)
from llama_bisect.oracles.command.written import WrittenModel, describe_model
from llama_build.strays import refuse_stray_plug_ins
from llama_build.system.files import HAS_LINKS, as_an_argument
from llama_build.system.shells import users_shell

# Scripts write what no word of the line shows, so this much is copied unasked, the nearest first.
_MOST_ENTRIES, _MOST_BYTES = 500, 16 << 20
_UNASKED_OUTPUT = {
    "llama-quantize": r"ggml-model-.*|.*-\d{5}-of-\d{5}\.gguf",
    "llama-gguf-split": r".*-\d{5}-of-\d{5}\.gguf",
    "llama-imatrix": r"imatrix\..*|.*\.at_\d+",
    "llama-export-lora": r"ggml-lora-merged-.*",
    "llama-finetune": r"finetuned-model\.gguf",
    "llama-cvector-generator": r"control_vector\.gguf",
    "llama-save-load-state": r"dump_state\.bin",
    "llama-tts": r"output\.wav",
    **dict.fromkeys(("llama-cli", "llama-completion", "llama-server"), r"(main|llama)[.\d]*\.log"),
}
_HERE = {"PWD": "."} if HAS_LINKS else {"PWD": ".", "CD": "."}
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_NO_FILE = re.compile(r"^$|[$`\0\n]|[^/\\]{250}|^/dev/|^/proc/|^(?i:nul)$")


def _split_at_a_pattern(path: Path) -> tuple[Path, str]:
    """The part of a path before its first wildcard, and the rest."""
    fixed = Path(*takewhile(lambda part: not re.search(r"[*?]", part), path.parts))
    rest = os.sep.join(path.parts[len(fixed.parts) :])
    return fixed, re.sub(r"\*+", "*", rest)


def _lend(file: str, place: Path) -> None:
    """It is only read. It may be a large model, so a copy for each run is the last resort."""
    try:
        (os.symlink if HAS_LINKS else os.link)(file, place)
    except OSError:  # a hard link cannot leave its drive
        shutil.copyfile(file, place)


class _Named(NamedTuple):
    word: Word
    path: Path
    is_absolute: bool


class RunFolder:
    def __init__(self, scratch: Path, cache: Path, only: Collection[str] | None = None) -> None:
        """With `only`, the run's folder is empty but for these files of the current one."""
        self._root, self._cache = as_an_argument(scratch / "files"), cache
        self._opened: dict[Path, list[Path]] = {}
        self._moved: set[Path] = set()
        self._is_sealed = only is not None
        self.here = self._inside(Path.cwd()) if HAS_LINKS or self._is_sealed else Path.cwd()
        """Without links, only the files that the line is seen to write are kept apart."""
        if only is not None:
            self.here.mkdir(parents=True)
            for name in filter(lambda name: not os.path.isabs(name), only):
                _lend(os.path.abspath(name), self.here / name)
        elif HAS_LINKS:
            self._open(Path.cwd())
        else:
            refuse_stray_plug_ins()

    def _inside(self, path: Path) -> Path:
        if not HAS_LINKS and path.is_relative_to(Path.cwd()):  # it may be long, or not in ASCII
            return self._root / "here" / path.relative_to(Path.cwd())
        return self._root.joinpath(path.drive.replace(":", "").strip("\\"), *path.parts[1:])

    def _open(self, folder: Path) -> list[Path]:
        """Make it a real folder in the view, full of links. Returns the user's files in it."""
        if folder in self._opened:
            return self._opened[folder]
        if folder != folder.parent:
            self._open(folder.parent)
        own, entries = self._inside(folder), self._opened.setdefault(folder, [])
        if not folder.is_dir():
            return []
        if own.is_symlink():
            own.unlink()
        own.mkdir(parents=True, exist_ok=True)
        if not HAS_LINKS:
            return entries
        with contextlib.suppress(PermissionError):  # ggml would load a plug-in that lay here
            names = {*os.listdir(folder)} - {it.name for it in plug_ins_in(folder)}
            entries += [folder / name for name in sorted(names)]
        for path in entries:
            os.symlink(path, os.path.join(own, path.name))
        return entries

    def _copy(self, file: Path) -> None:
        own = self._inside(file)
        if own.is_symlink() or not own.exists():
            copy = self._root.with_name("copy")  # so that an unreadable file stays a link
            os.replace(shutil.copy2(file, copy), own)

    def _copy_around(self, folder: Path) -> None:
        pending, entries, size = deque([folder]), 0, 0
        while pending and entries < _MOST_ENTRIES:
            for path in self._open(pending.popleft())[: _MOST_ENTRIES - entries]:
                entries += 1
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    if path.is_symlink() or path == self._cache:
                        continue
                    if path.is_dir() and not path.name.startswith("."):
                        pending.append(path)
                    elif path.is_file() and size + path.stat().st_size <= _MOST_BYTES:
                        size += path.stat().st_size
                        self._copy(path)

    def _make_writable(self, path: Path, program: str) -> None:
        fixed, pattern = _split_at_a_pattern(path)
        self._open(fixed.parent)
        self._moved.add(fixed if HAS_LINKS else path)
        if pattern:
            self._open(fixed)
            for match in fixed.glob(pattern):
                self._make_writable(match, program)
            return
        if path.is_dir():
            self._open(path)
        if program in ("rm", "mkdir", "cd") and HAS_LINKS:  # which write through no link
            return
        files = [it for it in path.iterdir() if it.suffix != ".gguf"] if path.is_dir() else [path]
        for file in filter(Path.is_file, files):
            with contextlib.suppress(PermissionError):
                self._copy(file)

    def enter(self, line: str) -> str:
        """Make room for what a line writes, and return it with those paths inside the view."""
        if self._is_sealed:
            return line
        scripts = scripts_in(line) if HAS_LINKS else {}
        files = {Path(os.path.abspath(os.path.expanduser(it))): its for it, its in scripts.items()}
        files = {path: text for path, text in files.items() if path.is_file()}
        for path in files:  # a script often works beside itself
            self._copy_around(path.parent)
            self._make_writable(path, "")
        lines: dict[Path | None, str] = {None: line}
        lines |= {path: text for path, text in files.items() if is_for_sh(path.name, text)}.items()
        steps = {name: steps_of(text) for name, text in lines.items()}
        named = {name: self._follow(its, Path.cwd()) for name, its in steps.items()}
        for path in filter(None, lines):
            self._follow(steps[path], path.parent)
            script = self._redirected(lines[path], named[path])
            if script != lines[path]:
                self._inside(path).chmod(0o700)
                self._inside(path).write_bytes(os.fsencode(script))
        if HAS_LINKS:
            every = [step for its in steps.values() for step in its]
            if any(map(may_write_unseen, every)):
                self._copy_around(Path.cwd())
            programs = {call.name for call in map(call_of, every) if call}
            self._leave_out(programs, [it.path for its in named.values() for it in its])
        return self._redirected(line, named[None])

    def _redirected(self, line: str, named: Sequence[_Named]) -> str:
        leaving = [it for it in named if it.is_absolute or not HAS_LINKS]
        moved = {it.word: it.path for it in leaving if self._has(it.path)}
        return edited(line, [self._edit(word, path) for word, path in moved.items()])

    def _leave_out(self, programs: Collection[str], named: Sequence[Path]) -> None:
        """Remove the links to what these programs write under names of their own."""
        patterns = [_UNASKED_OUTPUT[name] for name in programs if name in _UNASKED_OUTPUT]
        inputs = {_SHARD.sub("-", str(path)) for path in named}
        for path in (path for entries in self._opened.values() for path in entries):
            is_output = any(re.fullmatch(pattern, path.name) for pattern in patterns)
            if is_output and _SHARD.sub("-", str(path)) not in inputs and path.is_file():
                self._inside(path).unlink(missing_ok=True)

    def _follow(self, steps: Sequence[Step], here: Path) -> list[_Named]:
        """Make room for what these steps write. Returns all that their words may name."""
        variables = {name: [value] for name, value in {**os.environ, **_HERE}.items()}
        named: list[_Named] = []
        for step in steps:
            converted = converted_by(step)
            written, then = [*written_by(step), *converted[1:]], here
            note_variables(step, variables)
            for word in possible_paths(step):
                for text in values_of(word.text, variables):
                    if _NO_FILE.search(text := text.removeprefix("@")):
                        continue
                    path = Path(os.path.normpath(here / text))
                    named.append(_Named(word, path, os.path.isabs(text)))
                    is_entered = word in written and step.name.lower() == "cd"
                    then = path if is_entered else then
                    if word in written and (HAS_LINKS or not is_entered):
                        self._make_writable(path, step.name if word in step.words else "")
                    elif word in converted and HAS_LINKS:
                        self._open(path.parent)
                        self._moved.add(path)
            here = then
        return named

    def _has(self, path: Path) -> bool:
        """Whether it is written, lies in what is, or lists a folder that holds some."""
        if not HAS_LINKS:
            return path in self._moved or self._is_in_a_written_folder(path)
        folder, _ = _split_at_a_pattern(path)
        holds_some = folder != folder.parent and any(it.parent == folder for it in self._moved)
        return holds_some or not self._moved.isdisjoint([path, *path.parents])

    def _is_in_a_written_folder(self, path: Path) -> bool:
        """Without links, the view lacks what was not copied, such as a model.

        Any word at all would name a new file in the current folder, so none is taken for one.
        """
        folders = self._moved.intersection(path.parents)
        may_be_new = not os.path.exists(path) and folders - {self.here, *self.here.parents}
        return bool(folders and (may_be_new or os.path.exists(self._inside(path))))

    def _edit(self, word: Word, path: Path) -> Edit:
        """The view's root goes in front of the word, whose variables and wildcards then stay."""
        at_sign, command = "@" * word.text.startswith("@"), users_shell().command
        if not HAS_LINKS:
            fixed, pattern = _split_at_a_pattern(path)
            if pattern and VARIABLE.search(word.text):  # only the shell knows its value
                parts = re.split(r"[/\\]", word.text)[len(fixed.parts) - len(path.parts) :]
                return word.start, word.end, f'"{at_sign}{self._inside(fixed).joinpath(*parts)}"'
            end = os.sep * word.text.endswith(("/", "\\"))
            return word.start, word.end, command([at_sign + str(self._inside(path)) + end])
        rest = re.sub(r"^~(?=/|$)", '"$HOME"', word.raw.replace(at_sign, "", 1))
        return word.start, word.end, at_sign + command([str(self._root)]) + rest

    def as_the_users(self, printed: bytes) -> bytes:
        """What a run printed, with the paths that its files would have had."""
        return printed.replace(os.fsencode(self._root), b"")

    def models_written(self) -> dict[str, WrittenModel]:
        """Each new GGUF file, by its name."""
        return {
            path.name: describe_model(path)
            for folder in sorted(self._opened)
            for path in sorted(self._inside(folder).glob("*.gguf"))
            if not path.is_symlink() and not _is_a_copy(path, folder / path.name)
        }


def _is_a_copy(own: Path, original: Path) -> bool:
    return original.exists() and own.stat().st_mtime_ns == original.stat().st_mtime_ns
