"""Results as JSON data. Keys are only ever added; docs/formats.md describes them."""

import math
from dataclasses import asdict
from typing import Any

# `from llama_bisect import` would load the whole API, which imports this module.
import llama_bisect.aspects as aspects
import llama_bisect.results as results
from llama_bisect.inputs.cases import Case, Kind, text_fields
from llama_bisect.observations import Departure, Observation, TensorError
from llama_bisect.oracles.output.logits import LOGITS, Inference
from llama_bisect.oracles.output.operations.findings import Finding, Operations
from llama_bisect.oracles.tokens.facts import PER_TOKEN, VOCABULARY_FACTS, differences
from llama_bisect.quoting import code_points
from llama_bisect.reference.client import OWN_ANSWER
from llama_bisect.results import Effect
from llama_build import Build

FORMAT = 1
Data = dict[str, Any]


def _copied(source: object, names: str) -> Data:
    """Take the attributes whose names and values are already those of the JSON."""
    return {name: getattr(source, name) for name in names.split()}


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")


def _case(case: Case) -> Data:
    flags = _copied(case, "add_special parse_special")
    workload = {"workload": case.workload, "architecture": case.model and case.model.architecture}
    return {
        **text_fields(case.text),
        **flags,
        "form": case.kind,
        **(workload if case.workload else {}),
    }


def _number(value: float) -> float | None:
    """Turn infinity, which JSON lacks, into null."""
    return value if math.isfinite(value) else None


def _tensor(error: TensorError, path: str) -> Data:
    return {**asdict(error), "error": _number(error.error), "path": path}


def _operation(finding: Finding) -> Data:
    return {
        **_tensor(finding.tensor, finding.path),
        "statement": finding.statement(),
        "layers": list(finding.layers),
        "parameters": {name: [old, new] for name, old, new in finding.changes},
    }


def _operations(found: Operations) -> Data:
    return {"compared": found.compared, "findings": list(map(_operation, found.findings))}


def _inference(inference: Inference) -> Data:
    taken = [step[0] for step in inference.steps]
    return {
        **_copied(inference, "agreement allowance rounding"),
        "divergence": _number(inference.divergence),
        "divergences": {path: _number(value) for path, value in inference.divergences.items()},
        "generated": _text(b"".join(token.piece for token in taken)),
        "generated_ids": [token.id for token in taken],
        "operations": inference.operations and _operations(inference.operations),
    }


def _observation(seen: Observation) -> Data:
    pieces = seen.pieces
    texts, exact = ({piece: show(piece) for piece in set(pieces)} for show in (_text, bytes.hex))
    data: Data = {
        **_copied(seen, "outcome detail signal"),
        "ids": list(seen.ids),
        "pieces": [texts[piece] for piece in pieces],
        "pieces_hex": [exact[piece] for piece in pieces],
        "decoded": _text(seen.values.get(aspects.PROMPT, seen.get(aspects.DECODED))),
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


def _step(step: results.Step) -> Data:
    inference = step.seen and step.seen.get(LOGITS)
    return {
        **_copied(step, "revision behaviour summary"),
        "build": step.level,
        "samples": list(step.samples),
        "divergence": inference and _number(inference.divergence),
    }


def _column(column: results.Column, with_results: bool = True) -> Data:
    return {
        "name": column.name,
        "revision": column.revision and column.revision.id,
        "upstream": (column.revision and column.revision.upstream) or None,
        "build": column.probe.level,
        "results": list(map(_observation, column.probe.results if with_results else ())),
    }


def _departure(found: Departure | None) -> Data:
    if not found or not found.first:
        return {"tensor": None, "layers": [], "saved_operation": None}
    return {
        "tensor": _tensor(found.first, found.path),
        "layers": [_tensor(last, found.path) for last in found.layers],
        "saved_operation": found.saved and str(found.saved),
    }


def _explanation(found: results.Explanation) -> Data:
    hunks = [
        {"path": h.path, "line": None if h.start is None else h.start + 1, "diff": _text(h.diff)}
        for h in found.hunks
    ]
    copied = _copied(found, "total_hunks complete needs line cured_by")
    return {**_case(found.case), "hunks": hunks, **copied, **_departure(found.departure)}


def _effect(effect: Effect) -> Data:
    return {**asdict(effect), "interval": effect.interval and list(map(_number, effect.interval))}


def _change(change: results.Change) -> Data:
    return {
        "revision": change.revision and change.revision.id,
        "previous": change.previous.id,
        "candidates": [candidate.id for candidate in change.candidates],
        **_copied(change, "commits_between in_the_range side reconvert aspects weight stage"),
        **_copied(change, "vocabulary_changes trend confidence share"),
        "commit": change.revision and asdict(change.revision),
        "build": change.level,
        "case": _case(change.case),
        "before": _observation(change.before),
        "after": _observation(change.after),
        "changed_cases": len(change.changed_cases),
        "fact_changes": differences(change.before, change.after),
        "explanation": change.explanation and _explanation(change.explanation),
        "effects": list(map(_effect, change.effects)),
    }


def _finding(finding: results.Finding) -> Data:
    return {
        **_case(finding.case),
        "ids": list(finding.seen.ids),
        "reference_ids": list(finding.expected.ids),
        **_copied(finding, "kind cause count upstream_command"),
        "code_points": code_points(finding.case.text) if finding.case.kind == Kind.TEXT else "",
        "fact_changes": differences(finding.expected, finding.seen),
        "seen": _observation(finding.seen),
        "reference": _observation(finding.expected),
    }


def _replayed(each: results.Replayed) -> Data:
    errors = {name: it and _number(it) for name, it in _copied(each, "before after").items()}
    return {**_copied(each, "name like failure"), **errors}


def _body(result: results.Result) -> Data:
    if isinstance(result, results.Bisection):
        culprits = (i for i, change in enumerate(result.changes) if change is result.culprit)
        return {
            **_copied(result, "status message is_fix command upstream_command"),
            "changes": list(map(_change, result.changes)),
            "culprit": next(culprits, None),
            "effects": list(map(_effect, result.effects)),
            "stages": list(map(asdict, result.stages)),
            "endpoints": [_column(end, len(result.cases) == 1) for end in result.endpoints],
            "path": list(map(_step, result.path)),
        }
    if isinstance(result, results.Audit):
        return {
            "findings": list(map(_finding, result.findings)),
            "disputed": list(map(_finding, result.disputed)),
            "build": result.level,
            **_copied(result, "cases mismatches unexplained model commit"),
        }
    if isinstance(result, results.Replay):
        return {"finding": result.finding, "revisions": list(map(_replayed, result.revisions))}
    assert isinstance(result, results.Comparison)
    cases, columns = list(map(_case, result.cases)), list(map(_column, result.columns))
    if isinstance(result, results.Tokenization):
        reference = {"reference": columns[0]} if len(columns) > 1 else {}
        return {**columns[-1], "cases": cases, **reference}
    answer = _copied(result, "verdict" if isinstance(result, results.Check) else "differing")
    return {**answer, "columns": columns, "cases": cases}


def to_json(result: results.Result | Build) -> Data:
    """Return what `--json` prints."""
    if isinstance(result, Build):
        paths = {name: str(path) for name, path in _copied(result, "library prefix log").items()}
        return {"format": FORMAT, **paths, "programs": sorted(map(str, result.programs))}
    return {"format": FORMAT, **_body(result), **_copied(result, "proven notes versions stats")}
