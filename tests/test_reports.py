"""Alignment, and users' text staying text."""

import html
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from markdown_it import MarkdownIt

from llama_bisect import Observation, Outcome
from llama_bisect.aspects import IDS, PIECES
from llama_bisect.quoting import visible
from llama_bisect.reports.align import Alignment
from llama_bisect.reports.document import Paragraph, Table
from llama_bisect.reports.markdown import to_markdown
from support.command import cli
from support.standins import CRASH, FAULT, add_vulkan

NASTY = "The <script>alert(1)</script> [red]`|` \x1b[2J שלום it's\n"
MARKDOWN = MarkdownIt("commonmark").enable("table")


def seen(*pieces):
    return Observation(Outcome.OK, {IDS: tuple(map(sum, pieces)), PIECES: pieces})


def shape(rows):
    return [[b"|".join(piece for _, piece in cell) for cell in row.cells] for row in rows]


@pytest.mark.quick
def test_rows_follow_the_text_past_bos_spaces_and_unknown_words():
    one, other = seen(b"<s>", b" hello", b"ooo", b" x"), seen(b"hell", b"oooo", b" x")
    assert shape(Alignment(b"Helloooo x", [one, other])) == [
        [b"<s>", b""],
        [b" hello|ooo", b"hell|oooo"],
        [b" x", b" x"],
    ]
    spaces = Alignment(b" ", [seen(b"", b"  "), seen(b"", b" ")])
    assert shape(spaces) == [[b"", b""], [b"  ", b" "]]
    rows = Alignment(
        b"a qqq b c", [seen(b"a", b"[UNK]", b" b", b" c"), seen(b"a", b" qqq", b" b", b" c")]
    )
    assert (shape(rows)[-1], list(rows)[-1].differs) == ([b" c", b" c"], False)


@pytest.mark.quick
def test_an_expected_id_that_no_revision_gave_has_no_piece_and_a_row_of_its_own():
    ours = seen(b"", b"The", b" quick", b" fox")
    expected = Observation(Outcome.OK, {IDS: (0, 450, ours.ids[2], 451)})
    rows = [(row.cells[0], row.differs) for row in Alignment(b"The quick fox", [expected, ours])]
    assert rows == [
        *[(((0, b""),), False), (((450, None),), True)],
        *[(((ours.ids[2], b" quick"),), False), (((451, None),), True)],
    ]


@pytest.mark.quick
def test_normalised_and_dropped_characters_mark_only_their_own_row():
    def differing(text, *columns):
        rows = Alignment(text.encode(), [seen(*map(str.encode, column)) for column in columns])
        return shape(row for row in rows if row.differs)

    start, end = ["[CLS]", " hello"], [" b", "[SEP]"]
    assert differing("hello 을 b", [*start, "x", *end], [*start, "x", "y", *end]) == [
        [b"x", b"x|y"]
    ]
    assert differing("helloা b", [*start, *end], [*start, "া", *end]) == [[b" b", "া| b".encode()]]


@pytest.mark.quick
@given(st.binary(max_size=20), st.lists(st.lists(st.binary(max_size=3)), min_size=1, max_size=3))
def test_alignment_keeps_every_token_in_order(text, columns):
    rows = Alignment(text, [seen(*pieces) for pieces in columns])
    assert [
        [piece for row in rows for _, piece in row.cells[i]] for i in range(len(columns))
    ] == columns


@pytest.mark.quick
@given(st.text("`|\\ <b>*&_\n\x00a", min_size=1).map(str.encode) | st.binary(min_size=1))
def test_any_token_survives_a_markdown_table(piece):
    page = MARKDOWN.render(to_markdown([Table(["a", "b"], [[visible(piece), "end"]], literal=0)]))
    cells = re.fullmatch(r"(?s).*<td><code>(.*)</code></td>\n<td>end</td>.*", page)
    assert html.unescape(cells[1]) == visible(piece)


@pytest.mark.quick
@given(st.text("`|\\<b>*&amp;_[]()#!", min_size=1))
def test_any_text_survives_a_markdown_paragraph(text):
    assert MARKDOWN.render(to_markdown([Paragraph(text)])) == f"<p>{html.escape(text)}</p>\n"


@pytest.fixture
def nasty_run(standin):
    standin.commit("Tidy <script>alert(1)</script> | `spaces` (#77)", FAULT)
    return "run", *standin.ends(), "--model", standin.model, "--text", NASTY


def test_the_markdown_report_fits_the_bug_form_and_its_command_works(nasty_run, tmp_path):
    done = cli(*nasty_run, "--report", tmp_path / "report.md")
    assert "\x1b" not in done.out + done.err
    assert "[red]" in done.out
    report = (tmp_path / "report.md").read_text()
    assert re.findall("^### (.*)", report, re.MULTILINE) == [
        *("Name and Version", "Operating systems", "GGML backends", "Hardware", "Models"),
        *("Problem description & steps to reproduce", "First Bad Commit", "Relevant log output"),
    ]
    assert "<script>" not in MARKDOWN.render(report)
    command = re.search("```sh\n(.*)\n", report)[1]
    assert subprocess.check_output(["sh", "-c", command], cwd=tmp_path, text=True) == done.out


def test_the_bug_form_has_upstreams_words_the_hardware_and_the_programs_own_log(standin, tmp_path):
    good = standin.commit("Add Vulkan", *add_vulkan())
    standin.commit("Fault", FAULT)
    line = "echo llama_model_loader: loaded >&2; llama-tokenize ab"
    given = "--backend", "vulkan", "--report", tmp_path / "bug.md"
    standin.bisect_command(line, *given, good=good, DEVICES=2)
    form = dict(
        re.findall(r"(?s)### ([^\n]*)\n\n(.*?)\n*(?=### |\Z)", (tmp_path / "bug.md").read_text())
    )
    assert form["GGML backends"] == "Vulkan"
    processor, _, devices = form["Hardware"].partition(" + ")
    assert (processor.partition(" (")[0] in Path("/proc/cpuinfo").read_text(), devices) == (
        True,
        "2x Some GPU",
    )
    assert form["Relevant log output"] == "```console\nllama_model_loader: loaded\n```"


def test_the_html_report_is_inert_and_a_terminal_without_unicode_gets_escapes(nasty_run, tmp_path):
    done = cli(*nasty_run, "--report", tmp_path / "report.html", PYTHONIOENCODING="ascii")
    assert (done.status, "\\u05e9" in done.out) == (0, True)
    page = (tmp_path / "report.html").read_text()
    assert "Tidy &lt;script&gt;" in page
    assert "row differs" in page
    assert not re.search(r"<script|<link|src=|\x1b", page)


def test_a_long_text_that_crashes_one_side_takes_a_screenful(standin, tmp_path):
    standin.commit("Crash", CRASH)
    given = ("--model", standin.model, "--text", "a" * 1000, "--lean")
    done = cli("run", *standin.ends(), *given, "--report", tmp_path / "bug.md")
    assert "SIGABRT" in done.out
    assert len(done.out.splitlines()) < 24
    assert len((tmp_path / "bug.md").read_text().splitlines()) < 80
