"""Read a pasted unified diff into what it does to each file."""

import codecs
import os
import posixpath
import re
from dataclasses import dataclass

from llama_build.errors import InputError

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_COMMIT = re.compile(r"From [0-9a-f]{40,64} |commit [0-9a-f]{7,64}\b|Subject: ")
_GIT_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)"
    r"|(?:similarity |dissimilarity )?index) (.+)"
)
_NO_DATA = re.compile(r"Binary files (.+) and (.+) differ")
_BINARY_LINE = re.compile(r"(literal|delta) \d+|[A-Za-z]([!-~]{5})+|")
_DAMAGED = re.compile(r"[\s>]*(@@|diff --(git|cc) |\+\+\+ \S|GIT binary patch)")
_QUOTED = re.compile(r'"([^"\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*"')
_TIMESTAMP = re.compile(r"\t.*| +\d{4}-\d\d-\d\d \d\d:.*")
_EPOCH = re.compile(r"\s(1970-01-01|1969-12-31) \d\d:\d\d:00(\.0+)? ")  # `diff -N`: no such file
_PREFIX = re.compile(r"^[abciwo]/")  # git's own, with those of diff.mnemonicPrefix
_NO_CONTENT = re.compile(r"0+|e69d\w*|473a\w*")  # no blob, or the empty one in SHA-1 or SHA-256


@dataclass(frozen=True)
class FileChange:
    old: str | None
    new: str | None
    """The paths before and after; None where there is no file."""
    body: tuple[str, ...] = ()
    """The hunks, or a binary patch."""
    mode: str | None = None
    """The new mode, if the diff sets one."""
    blobs: str = ""
    """`OLD..NEW`, from git's index line."""
    is_copy: bool = False
    lacks_data: bool = False
    """The diff says only that a binary file differs."""


@dataclass(frozen=True)
class Diff:
    commits: list[list[FileChange]]
    text: str
    """Mended, and without the prose around it."""
    cut_off: bool
    unanchored: bool


def _unquote(name: str) -> str:
    """Undo the C quoting that git gives to unusual paths."""
    if not _QUOTED.fullmatch(name):
        return name
    escaped = name[1:-1].encode(errors="surrogateescape")
    return os.fsdecode(codecs.decode(escaped, "unicode_escape").encode("latin-1"))


def _shared_path(old: str, new: str) -> str | None:
    """The path that two names spell, with no prefixes or with any two that differ."""
    if old == new:
        return old
    rest = old.partition("/")[2]
    return rest if rest and rest == new.partition("/")[2] else None


def _path_of_git_line(line: str) -> str | None:
    names = line.removeprefix("diff --git ").rstrip()
    for space in re.finditer(" ", names):  # the names may hold spaces of their own
        old, new = names[: space.start()], names[space.end() :]
        if path := _shared_path(_unquote(old), _unquote(new)):
            return path
    return None


def _file_name(label: str) -> str | None:
    """The name in what follows `---` or `+++`."""
    name = _unquote(_TIMESTAMP.sub("", label).strip())
    return None if name == "/dev/null" or _EPOCH.search(label) else name


def _path_of_names(old: str | None, new: str | None) -> str:
    if old and new and old != new and (path := _shared_path(old, new)):
        return path
    before, after = (_PREFIX.sub("", name or "") for name in (old, new))
    if not after or (before and after.startswith(before)):  # as in `diff f.c f.c.new`
        return before
    return after


def _split_lines(text: str) -> list[str]:
    # A carriage return belongs to the patched file, unless the diff's own lines have one too.
    if re.search(r"^(diff |--- |\+\+\+ |@@ ).*\r$", text, re.MULTILINE):
        text = text.replace("\r\n", "\n")
    return text.rstrip("\n").split("\n")


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self._lines, self._name = _split_lines(text), name
        self._ends_in_newline = text.endswith("\n")
        self._at = 0
        self._mended: list[str] = []
        self._cut_off = self._unanchored = False

    def read(self) -> Diff:
        commits: list[list[FileChange]] = [[]]
        in_message = False
        while self._at < len(self._lines):
            line = self._line()
            if line.startswith("diff --git ") or self._at_names() or _NO_DATA.fullmatch(line):
                commits[-1].append(self._change())
                in_message = False
            elif _COMMIT.match(line):
                self._take()
                commits.append([])
                in_message = True
            elif _HUNK.match(line) and not any(commits):
                raise InputError(f"{self._name} does not say which file it changes")
            elif _DAMAGED.match(line) and not (in_message and line[0].isspace()):
                raise self._error(self._at, "this part of the diff is damaged, indented or quoted")
            else:
                self._at += 1
        if not any(commits):
            raise InputError(f"{self._name} holds no unified diff")
        text = "\n".join(self._mended) + "\n"
        return Diff(commits, text, self._cut_off, self._cut_off or self._unanchored)

    def _error(self, at: int, cause: str) -> InputError:
        return InputError(f"{self._name}, line {at + 1}: {cause}")

    def _line(self, ahead: int = 0) -> str:
        at = self._at + ahead
        return self._lines[at] if at < len(self._lines) else ""

    def _take(self) -> str:
        self._mended.append(self._line())
        self._at += 1
        return self._mended[-1]

    def _at_names(self, ahead: int = 0) -> bool:
        return self._line(ahead).startswith("--- ") and self._line(ahead + 1).startswith("+++ ")

    def _at_next_file(self) -> bool:
        return self._line().startswith("diff ") or self._at_names()

    def _skip_blank_lines(self) -> None:
        while self._at < len(self._lines) and not self._line().strip():
            self._at += 1

    def _change(self) -> FileChange:
        start = self._at
        git_line = self._take() if self._line().startswith("diff --git ") else ""
        fields = {}
        while field := _GIT_FIELD.fullmatch(self._line().rstrip()):
            fields[field[1]] = field[2]
            self._take()

        labels: tuple[str, ...] = ()
        body: list[str] = []
        if no_data := _NO_DATA.fullmatch(self._line()):
            labels = no_data.groups()
            self._take()
        elif self._line().rstrip() == "GIT binary patch":
            body = self._binary_patch()
        elif self._at_names():
            labels = (self._take()[4:], self._take()[4:])
            body = self._hunks()
        if not body and not no_data and (labels or not _needs_no_body(fields)):
            raise self._error(start, "this file's changes are cut off")

        try:
            old, new = _paths(git_line, fields, labels)
        except ValueError as error:
            raise self._error(start, "cannot tell which file this changes") from error
        return FileChange(
            old,
            new,
            tuple(body),
            mode=fields.get("new mode") or fields.get("new file mode"),
            blobs=fields.get("index", "").partition(" ")[0],
            is_copy="copy from" in fields,
            lacks_data=bool(no_data),
        )

    def _binary_patch(self) -> list[str]:
        body = [self._take()]
        while self._at < len(self._lines) and _BINARY_LINE.fullmatch(self._line()):
            body.append(self._take())
        return [*body, ""]

    def _hunks(self) -> list[str]:
        hunks: list[str] = []
        self._skip_blank_lines()
        while header := _HUNK.match(self._line()):
            hunks += self._hunk(header)
            self._skip_blank_lines()
        self._mended += hunks
        return hunks

    def _hunk(self, header: re.Match[str]) -> list[str]:
        start = self._at
        old_size, new_size = int(header[2] or 1), int(header[4] or 1)
        old_left, new_left = old_size, new_size
        lines: list[str] = []
        self._at += 1
        while self._at < len(self._lines) and not self._at_next_file():
            line = self._line() or " "  # editors strip the space of an empty context line
            is_full = old_left <= 0 and new_left <= 0
            if line[0] not in " +-\\" or (is_full and line[0] != "\\"):
                break
            if line[0] in " -":
                old_left -= 1
            if line[0] in " +":
                new_left -= 1
            lines.append(line)
            self._at += 1

        # Missing context is harmless, but missing changes would make half a patch.
        if old_left != new_left or self._more_changes_follow():
            raise self._error(start, "this hunk has lost or gained changed lines")
        at_end = self._at == len(self._lines)
        at_boundary = at_end or self._line().startswith(("@@", "```")) or self._at_next_file()
        if old_left and not at_boundary:
            raise self._error(self._at, "this line of a hunk has lost its first column")
        marks = {line[0] for line in lines}
        stops_mid_line = old_left and at_end and not self._ends_in_newline
        if not marks & {"+", "-"} or (stops_mid_line and lines[-1][0] in "+-"):
            raise self._error(start, "this hunk is cut off before its changes end")

        self._cut_off |= old_left > 0
        self._unanchored |= "-" in marks and " " not in marks
        recounted = f"@@ -{header[1]},{old_size - old_left} +{header[3]},{new_size - new_left} @@"
        return [recounted, *lines]

    def _more_changes_follow(self) -> bool:
        """Whether a hunk goes on beyond the size that its header gives."""
        ahead = 0
        while self._at + ahead < len(self._lines) and self._line(ahead)[:1] in ("", " "):
            ahead += 1
        line = self._line(ahead)
        is_rule = line.rstrip() == "--" or re.fullmatch("---+", line)  # such as a mail's signature
        is_bullet = ahead and not self._line(ahead - 1) and re.match("- [A-Za-z]", line)
        return line.startswith(("+", "-")) and not (is_rule or is_bullet or self._at_names(ahead))


def _needs_no_body(fields: dict[str, str]) -> bool:
    """Whether git's header tells the whole change: a mode, a move or an empty file."""
    if "index" in fields:
        return all(map(_NO_CONTENT.fullmatch, fields["index"].partition(" ")[0].split("..")))
    if "rename to" in fields or "copy to" in fields:
        return fields.get("similarity index", "100%") == "100%"
    return "new mode" in fields and "similarity index" not in fields


def _paths(
    git_line: str, fields: dict[str, str], labels: tuple[str, ...]
) -> tuple[str | None, str | None]:
    for verb in ("rename", "copy"):
        if f"{verb} from" in fields and f"{verb} to" in fields:
            return _unquote(fields[f"{verb} from"]), _unquote(fields[f"{verb} to"])
    names = [_file_name(label) for label in labels]
    path = _path_of_git_line(git_line) or (_path_of_names(*names) if names else "")
    if not path or "\0" in path:
        raise ValueError("no path")
    path = posixpath.normpath(path)
    is_added = "new file mode" in fields or names[:1] == [None]
    is_removed = "deleted file mode" in fields or names[1:] == [None]
    return None if is_added else path, None if is_removed else path


def read_diff(text: str, name: str) -> Diff:
    """Raise `InputError` unless every change in the text can be read."""
    return _Reader(text, name).read()
