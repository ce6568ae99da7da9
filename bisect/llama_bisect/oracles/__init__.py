"""What can be watched. A new oracle is one module, and one line in this table."""

from llama_bisect.oracles.base import Oracle
from llama_bisect.oracles.command.oracle import CommandOracle
from llama_bisect.oracles.tokens.oracle import TokenOracle
from llama_bisect.resources import Resources

__all__ = ["ORACLES", "Oracle", "oracle_for"]

ORACLES: dict[str, type[Oracle]] = {
    CommandOracle.name: CommandOracle,
    TokenOracle.name: TokenOracle,
}


def oracle_for(resources: Resources) -> Oracle:
    """The first that the settings ask for."""
    chosen = next(kind for kind in ORACLES.values() if kind.is_asked_for(resources.settings))
    return chosen(resources)
