"""Describe the interface of whichever llama-bisect is imported.

To pin a release, check it out, put it on PYTHONPATH and run, from this tests/ folder,
`python -m support.interface released/COMMIT`.
"""

import enum
import importlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import llama_bisect
from llama_bisect import Case, write_cases
from support.command import cli
from support.standins import BREAK, FAULT, StandIn

PACKAGES = ("llama_bisect", "llama_bindings", "llama_build")
CASES = [
    Case(" Việt\r\n".encode(), (101798, 319), False, False),
    Case(b"\xe6\xad\0", (), False, False),
]
LOOSE_CASE = Case(b"no ids, and no flags")


def parameters(function):
    """Each parameter as `name`, `name=default`, with `*` before one that must be named."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return []
    words = []
    for parameter in found:
        word = parameter.name
        if parameter.kind == parameter.KEYWORD_ONLY:
            word = f"*{word}"
        if parameter.default is not parameter.empty:
            word += f"={parameter.default!r}"
        words.append(word)
    return words


def _members(cls):
    if issubclass(cls, enum.Enum):
        return {f"{member.name}={member.value}": [] for member in cls}
    members = {}
    if issubclass(cls, BaseException):  # programs catch errors by their bases
        members = {f"is {base.__name__}": [] for base in cls.__mro__[1:]}
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") and not hasattr(BaseException, name):
            members[name] = parameters(member) if callable(member) else []
    return members


def python_names():
    """Every public function, class and member, with its parameters."""
    names = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            takes_arguments = callable(thing) and not isinstance(thing, enum.EnumType)
            names[path] = parameters(thing) if takes_arguments else []
            if inspect.isclass(thing):
                names |= {f"{path}.{member}": words for member, words in _members(thing).items()}
    return names


def documented(names, manual):
    """Those that the page on Python shows in code, and a class's arguments if it shows a call."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    shown = {}
    for name, arguments in names.items():
        _, thing, *member = name.split(".", 2)
        words = [thing, *(part.removeprefix("is ").partition("=")[0] for part in member)]
        is_a_base = bool(member) and member[0].startswith("is ")
        if all(re.search(rf"\b{word}\b", code) for word in words[: 1 if is_a_base else 2]):
            is_called = re.search(rf"\b{words[-1]}\(", code)
            if is_called or not (member and arguments):  # a method's name may be a common word
                shown[name] = arguments if is_called else []
    return shown


def flags():
    """Each command's flags and arguments, with what they take, as the help would put it."""
    from llama_bisect.cli.commands import cli as group

    found = {}
    for name, command in group.commands.items():
        for option in command.params:
            takes = "nothing" if getattr(option, "is_flag", False) else "a value"
            for spelling in (*option.opts, *option.secondary_opts):
                found[f"{name} {spelling}"] = {
                    "takes": takes,
                    "choices": list(getattr(option.type, "choices", ())),
                    "repeats": option.multiple or option.nargs < 0,
                    "required": option.required,
                }
    return found


def key_paths(data, prefix=""):
    """Each path to a value in JSON data, with the value's type unless it is null."""
    if isinstance(data, dict):
        return {path for key in data for path in key_paths(data[key], f"{prefix}.{key}")} | {prefix}
    if isinstance(data, list):
        return {path for item in data for path in key_paths(item, f"{prefix}[]")} | {prefix}
    kind = "number" if type(data) in (int, float) else type(data).__name__
    return {prefix} if data is None else {prefix, f"{prefix}: {kind}"}


def invocations(folder):
    """The exit status and the JSON keys of each command, in each way that it can end."""
    repo = StandIn(folder)
    repo.commit("Fault", FAULT)
    repo.git("checkout", "-qb", "broken")
    repo.commit("Break", BREAK)
    repo.git("checkout", "-q", "master")
    given, good = ("--repo", repo, *repo.input), repo.base
    commands = {
        "run, found": ("run", *repo.ends(), *repo.input, "--explain"),
        "run, never right": ("run", *repo.ends(), *repo.input, "--expect", "1 2 3"),
        "run, a command": ("run", *repo.ends(), "--exec", "llama-tokenize ab"),
        "run, wrong use": ("run", *repo.ends(bad="nowhere"), *repo.input),
        "run, our failure": ("run", *repo.ends(), *repo.input, "-D", "CMAKE_CXX_COMPILER=none"),
        "timeline": ("timeline", good, "master", *given),
        "tokenize": ("tokenize", good, *given),
        "tokenize, no tokens": ("tokenize", "broken", *given),
        "compare": ("compare", good, "master", *given),
        "compare, no build": ("compare", good, "broken", *given),
        "check, good": ("check", *given, "--good", "master"),
        "check, bad": ("check", *given, "--good", good),
        "check, skip": ("check", *given, "--expect", "1 2", "-D", "CMAKE_CXX_FLAGS=-Dshift="),
        "check, wrong use": ("check", *given),
        "audit": ("audit", "master", "--against", good, *given),
        "build": ("build", good, "--repo", repo, "--target", "llama-tokenize"),
        "build, no build": ("build", "broken", "--repo", repo),
    }
    found = {}
    for name, arguments in commands.items():
        done = cli(*arguments, "--json")
        keys = key_paths(done.json) if done.out else ()
        found[name] = {"status": done.status, "keys": sorted(keys)}
    done = cli("cache", "--json", LLAMA_BISECT_CACHE=folder / "empty")
    return found | {"cache": {"status": done.status, "keys": sorted(key_paths(done.json))}}


def pin(target):
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        manual = Path(llama_bisect.__file__).parents[2] / "docs/python.md"
        names = documented(python_names(), manual.read_text(encoding="utf-8"))
        parts = {"python": names, "flags": flags(), "commands": invocations(Path(folder))}
    for name, part in parts.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_cases(target / "cases.jsonl", [*CASES, LOOSE_CASE])
    write_cases(target / "cases.inp", CASES)


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
