"""The commands. Each returns its exit status, and imports the API only when it runs."""

import json
import re
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import llama_bisect as api
from llama_bisect.cli import options as shared
from llama_bisect.cli import streams
from llama_bisect.cli.help import Group

if TYPE_CHECKING:
    from llama_bisect.cli.invocation import Invocation

_OF_THE_SEARCH = ("explain", "budget", "prebuilt", "metric", "repeat", "max_runs")
_CHECK_STATUS = {"good": 0, "bad": 1, "skip": 125}


def _invoke(options: dict[str, Any]) -> "AbstractContextManager[Invocation]":
    from llama_bisect.cli.invocation import invoke

    return invoke(options)


_FIRST_BISECT = r"""
    llama-bisect run --repo pypi --good 0.2.0 --bad 0.2.18 \
        --model vocab:llama-spm --text "The quick brown fox"
"""


@click.group(
    cls=Group,
    example=_FIRST_BISECT,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="llama-bisect")
def cli() -> None:
    """Find the llama.cpp commit that changed your tokens or your model's output, or made it slower.

    A revision is anything that git resolves, a date, or a merged pull request as pr/10864. With
    --repo pypi it is a version of llama-cpp-python, and with --repo conda-forge or --repo releases
    a build number. REV@vulkan names a backend too.
    """


@cli.command(example=_FIRST_BISECT)
@click.option(
    "--good",
    metavar="REV",
    help="A revision that is right. Without it, --expect, --reference or --exit-code finds one.",
)
@click.option("--bad", required=True, metavar="REV", help="A revision that is wrong.")
@shared.watching
@shared.expect
@shared.probing
@click.option(
    "--prebuilt", is_flag=True, help="Narrow on upstream's binaries, and compile only the rest."
)
@click.option(
    "--explain",
    is_flag=True,
    help="Find the smallest input or the first wrong tensor, and the hunks.",
)
@click.option(
    "--budget",
    type=click.IntRange(0),
    default=30,
    show_default=True,
    help="Builds that --explain may try.",
)
@click.option(
    "--exec",
    "line",
    metavar="COMMAND",
    help="Bisect this shell command's output and exit status, not tokens.",
)
@click.option("--match", metavar="REGEX", help="With --exec: compare only what this matches.")
@click.option("--exit-code", is_flag=True, help="With --exec: 0 is good, 125 skip, 1 to 127 bad.")
@click.option("--crashes", is_flag=True, help="Like --exit-code, and a crash is bad too.")
@click.option(
    "--serve",
    metavar="COMMAND",
    help="With --exec: start this server for each run, at $LLAMA_BISECT_URL.",
)
@click.option(
    "--metric",
    metavar="time|memory|bench|REGEX",
    help="Compare a number: what a run costs, llama-bench's table, or what REGEX captures.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1),
    metavar="N",
    help="Observe a revision up to N times before believing that it is well.",
)
@click.option(
    "--max-runs",
    type=click.IntRange(1),
    default=10_000,
    show_default=True,
    metavar="N",
    help="Where runs vary, stop narrowing after so many, and give a range.",
)
@shared.targets
def run(
    good: str | None,
    bad: str,
    line: str | None,
    match: str | None,
    exit_code: bool,
    crashes: bool,
    serve: str | None,
    targets: tuple[str, ...],
    **options: Any,
) -> int:
    """Find the first bad commit, or the fix if good is newer.

    Exits 0 when it names one, 1 when it cannot, 2 on wrong use, 3 when this machine failed.
    """
    if not line and (match or exit_code or crashes or serve or targets):
        raise click.UsageError(
            "--match, --exit-code, --crashes, --serve and --target go with --exec"
        )
    command = api.Command(line, match, exit_code, targets, crashes, serve) if line else None
    how = {name: options.pop(name) for name in _OF_THE_SEARCH}
    with _invoke({**options, "command": command}) as call:
        result = call.result = api.run(call.lab, good, bad, call.cases, **how)
    return int(result.status != "found")


@cli.command(
    example=r"""
    git bisect start master b5649
    git bisect run llama-bisect check --model model.gguf --text Hello --good b5649
    """
)
@click.option("--good", metavar="REV", help="A revision that is right.")
@shared.watching
@shared.expect
@shared.probing
def check(good: str | None, **options: Any) -> int:
    """Judge the work tree, for `git bisect run`.

    Exits 0 if it is good, 1 if bad, 125 if it cannot be tested, and 128 or more otherwise.
    """
    with _invoke({**options, "repo": options["repo"] or "."}) as call:
        result = call.result = api.check(call.lab, call.cases, good=good)
    return _CHECK_STATUS[result.verdict]


@cli.command(example="llama-bisect build b9222 --target llama-cli --prefix b9222")
@click.argument("revision")
@shared.targets
@click.option(
    "--prefix",
    type=click.Path(file_okay=False),
    multiple=True,
    callback=shared.only_one,
    help="Install lib/, include/ and bin/ here.",
)
@click.option("--full", is_flag=True, hidden=True)  # harmless: this build is always full
@shared.building
def build(revision: str, targets: tuple[str, ...], prefix: str | None, **options: Any) -> int:
    """Make or download a full build, and print where the library is."""
    with _invoke(options) as call:
        call.result = api.build(call.lab, revision, targets=targets, prefix=prefix)
    return 0


@cli.command(
    example="llama-bisect tokenize b9222 --repo conda-forge --model vocab:qwen2 --text Hello"
)
@click.argument("revision")
@shared.probing
def tokenize(revision: str, **options: Any) -> int:
    """Show one revision's tokens. Exits 1 if a case has none."""
    with _invoke(options) as call:
        result = call.result = api.tokenize(call.lab, revision, call.cases)
    return int(not all(seen.ok for seen in result.results))


@cli.command(
    example=r"""
    llama-bisect compare b7880 b8224 --repo conda-forge \
        --model vocab:qwen2 --text "a</s>"
    """
)
@click.argument("revisions", nargs=-1, required=True, metavar="REV REV...")
@click.option("--fail-if-different", is_flag=True, help="Exit 1 if any case differs, as for a CI.")
@shared.watching
@shared.expect
@shared.probing
def compare(revisions: tuple[str, ...], fail_if_different: bool, **options: Any) -> int:
    """Show revisions side by side, aligned on the text.

    REV+FILE.diff is a patched revision, and REV@cuda one on CUDA. Exits 1 if one cannot be built.
    """
    with _invoke(options) as call:
        result = call.result = api.compare(call.lab, revisions, call.cases)
    if fail_if_different and (
        result.differing or not result.columns[-1].probe.results[0].was_tried
    ):
        return 1
    return int(any(column.probe.results[0].outcome == "untestable" for column in result.columns))


@cli.command(example="llama-bisect timeline 0.2.11 0.2.20 --repo pypi --model vocab:llama-spm")
@click.argument("first")
@click.argument("last")
@click.option("--exhaustive", is_flag=True, help="Test every revision of the main line.")
@shared.watching
@shared.seed
@shared.probing
def timeline(first: str, last: str, exhaustive: bool, seed: int, **options: Any) -> int:
    """List every change of behaviour in a range.

    Without an input it uses the audit's corpus. Exits 1 if a change could not be pinned down.
    """
    with _invoke(options) as call:
        result = call.result = api.timeline(
            call.lab, first, last, call.cases, exhaustive=exhaustive, seed=seed
        )
    return int(result.status not in ("found", "no-change", "rounding"))


@cli.command(
    example=r"""
    llama-bisect audit 0.3.38 --repo pypi --model vocab:bert-bge \
        --reference google-bert/bert-base-uncased
    """
)
@click.argument("revision")
@click.option("--against", metavar="REV", help="Compare with this revision, not with a reference.")
@click.option(
    "--save",
    type=shared.FILE,
    multiple=True,
    callback=shared.case_file,
    help="Write the findings as FILE.jsonl, or as a FILE.inp and FILE.out pair.",
)
@shared.watching
@shared.seed
@shared.probing
def audit(revision: str, against: str | None, save: Path | None, seed: int, **options: Any) -> int:
    """Hunt for inputs that a revision gets wrong.

    Runs a built-in corpus and your inputs. Exits 1 on findings.
    """
    with _invoke(options) as call:
        result = call.result = api.audit(
            call.lab, revision, call.cases, against=against, seed=seed, save=save
        )
    return int(bool(result.findings))


def _parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())
    if not size:
        raise click.UsageError(f"{text!r} is not a size such as 500MB or 20GB")
    number, prefix, is_binary = size.groups()
    power = ["", "k", "m", "g", "t"].index(prefix)
    return int(float(number) * (1024 if is_binary else 1000) ** power)


@cli.command(example="llama-bisect cache limit 20GB")
@click.argument("action", type=click.Choice(["show", "limit", "clear"]), default="show")
@click.argument("size", required=False)
@shared.json_output
def cache(action: str, size: str | None, as_json: bool) -> int:
    """Show, limit and clear the cache.

    What a running command uses is never removed. LLAMA_BISECT_CACHE moves the cache.
    """
    from llama_build import Cache

    if (action == "limit") != bool(size):
        raise click.UsageError("a size goes with limit, and only with it: cache limit 20GB")
    with closing(Cache()) as store:
        if size:
            store.limit = _parse_size(size)
        freed = 0 if action == "show" else store.prune(store.limit if size else 0)
        usage = store.usage()
    total = sum(used for _, used in usage.values())
    if as_json:
        kinds = {kind: {"entries": count, "bytes": used} for kind, (count, used) in usage.items()}
        sizes = {"bytes": total, "limit": store.limit, "freed": freed}
        lines = [json.dumps({"format": 1, "path": str(store.root), **sizes, "kinds": kinds})]
    else:
        lines = [f"{store.root}: {total / 1e6:,.0f} MB of {store.limit / 1e6:,.0f} MB"]
        if freed:
            lines[0] += f" ({freed / 1e6:,.0f} MB freed)"
        for kind, (count, used) in usage.items():
            lines.append(f"  {kind:<13}{count:>6}{used / 1e6:>10,.1f} MB")
    with streams.printing():
        print(*lines, sep="\n")
    return 0
