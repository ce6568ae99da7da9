"""What can be watched. A new oracle is one folder, and one line in this table.

Nothing is imported until it is asked for, so that `--help` and the probes' children start quickly.
"""

ORACLES = {
    "tokens": "llama_bisect.oracles.tokens.oracle:TokenOracle",
    "vocab": "llama_bisect.oracles.tokens.oracle:VocabularyOracle",
    "template": "llama_bisect.oracles.template.oracle:TemplateOracle",
    "output": "llama_bisect.oracles.output.oracle:OutputOracle",
    "consistency": "llama_bisect.oracles.output.consistency:ConsistencyOracle",
    "command": "llama_bisect.oracles.command.oracle:CommandOracle",
    "person": "llama_bisect.oracles.command.asking:PersonOracle",
}
WATCHABLE = [name for name in ORACLES if name not in ("command", "person")]  # --exec, --ask
WORKLOADS = ("short", "long", "parallel", "reuse", "shift", "restore")
