"""Split printed text into what a model generated, lines that say something, and the rest."""

import difflib
import math
import re
from collections.abc import Iterator, Sequence

from llama_bisect.aspects import Weight, shared_start
from llama_bisect.oracles.command.parts import Line, Part, Said
from llama_bisect.oracles.command.ties import Generations

_MOST_ASPECTS, _MOST_ALIGNED, _MOST_WEIGHED, _LONGEST_NAME = 100, 2000, 400, 40
_CONTROLS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[|/\\ -]\x08|\r(?=\n)")
_BANNER = re.compile(r"\A.*?^available commands:\n(?: .*?\n)*+\n*(?:> .*?\n\n)?", re.S | re.M)
_FAREWELL = re.compile(r"\n*\[ Prompt: .* t/s \]\n*|\s*(> (/exit)?\s*)*Exiting\.\.\.\s*\Z")
_END_OF_INPUT = re.compile(r"\s*(> )*EOF by user\s*\Z")
_LOG_LINE = re.compile(
    r"\d+\.\d\d\.\d{3}\.\d{3} [DIW] |(srv|slot|que) +[\w()]+:|built with |\.+$"
    r"|((llama|llm|ggml|gguf|common|clip|load|sched|graph)_\w+|print_info|system_info|load"
    r"|(main: )?build|version|register_(backend|device)|init_tokenizer) *[:=] "
    r"|(?i:date|server|content-length|keep-alive|etag): "
)
_TIMING = re.compile(
    r" *\d[\d.,]*(?: *± *[\d.]+)?(?= ?(?:[mµun]?s|secs?|seconds?|minutes?|(?:t|tok|tokens)/s"
    r"|tokens per second)\b)|\b\d\d?:\d\d:\d\d(?:\.\d+)?"
)
_MEASUREMENT = re.compile(r"\d\.\d+ ?(m?s|t/s|tokens per second)\b")
_BUILD = re.compile(r"\bb\d+-[\da-f]{7,}\b")
_NUMBER = re.compile(r"\S*\d\S*")
_NEW_LINES = Part("new lines", Weight.FORM, may_vary=True, each_step_counts=True, is_verbatim=True)
_DECIMAL = re.compile(r" *-?\d+\.\d+(?:e[-+]?\d+)?(?: *± *-?(?:[\d.]+|nan))?(?: ?%)?")


def as_on_a_screen(text: str) -> str:
    """Without colours and spinners."""
    return _CONTROLS.sub("", text)


def split_at_the_prompt(printed: str, prompt: str) -> tuple[str, str]:
    """What a program prints of its own, and the text from the prompt's echo on.

    The chat's banner and farewell are dropped, and so are lines of the log and timings.
    """
    printed = _END_OF_INPUT.sub("", _FAREWELL.sub("", printed))
    text, is_a_chat = _BANNER.subn("", printed)
    echo = 0 if is_a_chat else max(0, text.find(prompt.strip().partition("\n")[0][:_LONGEST_NAME]))
    start = text.rfind("\n", 0, echo) + 1
    first, *rest = text[start:].split("\n")
    kept = (line for line in rest if not (_LOG_LINE.match(line) or _MEASUREMENT.search(line)))
    return text[:start], "\n".join([first, *kept]).strip("\n")


def lines_of(text: str) -> list[str]:
    """Those that are not llama.cpp's log, with timings and the build's name masked."""
    lines = [line.rpartition("\r")[2] for line in text.removesuffix("\n").split("\n")]
    kept = (line for line in lines if text and not _LOG_LINE.match(line))
    return [_BUILD.sub("…", _TIMING.sub(" …", line)) for line in kept]


def _shape(line: str) -> str:
    return _NUMBER.sub("#", line)


def _likeness(old: str, new: str) -> float:
    one, other = (_shape(line[:200]) for line in (old, new))
    return difflib.SequenceMatcher(None, one, other, autojunk=False).ratio()


def _pairs(
    old: Sequence[str], new: Sequence[str], olds: range, news: range
) -> Iterator[tuple[int, int]]:
    """Pair lines that differ, the likest first. As many are paired as the shorter side has."""
    if not olds or not news:
        return
    if len(olds) * len(news) > _MOST_WEIGHED:
        yield from zip(olds, news, strict=False)
        return
    every = [(at, other) for at in olds for other in news]
    at, other = max(every, key=lambda pair: _likeness(old[pair[0]], new[pair[1]]))
    yield at, other
    yield from _pairs(old, new, range(olds.start, at), range(news.start, other))
    yield from _pairs(old, new, range(at + 1, olds.stop), range(other + 1, news.stop))


def _aligned(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each old line that is still there, changed or not, its place among the new ones."""
    same = shared_start(old, new)
    places = {at: at for at in range(same)}
    if max(len(old), len(new)) - same > _MOST_ALIGNED:  # difflib takes quadratic time
        return {at: at for at in range(min(len(old), len(new)))}
    matcher = difflib.SequenceMatcher(None, old[same:], new[same:], autojunk=False)
    for kind, *bounds in matcher.get_opcodes():
        start, stop, new_start, new_stop = (same + bound for bound in bounds)
        olds, news = range(start, stop), range(new_start, new_stop)
        places.update(zip(olds, news, strict=True) if kind == "equal" else ())
        places.update(_pairs(old, new, olds, news) if kind == "replace" else ())
    return places


def _number(text: str) -> float:
    return float(re.split("[±%]", text)[0]) / (100 if text.endswith("%") else 1)


def line_parts(
    lines: Sequence[str],
    baseline: Sequence[str],
    has_rounding: bool,
    generations: Generations | None,
) -> dict[Part, Said]:
    """A part for each of the baseline's lines, so that one can vary or change without the others.

    `has_rounding` says that the decimals in them come from a model.
    """
    places, parts = _aligned(baseline, lines), {}
    size = max(1, math.ceil(len(baseline) / _MOST_ASPECTS))
    for start in range(0, len(baseline), size):
        group = range(start, min(start + size, len(baseline)))
        text = "".join(f"{lines[places[at]]}\n" for at in group if at in places)
        numbers = list(map(_number, _DECIMAL.findall(text))) if has_rounding else []
        text = _DECIMAL.sub(" #", text) if numbers else text
        name = f"line {start + 1}" + f" to {group.stop}" * (len(group) > 1)
        name += f" ({baseline[start].strip()[:_LONGEST_NAME]})"
        said = Said(text.strip("\n"), [numbers] if numbers else [], generations)
        parts[Line(name, may_vary=True, is_verbatim=True)] = said
    paired = set(places.values())
    new = [_shape(line) for at, line in enumerate(lines) if at not in paired]
    return parts | {_NEW_LINES: Said(new, (), generations)}
