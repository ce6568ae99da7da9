"""Give each run its own view of the user's files, so that it finds and leaves them unchanged.

The view is a tree under a scratch folder, in which a file has the place that it has under the root.
What a run may write is a copy there, and the rest is a link.
"""

import contextlib
import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from llama_bindings.linking import plug_ins_in
from llama_bisect.inputs.pasted_line import scripts_in
from llama_bisect.inputs.shell_line import (
    ASSIGNMENT,
    Edit,
    Step,
    Word,
    call_of,
    edited,
    joined,
    steps_of,
)
from llama_build.strays import refuse_stray_plug_ins
from llama_build.system.files import HAS_LINKS
from llama_build.system.shells import users_shell

# Scripts write what no word of the line shows, so this much is copied unasked, the nearest first.
_MOST_ENTRIES, _MOST_BYTES = 500, 16 << 20
_WRITTEN = re.compile(
    r"-o|-lcd|--(output(-file)?|prompt-cache|slot-save-path|log-file|logdir|lookup-cache-dynamic"
    r"|save-all-logits|kl-divergence-base|\w+-output-dir|dump-header|trace)"
)
_CHANGE_ALL = ("cd", "rm", "mv", "mkdir", "touch", "tee", "del", "truncate")
_SHOW_WHAT_THEY_WRITE = (
    *(*_CHANGE_ALL, "cp", "curl", "jq", "grep", "head", "tail", "cat", "wc", "ls", "diff"),
    *("echo", "printf", "sleep", "true", "exit", "export", "done", ""),
)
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
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_CONVERT = ("llama-quantize", "llama-gguf-split")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_NO_FILE = re.compile(r"[$`\0\n]|[^/\\]{250}|^/dev/|^/proc/|^(?i:nul)$")


def _written_by(step: Step) -> Iterator[Word]:
    yield from (file for operator, file in step.redirections if file and ">" in operator.raw)
    words, call = step.from_the_program[1:], call_of(step)
    if step.name in _CHANGE_ALL:
        yield from (word for word in words if not word.raw.startswith("-"))
    elif step.name in ("cp", "copy", "ln"):
        yield from words[-1:]
    elif step.name == "curl" or (call and "bench" not in call.name):  # whose -o names a format
        yield from (value for flag, value in pairwise(words) if _WRITTEN.fullmatch(flag.raw))


def _converted_by(step: Step) -> list[Word]:
    """The model that a program reads and then those that it writes, by default beside the first."""
    call = call_of(step)
    if not call or call.name not in _CONVERT:
        return []
    matrix = call.value("--imatrix")
    files = [it for it in call.arguments if re.search(r"\.gguf$|[/\\]", it.text)]
    return [word for word in files if word.text != matrix and "=" not in word.text]


def _split_at_a_pattern(path: Path) -> tuple[Path, str]:
    """The part of a path before its first wildcard, and the rest."""
    fixed = Path(*takewhile(lambda part: not re.search(r"[*?]", part), path.parts))
    rest = os.sep.join(path.parts[len(fixed.parts) :])
    return fixed, re.sub(r"\*+", "*", rest)


def _may_write_unseen(step: Step) -> bool:
    return not call_of(step) and step.name not in _SHOW_WHAT_THEY_WRITE


class RunFolder:
    def __init__(self, scratch: Path, cache: Path) -> None:
        self._root, self._cache = scratch / "files", cache
        self._opened: dict[Path, list[Path]] = {}
        self._moved: set[Path] = set()
        self.here = self._inside(Path.cwd()) if HAS_LINKS else Path.cwd()
        """Without links, only the files that the line is seen to write are kept apart."""
        if HAS_LINKS:
            self._open(Path.cwd())
        else:
            refuse_stray_plug_ins()

    def _inside(self, path: Path) -> Path:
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
        with contextlib.suppress(PermissionError):  # ggml would load a plug-in that lay here
            entries += sorted({*folder.iterdir()} - {*plug_ins_in(folder)}) if HAS_LINKS else []
        for path in entries:
            (own / path.name).symlink_to(path)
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
        self._moved.add(fixed)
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
        steps = steps_of(line)
        named = self._follow(steps)
        edits = [self._edit(word, path) for word, path, must in named if must and self._has(path)]
        if not HAS_LINKS:
            return edited(line, edits)
        for text in scripts_in(line).values():
            if not re.search(r"^import |\A#!.*(python|node)", text, re.MULTILINE):
                steps += (its := steps_of(joined(text)))
                named += self._follow(its)
        if any(map(_may_write_unseen, steps)):
            self._copy_around(Path.cwd())
        programs = {call.name for call in map(call_of, steps) if call}
        self._leave_out(programs, [path for _, path, _ in named])
        return edited(line, edits)

    def _leave_out(self, programs: Collection[str], named: Sequence[Path]) -> None:
        """Remove the links to what these programs write under names of their own."""
        patterns = [_UNASKED_OUTPUT[name] for name in programs if name in _UNASKED_OUTPUT]
        inputs = {_SHARD.sub("-", str(path)) for path in named}
        for path in (path for entries in self._opened.values() for path in entries):
            is_output = any(re.fullmatch(pattern, path.name) for pattern in patterns)
            if is_output and _SHARD.sub("-", str(path)) not in inputs and path.is_file():
                self._inside(path).unlink(missing_ok=True)

    def _follow(self, steps: Sequence[Step]) -> list[tuple[Word, Path, bool]]:
        """Returns each word that may be a path, that path, and whether it leads out of the view."""
        here, variables = Path.cwd(), {**os.environ, "PWD": str(Path.cwd())}
        named = []

        def expanded(text: str) -> str:
            text = _VARIABLE.sub(lambda it: variables.get(it[1] or it[2], it[0]), text)
            return os.path.expanduser(text)

        for step in steps:
            converted = _converted_by(step)
            written, then = [*_written_by(step), *converted[1:]], here
            for word in [*step.words, *filter(None, (file for _, file in step.redirections))]:
                if assignment := ASSIGNMENT.match(word.text):
                    variables[assignment[1]] = expanded(assignment[2])
                text = expanded(word.text.removeprefix("@"))
                if assignment or not text or _NO_FILE.search(text):
                    continue
                path = Path(os.path.normpath(here / text))
                named.append((word, path, os.path.isabs(text) or not HAS_LINKS))
                is_entered = word in written and step.name == "cd"
                then = path if is_entered else then
                if word in written and (HAS_LINKS or not is_entered):
                    self._make_writable(path, step.name if word in step.words else "")
                elif word in converted and HAS_LINKS:
                    self._open(path.parent)
                    self._moved.add(path)
            here = then
        return named

    def _has(self, path: Path) -> bool:
        return not self._moved.isdisjoint([path, *path.parents])

    def _edit(self, word: Word, path: Path) -> Edit:
        fixed, pattern = _split_at_a_pattern(path)
        quoted = users_shell().command(["@" * word.text.startswith("@") + str(self._inside(fixed))])
        end = os.sep * word.text.endswith(("/", "\\"))
        return word.start, word.end, quoted + (os.sep + pattern if pattern else "") + end

    def as_the_users(self, printed: bytes) -> bytes:
        """What a run printed, with the paths that its files would have had."""
        return printed.replace(os.fsencode(self._root), b"")

    def models_written(self) -> dict[str, int]:
        """The size of each new GGUF file, by its name."""
        return {
            path.name: path.stat().st_size
            for folder in sorted(self._opened)
            for path in sorted(self._inside(folder).glob("*.gguf"))
            if not path.is_symlink() and not _is_a_copy(path, folder / path.name)
        }


def _is_a_copy(own: Path, original: Path) -> bool:
    return original.exists() and own.stat().st_mtime_ns == original.stat().st_mtime_ns
