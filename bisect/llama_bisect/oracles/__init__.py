"""What can be watched. A new oracle is one module, and one line in this table."""

from llama_bisect.oracles.base import Oracle
from llama_bisect.oracles.command.oracle import CommandOracle
from llama_bisect.oracles.output.oracle import OutputOracle
from llama_bisect.oracles.template.oracle import TemplateOracle
from llama_bisect.oracles.tokens.oracle import TokenOracle
from llama_bisect.oracles.vocabulary import VocabularyOracle
from llama_bisect.resources import Resources
from llama_bisect.settings import Settings
from llama_build import InputError

__all__ = ["ORACLES", "Oracle", "oracle_for"]

ORACLES: dict[str, type[Oracle]] = {
    CommandOracle.name: CommandOracle,
    OutputOracle.name: OutputOracle,
    TemplateOracle.name: TemplateOracle,
    TokenOracle.name: TokenOracle,
    VocabularyOracle.name: VocabularyOracle,
}


def oracle_for(resources: Resources) -> Oracle:
    """The first that the settings ask for."""
    settings = resources.settings
    for kind in ORACLES.values():
        if kind.is_asked_for(settings):
            _refuse_unused(settings, kind)
            return kind(resources)
    choices = ", ".join(name for name in ORACLES if name != CommandOracle.name)
    raise InputError(f"cannot watch {settings.watch!r}: choose from {choices}")


def _refuse_unused(settings: Settings, kind: type[Oracle]) -> None:
    if kind is CommandOracle and settings.watch != TokenOracle.name:
        raise InputError("give --exec or --watch, not both")
    if kind is not OutputOracle and (settings.params or settings.tolerance is not None):
        raise InputError("--param and --tolerance go with --watch output")
