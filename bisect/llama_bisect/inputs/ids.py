"""Token ids, as people copy them. A paste is read whole, or refused."""

import os
import re
from itertools import pairwise

from llama_bisect.inputs.files import read_text
from llama_build import InputError

_FILE_LIMIT = 64 << 20
_ID = re.compile(r"0|[1-9][0-9]{0,9}")  # no leading zero, or 128,000 would pass for two ids
_WORD = re.compile(r"[^\s,;]+")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FENCE = re.compile(r"(```+|~~~+) ?[A-Za-z]*")
_COUNT = re.compile(r"(?:Total number of tokens:|number of tokens in prompt =) *([0-9]{1,10})$")
# More dots than these are llama.cpp's progress bar.
_ELISION = re.compile(
    r"\W{0,4}?((?<!\.)\.{2,9}(?!\.)|…|⋮|(snip|etc|and so on)\b)"
    r"|.*\b(truncated|omitted|elided|skipped|more (lines|tokens|rows))\b",
    re.IGNORECASE,
)

# A row of llama-tokenize's listing, such as `   450 -> ' The'`.
_ROW = re.compile(r"(?<![\w.,+-])(?P<id>[0-9]+)\s*->\s*(?P<quote>['(])")
_DAMAGED_ROW = re.compile(r"^\W*[0-9]+\s*(->|→|=>|-$)|[0-9]\s*(->|→|=>|-&gt;)\s*(['\"‘]|$)")
_BARE_IDS = re.compile(r"[\[({]?[0-9][0-9\s,;]*[\])}]?$|\[[0-9]+(, ?[0-9]+)+\]$")
_OUR_OWN = re.compile(r"(?<!\S)([0-9]{1,10}) tokens?:((?: +[0-9]+)+(?: …)?) *$")

_ID_COLUMN = re.compile(r"(token ?)?ids?")
_INDEX_COLUMN = re.compile(r"index|idx|pos|position")


def _unquoted(line: str) -> str:
    """A line without its margins, and without the `>` of a quoted reply."""
    return re.sub(r"^[\s>]+", "", line).rstrip()


def _refusal(lines: list[str], at: int, cause: str) -> InputError:
    return InputError(f"line {at + 1} ({lines[at].strip()[:40]!r}) {cause}")


def _cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", _unquoted(line))
    return [cell.strip().strip("`").strip() for cell in re.split(r"(?<!\\)\|", inner)]


def _columns(header: str, name: re.Pattern[str]) -> list[int]:
    titles = [re.sub(r"[\W_]+", " ", cell).strip().lower() for cell in _cells(header)]
    return [column for column, title in enumerate(titles) if name.fullmatch(title)]


def _check_surroundings(lines: list[str], first: int, last: int) -> None:
    """Logs and prose may stand around the ids, but no other ids and no sign of missing ones."""
    texts = [_unquoted(line) for line in lines]
    filled = [at for at, text in enumerate(texts) if text and not _FENCE.fullmatch(text)]
    above = [at for at in filled if at < first]
    below = [at for at in filled if at > last]
    for at in above + below:
        if _DAMAGED_ROW.search(texts[at]):
            raise _refusal(lines, at, "is not of the form ID -> 'PIECE'")
        if _BARE_IDS.match(texts[at]) or ("|" in texts[at] and _columns(texts[at], _ID_COLUMN)):
            raise _refusal(lines, at, "starts a second list of ids: give only the right one")
    if any(map(_COUNT.search, texts)):
        return  # the count will tell whether any are missing
    for at in above[-1:] + below[:1]:
        if _ELISION.match(texts[at]):
            raise _refusal(lines, at, "stands for ids that were left out: give them all")


def _end_of_piece(lines: list[str], at: int, row: re.Match[str], limit: int) -> int:
    """The line on which a row's piece ends. Pieces are printed raw, line breaks included."""
    piece = lines[at][row.end() :]
    if re.search(r"[')].*[0-9]\s*->", piece):
        raise _refusal(lines, at, "holds several ids: put each on a line of its own")
    closed = row["quote"] == "(" or "'" in piece
    end = at
    for later in range(at + 1, limit):
        text = _unquoted(lines[later])
        # After a quote, only a line of punctuation can still belong to the piece.
        if (closed and re.search(r"\w", text)) or _DAMAGED_ROW.search(text):
            break
        if text.startswith("'") or text.endswith("'"):
            closed, end = True, later
    if not closed:
        raise _refusal(lines, at, "is cut off")
    remark = lines[end].rpartition("'")[2].strip()
    if row["quote"] == "'" and _ELISION.match(remark):
        raise _refusal(lines, end, "stands for ids that were left out: give them all")
    return end


def _from_listing(lines: list[str], rows: dict[int, re.Match[str]]) -> list[str]:
    starts = list(rows)
    spans = pairwise([*starts, len(lines)])
    ends = [_end_of_piece(lines, at, rows[at], limit) for at, limit in spans]
    # A log's timestamps differ only in their digits, unlike the marks of a diff.
    prefixes = [re.sub(r"[\s0-9]", "", lines[at][: rows[at].start()]) for at in starts]
    for at, prefix in zip(starts, prefixes, strict=True):
        if prefix != prefixes[0] or "->" in prefix:
            raise _refusal(lines, at, "does not start as the other ids do: give one plain list")
    gaps = [range(end + 1, start) for end, start in zip(ends, starts[1:], strict=False)]
    double_spaced = all(gaps)
    for gap in gaps:
        for at in gap:
            if _unquoted(lines[at]):
                raise _refusal(lines, at, "interrupts the ids: give one list, with none left out")
        if gap and not double_spaced:
            raise _refusal(lines, gap.stop, "starts a second list of ids: give only the right one")
    _check_surroundings(lines, starts[0], ends[-1])
    return [row["id"] for row in rows.values()]


def _counts_up(numbers: list[str]) -> bool:
    """Whether these are 0, 1, 2 and so on, or the same from 1."""
    return any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))


def _from_table(lines: list[str], rows: list[int]) -> list[str]:
    header, *body = rows
    titles, columns = _cells(lines[header]), _columns(lines[header], _ID_COLUMN)
    if len(columns) != 1:
        raise InputError("a table of ids needs a header with one column named ID or Token ID")
    if any(_cells(lines[at]) == titles for at in body):
        raise InputError("there are two tables of ids: give only the right one")
    for at in range(header, rows[-1]):
        if "|" not in lines[at] and _unquoted(lines[at]):
            raise _refusal(lines, at, "interrupts the ids: give one table, with none left out")
    _check_surroundings(lines, header, rows[-1])
    if body and all(re.fullmatch(r":?-+:?", cell) for cell in _cells(lines[body[0]])):
        del body[0]
    table = {at: cells for at in body if any(cells := _cells(lines[at]))}
    if not table:
        raise InputError("the table holds no ids; write [] for none")
    for at, cells in table.items():
        may_be_shifted = len(cells) > len(titles) and not all(map(str.isdigit, cells[: columns[0]]))
        if may_be_shifted or len(cells) <= columns[0]:
            raise _refusal(lines, at, "does not fit the table's header: write a token's | as \\|")
    for column in _columns(lines[header], _INDEX_COLUMN):
        if not _counts_up(["".join(cells[column : column + 1]) for cells in table.values()]):
            raise InputError("the table's index shows that rows are missing or out of order")
    return [cells[columns[0]] for cells in table.values()]


def _from_list(lines: list[str]) -> list[str]:
    texts = map(_unquoted, lines)
    kept = ["" if _FENCE.fullmatch(text) or _COUNT.match(text) else text for text in texts]
    bare = "\n".join(kept).strip()
    if not bare:
        raise InputError("no ids were given; write [] for none")
    if bare[0] + bare[-1] in ("[]", "()", "{}"):
        return _WORD.findall(bare[1:-1])
    words = _WORD.findall(bare)
    if not all(map(_ID.fullmatch, words)):
        return words  # for the caller to name the wrong one
    if 1 < len(re.split(r"\n\n+", bare)) < len(words):
        raise InputError("there are two lists of ids: give only the right one")
    rows = [_WORD.findall(text) for text in kept if text]
    if len(rows) > 2 and all(len(row) == 2 for row in rows) and _counts_up(words[::2]):
        raise InputError("the first column counts the rows: give only the ids")
    return words


def _from_our_output(rows: list[re.Match[str]]) -> list[str]:
    if len(rows) > 1:
        raise InputError("there are two lists of ids: give only the right one")
    count, words = int(rows[0][1]), rows[0][2].split()
    if count != len(words) or rows[0][2].endswith("…"):
        raise InputError(f"not all of the {count} ids are there: --json has them all")
    return words


def parse_ids(text: str) -> tuple[int, ...]:
    """Read `1, 2`, `1 2`, `[1, 2]`, our output or llama-tokenize's, or a Markdown table."""
    # Not `splitlines`, which would also cut at a piece's form feed or U+2028.
    lines = re.split(r"\r*\n|\r", _COLOUR.sub("", text))
    if listing := {at: row for at, line in enumerate(lines) if (row := _ROW.search(line))}:
        words = _from_listing(lines, listing)
    elif "|" not in text and (ours := list(filter(None, map(_OUR_OWN.search, lines)))):
        words = _from_our_output(ours)
    elif table := [at for at, line in enumerate(lines) if "|" in line]:
        words = _from_table(lines, table)
    else:
        words = _from_list(lines)
    for word in words:
        if not _ID.fullmatch(word):
            raise InputError(f"{word[:40]!r} is not a token id; write ids as 1 450 4996")
    counts = [int(count[1]) for line in lines if (count := _COUNT.search(line.rstrip()))]
    if len(counts) > 1:
        raise InputError("there are two totals, so two lists of ids: give only the right one")
    if counts and counts[0] != (found := len(words)):
        raise InputError(f"there are {found} ids, but the total says {counts[0]}: give them all")
    return tuple(map(int, words))


def read_ids(argument: str) -> tuple[int, ...]:
    """The value of `--expect`: ids, or the name of a file that holds them."""
    source, text = "--expect", argument
    if not argument.isdigit() and os.path.exists(argument):
        # llama-tokenize prints pieces as they are, so its output need not be UTF-8.
        source, text = f"--expect {argument}", read_text(argument, _FILE_LIMIT, errors="replace")
    elif re.fullmatch(r"\S+\.[A-Za-z]+", argument):
        raise InputError(f"--expect: {argument!r} is not a token id, nor a file")
    try:
        return parse_ids(text)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
