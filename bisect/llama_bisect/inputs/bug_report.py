"""Read upstream's bug form: the versions, the backend, the model, the line and the requests."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from packaging.version import Version

from llama_bisect.inputs.files import StrPath, read_text, split_at_objects
from llama_bisect.inputs.pasted_line import with_own_programs
from llama_bisect.inputs.program_line import MODEL_FLAGS
from llama_bisect.inputs.shell_line import Call, calls_in, joined
from llama_build import InputError, backends, products, upstream
from llama_build.sources.spellings import printed_version

_LIMIT = 1 << 20  # GitHub allows 65,536 characters
_LONGEST_LINE, _LONGEST_START, _LONGEST_COMMAND = 2000, 400, 20_000
_MOST_CALLS, _MOST_NAMED = 100, 8
_NAMES_A_PROGRAM = re.compile(
    r"^(?=.*(llama[- ][a-z-]{1,30}|\bmain|\bserver)(\.exe)?[\"']? +(-|[\\^`]$|diagnose|run))",
    re.MULTILINE,
)
_HEADING = re.compile(
    r"^(?:#{1,4} *|\*\*)?(Name and Version|Operating systems?|GGML backends?|Hardware|Models?"
    r"|Which llama\.cpp modules.*?|Command line|Problem description.*?|What happened\?"
    r"|First Bad Commit|Relevant log output)(?:\*\*)? *$",
    re.MULTILINE | re.IGNORECASE,
)
_UNSEEN = re.compile(r"<!--.{0,2000}?-->|\x1b\[[\d;]*m", re.DOTALL)  # comments and colours
_STATEMENT = re.compile(r"\b(?:version|build) *[:=]? .*|\bb\d+-[\da-f]{7,}\b")
_VERSION = re.compile(
    r"(?<![^\W_])[bB](?P<build>\d{3,5})(?![^\W_])"
    r"|(?i:\b(?:version|build|release|tag)s?)[ :#`*]*(?P<number>\d{4,5})\b"
    r"|(?<![\w#/.=-])(?P<bare>\d{4,5})(?=[`*]* (?:is|was|works?|worked|fails?|crash\w*)\b)"
    r"|(?:(?<![\w./=-])|(?<=/commit/))(?P<commit>(?=[\da-f]*[a-f])(?=[\da-f]*\d)[\da-f]{7,40})\b"
)
# Other programs have such versions too, so one counts only in a clause that names none of those.
_RELEASE = re.compile(r"(?<![^\W_])v[0-4]\.\d+\.\d+\b(?!-dev|\.\d)")
_OTHER_PROGRAM = re.compile(
    r"(?i)ollama|local-?ai|python|node|studio|kobold|ui\b|swap|driver|mesa|sdk|vllm|transformers"
    r"|(?<!-)(cuda|rocm|vulkan)|gguf|ggml\b(?!-org)"
)
# In a log, such a number is a slot's or a task's.
_BARE = re.compile(r"(?<!build )(?<!version )\b\d+(?= (is|was)\b)")
_BETWEEN = re.compile(r"\b[Bb]etween [`*]*(b\d{3,5})[`*]* and [`*]*(b\d{3,5})")
_CLAUSE = re.compile(r"[;,\n]|(?<!\.[kK])\.(?:\s|$)|\b(?:but|while|whereas|and)\b|->|→")
_BAD = re.compile(
    r"(?i)(\bnot|n't|\bno longer|\bstopped|\bnever)\W+(\w+ )?(o\.?k|work|good|fine)"
    r"|\bonly works|\bworks only"
    r"|\b(before|until|prior to|since|older than|earlier than)\W+(build |version |commit )?\w*\d"
)
_GOOD = re.compile(
    r"(?i)\b(good|work(s|ed|ing)|fine|faster|o\.?k(ay)?|correct(ly)?)\b"
    r"|\b(revert\w*|downgrad\w*|roll\w* back)\b"
    r"|\b(not|n't|no|never)\W+(\w+ ){0,2}(crash|happen|occur|fail|issue|problem|affect|reproduc)"
)
_ALSO_BAD = re.compile(r"(?i)\b(bad|broke|fail|crash|regress|slow|garbage|gibberish|after|start)")
_HUB_MODEL = re.compile(
    r"(?:huggingface|hf)\.co/(?P<repo>\w[\w-]*/\w[\w.-]*)(?:/(?:blob|resolve)/\w+/(?:[\w.-]+/)*"
    r"(?P<file>[\w.-]+)\.gguf)?|(?<![\w/.-])(?P<name>\w[\w-]*/\w[\w.-]*(?i:gguf)(?::[\w.-]+)?)(?![\w/])"
)
_PROGRAM = re.compile(
    r"""(?:\w+=\S+ +)*(?:"[^"\n]*[/\\]|'[^'\n]*[/\\]|[^\s`>]*[/\\])?"""
    r"""(?:llama-[a-z-]+|llama +[a-z-]+|main|server)(?:\.exe)?["']? +-"""
)


@dataclass(frozen=True)
class BugReport:
    """Each is empty if the text does not tell it. Nothing here has been checked."""

    good: str = ""
    bad: str = ""
    backend: str = ""
    model: str = ""
    """The name on the hub that the form's own field gives."""
    line: str = ""
    requests: str = ""
    """JSON, or curl lines."""
    others: tuple[str, ...] = ()
    """The builds that it names besides, of which one may be good."""


def _sections(text: str) -> dict[str, str]:
    """Each by its title's first word. What stands under no title counts as the problem."""
    first, *rest = _HEADING.split(text)
    sections = {"problem": first}
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        key = title.split()[0].lower().replace("what", "problem").rstrip("s")
        sections[key] = f"{sections.get(key, '')}\n{body}"
    return sections


def _with_plain_versions(line: str) -> str:
    """What a program has printed becomes its build, or else its commit."""
    if (found := _STATEMENT.search(line)) and (stated := printed_version(found[0])):
        rest = re.sub(r"^[^)]*\)|^b\d+-\w+", "", found[0])
        return f"{line[: found.start()]}{stated.tag or stated.commit}{rest}{line[found.end() :]}"
    return line


def _as_two_clauses(between: re.Match[str]) -> str:
    older, newer = sorted(between.groups(), key=upstream.number_of)
    return f",{older} is good, {newer} is bad,"


def _mentions(text: str) -> Iterator[tuple[str, str]]:
    """Each version, with `good`, `bad` or nothing for what its clause says of it."""
    lines = (_with_plain_versions(line[:_LONGEST_LINE]) for line in text.splitlines())
    text = re.sub(r": *\n[\s`]*", ": ", "\n".join(lines))
    for clause in _CLAUSE.split(_BETWEEN.sub(_as_two_clauses, text)):
        verdicts = [("bad", _BAD), ("good", _GOOD), ("bad", _ALSO_BAD)]
        verdict = next((word for word, pattern in verdicts if pattern.search(clause)), "")
        found = list(_VERSION.finditer(clause))
        builds = [f"b{int(it[it.lastgroup or 0])}" for it in found if not it["commit"]]
        releases = [] if _OTHER_PROGRAM.search(clause) else _RELEASE.findall(clause)
        for version in builds or releases or [it["commit"] for it in found]:
            yield version, verdict


def _is_a_build(version: str) -> bool:
    return bool(re.fullmatch(r"b\d{3,5}", version))


def _newest(versions: list[str]) -> str:
    if builds := list(filter(_is_a_build, versions)):
        return max(builds, key=upstream.number_of)
    return max(filter(_RELEASE.fullmatch, versions), key=Version, default="".join(versions[:1]))


def _ends(sections: dict[str, str]) -> tuple[str, str]:
    named, first_bad, told = (
        list(_mentions(sections.get(key, ""))) for key in ("name", "first", "problem")
    )
    goods = [version for version, verdict in (*named, *first_bad, *told) if verdict == "good"]
    own = [version for version, _ in named if version not in goods]
    blamed = [version for version, _ in first_bad if version not in goods]
    others = [version for version, verdict in told if verdict == "bad" and version not in goods]
    logged = [version for version, _ in _mentions(_BARE.sub("", sections.get("relevant", "")))]
    bad = _newest(own + blamed) or _newest(others) or _newest([*filter(_is_a_build, logged)][:1])
    if _is_a_build(bad):
        limit = upstream.number_of(bad)
        goods = [it for it in goods if not _is_a_build(it) or upstream.number_of(it) < limit]
    if not goods and len(blamed) == 1:  # the search will tell if that is wrong
        [first] = blamed
        goods = [f"b{upstream.number_of(first) - 1}" if _is_a_build(first) else f"{first}^"]
    return _newest(goods), bad


def _backend(text: str) -> str:
    words = re.findall(r"[a-z]+", text.lower().replace("rocm", "hip"))
    named = [word for word in words if word in backends.NAMES]
    return next((name for name in named if name != "cpu"), "".join(named[:1]))


def _model(text: str) -> str:
    if not (found := _HUB_MODEL.search(text)):
        return ""
    return found["name"] or ":".join(filter(None, [found["repo"].rstrip("."), found["file"]]))


def _passages(text: str) -> Iterator[str]:
    """Each block of code whole, and of the rest each span of code and each line."""
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    for at, part in enumerate(re.split(r"(?m)^ *(?:```|~~~)[^`\n]*$", text)):
        part = re.sub(r"(?<![\\^`\n])\n[ \t]*(?=--?[a-z])", " ", part)  # continued with no mark
        if at % 2:
            yield part
        else:
            part = re.sub(r"(?<![^\s(])`+([^`\n]+)`+(?!\n +-)", r"\n\1\n", part)
            yield from re.split(r"(?<![\\^`])\n", part)


def _calls(sections: dict[str, str]) -> Iterator[tuple[str, Call]]:
    keys = ("command", "problem", "name", "model", "relevant")
    passages = (passage for key in keys for passage in _passages(sections.get(key, "")))
    starts = ((it, found.start()) for it in passages for found in _NAMES_A_PROGRAM.finditer(it))
    for passage, start in islice(starts, _MOST_CALLS):
        text = joined(passage[start : start + _LONGEST_COMMAND])
        first = text[:_LONGEST_START].partition("\n")[0]
        if re.search(r"llama-bisect (diagnose|run) ", first):
            raise InputError("this report has a command of llama-bisect's: run that one")
        if found := _PROGRAM.search(first):
            line = with_own_programs(text[found.start() :])
            for call in calls_in(line)[:1]:
                yield line[: call.step.words[-1].end], call


def _line(sections: dict[str, str], has_requests: bool) -> str:
    """The first call that names a model. For requests, a server's goes before all others."""

    def rank(found: tuple[str, Call]) -> tuple[bool, bool]:
        call = found[1]
        return has_requests and call.name != "llama-server", not call.find(*MODEL_FLAGS)

    runs = [it for it in _calls(sections) if not it[1].find("--version", "-h", "--help")]
    return min(runs, key=rank)[0] if runs else ""


def _requests(sections: dict[str, str]) -> str:
    text = "\n".join(sections.get(key, "") for key in ("command", "problem"))
    blocks = re.findall(r"(?ms)^ *(?:```|~~~)[^\n]*\n(.*?)^ *(?:```|~~~)", text)
    for block in [*blocks, *re.findall(r"`(curl [^`\n]+)`", text), *re.split(r"\n\s*\n", text)]:
        if curl := re.search(r"(?m)^[ $>%#]*(curl(\.exe)? .*(?s:.*))", block):
            return re.sub(r"(?m)^\$ ", "", curl[1])
    for part in split_at_objects(text):
        is_a_request = isinstance(part, dict) and part.keys() & {"messages", "prompt", "input"}
        if is_a_request and "timings" not in part:
            with contextlib.suppress(ValueError):
                return json.dumps(part, allow_nan=False)
    return ""


def read_report(path: StrPath) -> BugReport:
    text = re.sub(r"\r\n?", "\n", read_text(path, _LIMIT)).replace("\u00a0", " ")
    sections = _sections(_UNSEEN.sub("", text))
    backend = _backend(sections.get("ggml", "")) or _backend(sections.get("name", ""))
    (good, bad), requests = _ends(sections), _requests(sections)
    told = "\n".join(sections.get(key, "") for key in ("name", "first", "problem"))
    others = sorted({it for it, _ in _mentions(told) if _is_a_build(it)} - {good, bad})
    if not bad and (releases := sorted(products.releases_in(told), key=lambda it: it.order)):
        *others, bad = (f"{it.name}@{it.version}" for it in releases)
    model, line = _model(sections.get("model", "")), _line(sections, bool(requests))
    return BugReport(good, bad, backend, model, line, requests, tuple(others[:_MOST_NAMED]))
