"""The public names of `llama_bisect`."""

from llama_bisect.commands.audit import audit as audit
from llama_bisect.commands.build import build as build, model as model, tokenizer as tokenizer
from llama_bisect.commands.compare import check as check, compare as compare, tokenize as tokenize
from llama_bisect.commands.diagnose import diagnose as diagnose
from llama_bisect.commands.replay import replay as replay
from llama_bisect.commands.run import run as run, timeline as timeline
from llama_bisect.inputs.cases import (
    Case as Case,
    process_escapes as process_escapes,
    read_cases as read_cases,
    read_prompt as read_prompt,
    write_cases as write_cases,
)
from llama_bisect.inputs.command import Command as Command
from llama_bisect.inputs.ids import parse_ids as parse_ids
from llama_bisect.lab import Lab as Lab
from llama_bisect.observations import Observation as Observation, Outcome as Outcome, Probe as Probe
from llama_bisect.reports.data import to_json as to_json
from llama_bisect.reports.pages import render as render
from llama_bisect.results import (
    Audit as Audit,
    Bisection as Bisection,
    Change as Change,
    Check as Check,
    Column as Column,
    Comparison as Comparison,
    Effect as Effect,
    Finding as Finding,
    Interrupted as Interrupted,
    Replay as Replay,
    Stage as Stage,
    Status as Status,
    Tokenization as Tokenization,
)
from llama_build import (
    BuildError as BuildError,
    HostError as HostError,
    InputError as InputError,
    Untestable as Untestable,
)
