"""Choose the units of a lean build. A miss costs time only: the probe moves up a level."""

import re

from llama_build import upstream
from llama_build.native.options import Use
from llama_build.native.plan import Unit
from llama_build.tree import Tree

_NAME_OF_A_MODEL = re.compile(r"\b(?:llama_model|llm_build|llm)_(\w+)")


def reached(units: list[Unit], tree: Tree, architecture: str, use: Use) -> list[Unit]:
    """In CMake's order, which is that of their static initialisers."""
    chosen = set(_choose(units, tree, architecture, use))
    return [unit for unit in units if unit in chosen]


def _choose(units: list[Unit], tree: Tree, architecture: str, use: Use) -> list[Unit]:
    models = [unit for unit in units if "/models/" in unit.path]
    own = [unit for unit in models if upstream.architecture_file(architecture).match(unit.path)]
    core = [unit for unit in units if unit not in models]
    if use != Use.INFERENCE:
        return own + [unit for unit in core if upstream.LEAN_UNIT.fullmatch(unit.stem)]

    named = set(_NAME_OF_A_MODEL.findall(_code_of(own, tree)))
    own += [unit for unit in models if _identifier(unit) in named and unit not in own]
    unneeded = [upstream.NOT_FOR_INFERENCE]
    if own and not upstream.USES_RARE_MEMORY.search(_code_of(own, tree)):
        unneeded.append(upstream.RARE_MEMORY)
    return own + [unit for unit in core if not any(it.fullmatch(unit.stem) for it in unneeded)]


def _identifier(unit: Unit) -> str:
    return unit.stem.replace("-", "_")


def _code_of(models: list[Unit], tree: Tree) -> str:
    """Their files, and their classes in the header, where one can borrow another's graph."""
    paths = tree.files.keys() & {upstream.MODELS_HEADER, *(unit.path for unit in models)}
    texts = {path: text.decode(errors="replace") for path, text in tree.read(paths)}
    header = texts.pop(upstream.MODELS_HEADER, "")
    parts = list(texts.values())
    for unit in models:
        parts += re.findall(rf"(?ms)^struct llama_model_{_identifier(unit)}\b.*?^}}", header)
    return "\n".join(parts)
