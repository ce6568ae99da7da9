"""Results as JSON data. Keys are only ever added; docs/formats.md describes them."""

import math
from dataclasses import asdict
from typing import Any

from llama_bisect import aspects
from llama_bisect.effects import Effect
from llama_bisect.inputs.cases import Case, Kind, text_fields
from llama_bisect.observations import Departure, Observation, TensorError
from llama_bisect.oracles.output.logits import LOGITS, Inference
from llama_bisect.oracles.tokens.facts import PER_TOKEN, VOCABULARY_FACTS, differences
from llama_bisect.quoting import code_points
from llama_bisect.reference.client import OWN_ANSWER
from llama_bisect.results import (
    Audit,
    Bisection,
    Change,
    Check,
    Column,
    Comparison,
    Explanation,
    Finding,
    Result,
    Step,
    Tokenization,
)
from llama_build import Build

FORMAT = 1
Data = dict[str, Any]


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")


def _case(case: Case) -> Data:
    return {
        **text_fields(case.text),
        "add_special": case.add_special,
        "parse_special": case.parse_special,
        "form": case.kind,
    }


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _inference(inference: Inference) -> Data:
    taken = [step[0] for step in inference.steps]
    return {
        "agreement": inference.agreement,
        "divergence": _number(inference.divergence),
        "divergences": {path: _number(value) for path, value in inference.divergences.items()},
        "allowance": inference.allowance,
        "rounding": inference.rounding,
        "generated": _text(b"".join(token.piece for token in taken)),
        "generated_ids": [token.id for token in taken],
    }


def _observation(seen: Observation) -> Data:
    pieces = seen.pieces
    texts, exact = ({piece: show(piece) for piece in set(pieces)} for show in (_text, bytes.hex))
    data: Data = {
        "outcome": seen.outcome,
        "ids": list(seen.ids),
        "pieces": [texts[piece] for piece in pieces],
        "pieces_hex": [exact[piece] for piece in pieces],
        "decoded": _text(seen.values.get(aspects.PROMPT, seen.get(aspects.DECODED))),
        "detail": seen.detail,
        "signal": seen.signal,
        "decode_failure": seen.get(aspects.DECODE_FAILURE) or "",
    }
    if facts := seen.get(VOCABULARY_FACTS):
        data["vocabulary"] = {name: value for name, value in facts.items() if name not in PER_TOKEN}
    if own := seen.get(OWN_ANSWER):
        data["own_file_ids"] = list(own.ids)
    if log := seen.get(aspects.SERVER_LOG):
        data["log"] = log
    if numbers := [key for key in seen.aspects if isinstance(key, aspects.Number)]:
        data["readings"] = {key.name: seen.get(key) for key in numbers}
    if (status := seen.get(aspects.EXIT_STATUS)) is not None:
        data |= {"output": _text(seen.get(aspects.OUTPUT)), "exit_status": status}
    if inference := seen.get(LOGITS):
        data["inference"] = _inference(inference)
    return data


def _step(step: Step) -> Data:
    inference = step.seen and step.seen.get(LOGITS)
    return {
        "revision": step.revision,
        "behaviour": step.behaviour,
        "build": step.level,
        "summary": step.summary,
        "samples": list(step.samples),
        "divergence": inference and _number(inference.divergence),
    }


def _column(column: Column, results: bool = True) -> Data:
    return {
        "name": column.name,
        "revision": column.revision and column.revision.id,
        "upstream": (column.revision and column.revision.upstream) or None,
        "build": column.probe.level,
        "results": list(map(_observation, column.probe.results if results else ())),
    }


def _departure(found: Departure | None) -> Data:
    def tensor(error: TensorError) -> Data:
        return {**asdict(error), "error": _number(error.error), "path": found and found.path}

    if not found or not found.first:
        return {"tensor": None, "layers": []}
    return {"tensor": tensor(found.first), "layers": list(map(tensor, found.layers))}


def _explanation(found: Explanation) -> Data:
    hunks = [
        {"path": h.path, "line": None if h.start is None else h.start + 1, "diff": _text(h.diff)}
        for h in found.hunks
    ]
    return {
        **_case(found.case),
        "hunks": hunks,
        "total_hunks": found.total_hunks,
        "complete": found.complete,
        **_departure(found.departure),
    }


def _effect(effect: Effect) -> Data:
    return {**asdict(effect), "interval": effect.interval and list(map(_number, effect.interval))}


def _change(change: Change) -> Data:
    return {
        "revision": change.revision and change.revision.id,
        "previous": change.previous.id,
        "candidates": [candidate.id for candidate in change.candidates],
        "commits_between": change.commits_between,
        "side": change.side,
        "reconvert": change.reconvert,
        "commit": change.revision and asdict(change.revision),
        "build": change.level,
        "aspects": change.aspects,
        "weight": change.weight,
        "case": _case(change.case),
        "before": _observation(change.before),
        "after": _observation(change.after),
        "changed_cases": len(change.changed_cases),
        "vocabulary_changes": change.vocabulary_changes,
        "fact_changes": differences(change.before, change.after),
        "trend": change.trend,
        "explanation": change.explanation and _explanation(change.explanation),
        "confidence": change.confidence,
        "effects": list(map(_effect, change.effects)),
        "share": change.share,
    }


def _finding(finding: Finding) -> Data:
    return {
        **_case(finding.case),
        "ids": list(finding.seen.ids),
        "reference_ids": list(finding.expected.ids),
        "kind": finding.kind,
        "cause": finding.cause,
        "count": finding.count,
        "code_points": code_points(finding.case.text) if finding.case.kind == Kind.TEXT else "",
        "fact_changes": differences(finding.expected, finding.seen),
        "upstream_command": finding.upstream_command,
        "seen": _observation(finding.seen),
        "reference": _observation(finding.expected),
    }


def _body(result: Result) -> Data:
    if isinstance(result, Bisection):
        return {
            "status": result.status,
            "message": result.message,
            "changes": list(map(_change, result.changes)),
            "culprit": next(
                (i for i, change in enumerate(result.changes) if change is result.culprit), None
            ),
            "is_fix": result.is_fix,
            "effects": list(map(_effect, result.effects)),
            "endpoints": [_column(end, results=len(result.cases) == 1) for end in result.endpoints],
            "path": list(map(_step, result.path)),
            "command": result.command,
            "upstream_command": result.upstream_command,
        }
    if isinstance(result, Audit):
        return {
            "findings": list(map(_finding, result.findings)),
            "disputed": list(map(_finding, result.disputed)),
            "build": result.level,
            "cases": result.cases,
            "mismatches": result.mismatches,
            "unexplained": result.unexplained,
            "model": result.model,
            "commit": result.commit,
        }
    assert isinstance(result, Comparison)
    cases = list(map(_case, result.cases))
    if isinstance(result, Tokenization):
        reference = {"reference": _column(result.columns[0])} if len(result.columns) > 1 else {}
        return {**_column(result.columns[-1]), "cases": cases, **reference}
    own = (
        {"verdict": result.verdict}
        if isinstance(result, Check)
        else {"differing": result.differing}
    )
    return {**own, "columns": list(map(_column, result.columns)), "cases": cases}


def to_json(result: Result | Build) -> Data:
    """What `--json` prints."""
    if isinstance(result, Build):
        programs = sorted(map(str, result.programs))
        return {
            "format": FORMAT,
            "library": str(result.library),
            "prefix": str(result.prefix),
            "programs": programs,
            "log": str(result.log),
        }
    return {
        "format": FORMAT,
        **_body(result),
        "proven": result.proven,
        "notes": result.notes,
        "versions": result.versions,
        "stats": result.stats,
    }
