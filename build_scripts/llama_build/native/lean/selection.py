"""Choose the units and functions of a lean build. A miss costs time only: it traps by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from llama_build import upstream
from llama_build.native.lean import functions
from llama_build.native.lean.instances import instances
from llama_build.native.lean.plan import Plan, Unit
from llama_build.native.options import Scope, Use
from llama_build.tree import File, Tree

_NAME_OF_A_MODEL = re.compile(r"\b(?:llama_model|llm_build|llm)_(\w+)")


@dataclass(frozen=True)
class Selection:
    units: list[Unit]
    """They are in CMake's order, which is that of their static initialisers."""
    tree: Tree
    """The tree, with the pruned units' files."""

    def with_unit(self, unit: Unit, text: str) -> "Selection":
        tree = self.tree.changed({unit.path: File.of(text.encode())})
        return Selection([*self.units, unit], tree)


def runs_a_model(reached: Iterable[str]) -> bool:
    """Whether these symbols, which a command has reached, show that it does more than tokenize."""
    return any(upstream.RUNS_A_MODEL.search(functions.name_in_source(each)) for each in reached)


def use_for(scope: Scope, plan: Plan) -> Use:
    runs_one = scope.is_for_a_command and (plan.chats or runs_a_model(scope.reached))
    return Use.INFERENCE if runs_one else scope.use


def select(plan: Plan, tree: Tree, scope: Scope) -> Selection:
    """`tree` has the plan's generated files."""
    units = plan.single_units
    library = [unit for unit in units if unit.is_library]
    chosen = set(_of_the_library(library, tree, scope.architecture, scope.use))
    chosen.update(unit for unit in units if unit.target in plan.mains)
    chosen.difference_update(unit for unit in units if plan.is_only_shaders(unit))
    if plan.chats:
        chosen.update(filter(_is_for_a_chat, units))
    names = set(map(functions.name_in_source, scope.reached))
    texts = _texts(tree, units if names else chosen)
    for unit in units:
        if any(functions.defines(texts.get(unit.path, ""), name) for name in names):
            chosen.add(unit)

    is_unwanted = _unwanted_functions(scope.use, names, plan.chats)
    selected, files = [], {}
    for unit in filter(chosen.__contains__, units):
        is_whole = unit.is_cuda or not unit.is_library or unit.path in scope.reached
        if unit.path in texts and not is_whole:
            text = functions.prune(texts[unit.path], is_unwanted)
            if text != texts[unit.path]:
                path = PurePosixPath(unit.path)
                unit = replace(unit, pruned=str(path.with_suffix(f".pruned{path.suffix}")))
                files[unit.pruned] = File.of(f'#line 1 "{path}"\n{text}'.encode("latin-1"))
        selected.append(unit)
    for unit, file in instances(library, tree, scope.reached).items():
        selected.append(unit)
        files[unit.pruned] = file
    return Selection(selected, tree.changed(files))


def _is_for_a_chat(unit: Unit) -> bool:
    if unit.is_library:
        return bool(upstream.LIBRARY_FOR_A_CHAT.fullmatch(unit.stem))
    return not upstream.NOT_FOR_A_CHAT.match(unit.path)


def _unwanted_functions(use: Use, reached: Iterable[str], chats: bool) -> Callable[[str], bool]:
    unlikely = upstream.RARELY_CALLED if use == Use.INFERENCE else upstream.NOT_CALLED_FOR_TOKENS
    wanted = set(map(upstream.family_of, reached))

    def is_unwanted(name: str) -> bool:
        if chats and upstream.FITTING.fullmatch(name):
            return False
        return bool(unlikely.fullmatch(name)) and upstream.family_of(name) not in wanted

    return is_unwanted


def _texts(tree: Tree, units: Iterable[Unit]) -> dict[str, str]:
    paths = (tree.files.keys() - tree.links.keys()) & {unit.path for unit in units}
    return {path: data.decode("latin-1") for path, data in tree.read(paths)}


def _of_the_library(units: list[Unit], tree: Tree, architecture: str, use: Use) -> list[Unit]:
    models = [unit for unit in units if "/models/" in unit.path]
    own = [unit for unit in models if upstream.architecture_file(architecture).match(unit.path)]
    core = [unit for unit in units if unit not in models]
    if use != Use.INFERENCE:
        return own + [unit for unit in core if upstream.LEAN_UNIT.fullmatch(unit.stem)]

    core = [unit for unit in core if not unit.is_cuda or upstream.CUDA_UNIT.fullmatch(unit.stem)]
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
