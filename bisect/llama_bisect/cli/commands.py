"""The commands. Each returns its exit status, and imports the API only when it runs."""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

import llama_bisect as api
from llama_bisect.cli import streams
from llama_bisect.cli.help import Group
from llama_bisect.cli.options import BUILDING, COMMANDS, PROBING, WATCHING, takes

if TYPE_CHECKING:
    from llama_bisect.cli.invocation import R

_CHECK_STATUS = {"good": 0, "bad": 1, "skip": 125}
_DIAGNOSIS = r"""
    llama-bisect diagnose --good b6191 --bad b9222 \
        "llama-server -m model.gguf --jinja" --request chat.json
"""
_FIRST_BISECT = r"""
    llama-bisect run --repo pypi --good 0.2.0 --bad 0.2.18 \
        --model vocab:llama-spm --text "The quick brown fox"
"""


def _pop(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def _invoke(options: dict[str, Any], work: "Callable[[api.Lab, list[api.Case]], R]") -> "R":
    from llama_bisect.cli.invocation import invoke

    return invoke(options, work)


def _ask(question: str, choices: Sequence[str]) -> str:
    from llama_bisect.cli.progress import ask

    return ask(question, choices)


@click.group(
    cls=Group,
    example=_DIAGNOSIS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="llama-bisect")
def cli() -> None:
    """Find the llama.cpp commit that made your model worse, or slower.

    Start with diagnose. Use run if you know the symptom.
    """


def _is_a_report(word: str) -> bool:
    return os.path.isfile(word) or bool(re.fullmatch(r"\S+\.(md|txt)", word))


@takes(
    "--good --bad --repo --prebuilt --line --allow --model --request --as-written --backend",
    "--explain --report --json --quiet",
    good="A revision that is right: a build number, a commit, or a pasted version.",
    bad="A revision that is wrong.",
    repo="conda-forge, a clone or a git URL. Default: the llama.cpp clone you are in, else"
    " upstream's binaries.",
    model="In place of the line's: a file, user/repo:QUANT, a URL, or vocab:NAME.",
    request="What to send the server: a request's JSON, curl lines, or a recording. Default:"
    " built-in ones.",
)
@takes("--workload --repeat --budget --jobs --timeout", is_rare=True)
@takes("--cuda-arch --cuda-version -D --patch", is_rare=True)
@cli.command(example=_DIAGNOSIS + "    llama-bisect diagnose report.md")
@click.argument("subject", metavar="LINE|REPORT")
def diagnose(subject: str, good: str | None, bad: str | None, **options: Any) -> int:
    """Find the stage and the commit at which a command line got worse.

    It takes a line of llama.cpp's, or a file with upstream's bug form. Exits 0 when it names one
    commit, 1 when it cannot, 2 on wrong use, 3 when this machine failed.
    """
    names = "request", "allow", "workloads", "as_written", "explain", "budget", "prebuilt", "repeat"
    how, line = _pop(options, *names), options.pop("own_line")
    if _is_a_report(subject):
        how |= {"report": subject, "ask": _ask if sys.stdin.isatty() else None}
    elif line or how["allow"]:
        raise click.UsageError("--line and --allow go with a report, and its file is not there")
    line = line if "report" in how else subject
    result = _invoke(options, lambda lab, _: api.diagnose(lab, good, bad, line, **how))
    return int(result.status != "found")


@takes("--good --bad --expect --prebuilt --explain --budget", WATCHING)
@takes(COMMANDS, "--ask --record --metric --repeat --max-runs")
@cli.command(example=_FIRST_BISECT)
def run(good: str | None, bad: str, **options: Any) -> int:
    """Find the first bad commit for a symptom that you know.

    A revision is anything that git resolves, a build number, a date, or a merged pull request as
    pr/10864. REV@vulkan names a backend too.

    Exits 0 when it names one, 1 when it cannot, 2 on wrong use, 3 when this machine failed.
    """
    how = _pop(options, "explain", "budget", "prebuilt", "metric", "repeat", "max_runs")
    result = _invoke(options, lambda lab, cases: api.run(lab, good, bad, cases, **how))
    return int(result.status != "found")


@takes("--expect", WATCHING, COMMANDS)
@cli.command(
    example=r"""
    git bisect start master b5649
    git bisect run llama-bisect check --model model.gguf --text Hello --good b5649
    """
)
@click.option("--good", metavar="REV", help="A revision that is right.")
def check(good: str | None, **options: Any) -> int:
    """Judge the work tree, for `git bisect run`.

    Exits 0 if it is good, 1 if bad, 125 if it cannot be tested, and 128 or more otherwise.
    """
    options["repo"] = options["repo"] or "."
    result = _invoke(options, lambda lab, cases: api.check(lab, cases, good=good))
    return _CHECK_STATUS[result.verdict]


@takes("--target --prefix", BUILDING)
@cli.command(example="llama-bisect build b9222 --target llama-cli --prefix b9222")
@click.argument("revision")
@click.option("--full", is_flag=True, hidden=True)  # harmless: this build is always full
def build(revision: str, targets: tuple[str, ...], prefix: str | None, **options: Any) -> int:
    """Make or download a full build, and print where the library is."""
    _invoke(options, lambda lab, _: api.build(lab, revision, targets=targets, prefix=prefix))
    return 0


@takes(PROBING)
@cli.command(
    example="llama-bisect tokenize b9222 --repo conda-forge --model vocab:qwen2 --text Hello"
)
@click.argument("revision")
def tokenize(revision: str, **options: Any) -> int:
    """Show one revision's tokens. Exits 1 if a case has none."""
    result = _invoke(options, lambda lab, cases: api.tokenize(lab, revision, cases))
    return int(not all(seen.ok for seen in result.results))


@takes("--fail-if-different --expect", WATCHING, COMMANDS)
@cli.command(
    example=r"""
    llama-bisect compare b7880 b8224 --repo conda-forge \
        --model vocab:qwen2 --text "a</s>"
    """
)
@click.argument("revisions", nargs=-1, required=True, metavar="REV REV...")
def compare(revisions: tuple[str, ...], fail_if_different: bool, **options: Any) -> int:
    """Show revisions side by side, aligned on the text.

    REV+FILE.diff is a patched revision, REV@cuda one on CUDA, "REV -fa off" one with its own flags,
    and ./FOLDER a build of your own. Exits 1 if one cannot be built.
    """
    result = _invoke(options, lambda lab, cases: api.compare(lab, revisions, cases))
    if fail_if_different and (result.differing or not result.was_compared):
        return 1
    return int(any(it.probe.results[0].outcome == "untestable" for it in result.columns))


@takes("--exhaustive --seed", WATCHING, COMMANDS)
@cli.command(example="llama-bisect timeline 0.2.11 0.2.20 --repo pypi --model vocab:llama-spm")
@click.argument("first")
@click.argument("last")
def timeline(first: str, last: str, **options: Any) -> int:
    """List every change of behaviour in a range.

    Without an input it uses the audit's corpus. Exits 1 if a change could not be pinned down.
    """
    how = _pop(options, "exhaustive", "seed")
    result = _invoke(options, lambda lab, cases: api.timeline(lab, first, last, cases, **how))
    return int(result.status not in ("found", "no-change", "rounding"))


@takes("--against --save --seed", WATCHING)
@cli.command(
    example=r"""
    llama-bisect audit 0.3.38 --repo pypi --model vocab:bert-bge \
        --reference google-bert/bert-base-uncased
    """
)
@click.argument("revision")
def audit(revision: str, **options: Any) -> int:
    """Hunt for inputs that a revision gets wrong.

    Runs a built-in corpus and your inputs. Exits 1 on findings.
    """
    how = _pop(options, "against", "seed", "save")
    result = _invoke(options, lambda lab, cases: api.audit(lab, revision, cases, **how))
    return int(bool(result.findings))


@takes(BUILDING)
@cli.command(example="llama-bisect replay operation.npz b8646 b9222@vulkan --repo conda-forge")
@click.argument("file", type=click.Path(dir_okay=False))
@click.argument("revisions", nargs=-1, required=True, metavar="REV...")
def replay(file: str, revisions: tuple[str, ...], **options: Any) -> int:
    """Compute the operation that --explain saved, with no model.

    Exits 0 if every revision computes it as the culprit's parent did, and else 1.
    """
    result = _invoke(options, lambda lab, _: api.replay(lab, file, revisions))
    return int(any(each.like != "before" for each in result.revisions))


def _parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())
    if not size:
        raise click.UsageError(f"{text!r} is not a size such as 500MB or 20GB")
    number, prefix, is_binary = size.groups()
    power = ["", "k", "m", "g", "t"].index(prefix)
    return int(float(number) * (1024 if is_binary else 1000) ** power)


@takes("--json")
@cli.command(example="llama-bisect cache limit 20GB")
@click.argument("action", type=click.Choice(["show", "limit", "clear"]), default="show")
@click.argument("size", required=False)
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
