"""The public names of `llama_bisect`."""

from llama_bisect.commands.audit import audit
from llama_bisect.commands.build import build, tokenizer
from llama_bisect.commands.compare import check, compare, tokenize
from llama_bisect.commands.run import run, timeline
from llama_bisect.inputs.cases import Case, process_escapes, read_cases, read_prompt, write_cases
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.ids import parse_ids
from llama_bisect.lab import Lab
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.reports.data import to_json
from llama_bisect.reports.pages import render
from llama_bisect.results import (
    Audit,
    Bisection,
    Change,
    Check,
    Column,
    Comparison,
    Effect,
    Finding,
    Interrupted,
    Status,
    Tokenization,
)
from llama_build import BuildError, HostError, InputError, Untestable

__all__ = [
    "Audit",
    "Bisection",
    "BuildError",
    "Case",
    "Change",
    "Check",
    "Column",
    "Command",
    "Comparison",
    "Effect",
    "Finding",
    "HostError",
    "InputError",
    "Interrupted",
    "Lab",
    "Observation",
    "Outcome",
    "Probe",
    "Status",
    "Tokenization",
    "Untestable",
    "audit",
    "build",
    "check",
    "compare",
    "parse_ids",
    "process_escapes",
    "read_cases",
    "read_prompt",
    "render",
    "run",
    "timeline",
    "to_json",
    "tokenize",
    "tokenizer",
    "write_cases",
]
