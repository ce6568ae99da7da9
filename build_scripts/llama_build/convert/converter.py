"""Convert one model, or only its vocabulary, with any revision's converter and `gguf-py`."""

import contextlib
import filecmp
import hashlib
import json
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.convert import launcher
from llama_build.convert.blame import Copies, blame_us, cause_of, way_on
from llama_build.convert.environment import Environment
from llama_build.convert.folders import ModelFolder, is_copied
from llama_build.convert.scripts import LLAMA_SCRIPT, Script, choose_script
from llama_build.convert.weights import Weights
from llama_build.errors import HostError, InputError, first_error
from llama_build.host import Host
from llama_build.process import Finished
from llama_build.progress import Progress
from llama_build.tree import File, Tree
from llama_build.workspace import Workspace

CONVERTER_FILES = re.compile(r"convert[^/]*\.py$|conversion/|gguf-py/(?!tests|examples).*\.py$")
_RECIPE = 3  # part of the key: raise it when this package would convert the same files otherwise
_IF_UNRECOGNISED = b"        if res is None:\n"
_TIMEOUT, _TIMEOUT_PER_GB = 900, 600  # a vocabulary takes seconds, and so does a gigabyte


@dataclass(frozen=True)
class Conversion:
    path: Path | None
    """The GGUF, or None if the conversion failed."""
    key: str
    """Equal keys mean equal bytes."""
    error: str
    note: str
    log: Path


def launch(environment: Environment, folder: ModelFolder, script: Path) -> list[str | Path]:
    trust = "trusted" if folder.trusted else "untrusted"
    return [environment.python, "-I", "-X", "utf8", launcher.__file__, trust, script]


def _is_given(path: str) -> bool:
    """A converter is given these files and no others, so they are all that it can depend on."""
    return bool(CONVERTER_FILES.match(path)) or path.startswith(("gguf-py/", "models/templates/"))


def _naming(tree: Tree, pre_tokenizer: str) -> Tree:
    """Converters from before April 2024 name no pre-tokenizer, and stay as they are."""
    forced = f'        res = "{pre_tokenizer}"\n'.encode() + _IF_UNRECOGNISED
    scripts = tree.read([path for path in tree.files if path.startswith("conver")])
    return tree.changed(
        {
            path: File.of(text.replace(_IF_UNRECOGNISED, forced, 1))
            for path, text in scripts
            if _IF_UNRECOGNISED in text
        }
    )


@dataclass(frozen=True)
class Converter:
    host: Host
    environment: Environment
    folder: ModelFolder
    weights: Weights | None = None
    """Without them, only the vocabulary is converted."""
    pre_tokenizer: str | None = None
    architecture: str | None = None
    """These two replace what the converter would find."""

    def __post_init__(self) -> None:
        for name in (self.pre_tokenizer, self.architecture):
            if name is not None and not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise InputError(f"{name!r} is not the name of a pre-tokenizer or an architecture")

    @property
    def has_changed(self) -> bool:
        return bool(self.weights and self.weights.has_changed)

    @property
    def _file_name(self) -> str:
        return "model.gguf" if self.weights else "vocab.gguf"

    def convert(self, tree: Tree) -> Conversion:
        tree = tree.only(_is_given)
        folder, cache = self.folder, self.host.cache
        # Only convert.py looks at the name of the folder's parent.
        names = folder.place if LLAMA_SCRIPT in tree.files else folder.place[-1:]
        key = digest(_RECIPE, tree.key, folder.key, names, folder.trusted, self.environment.key)
        if self.pre_tokenizer or self.architecture:
            key = digest(key, self.pre_tokenizer, self.architecture)
        if self.weights:
            key = digest(key, self.weights.key)
        make = partial(self._make, tree, names)
        entry = cache.ensure("conversions", key, make, growing=bool(self.weights))
        path = None if entry.facts["error"] else entry.path / self._file_name
        if path and not path.is_file():  # the cache does not check files of this size
            cache.discard(entry)
            return self.convert(tree)
        return Conversion(path, log=entry.path / "convert.log", **entry.facts)

    def _make(self, tree: Tree, names: tuple[str, ...], out: Path) -> dict[str, Any]:
        target = out / self._file_name
        script = choose_script(tree, self.folder, self.architecture or self.folder.architecture)
        if not script:
            (out / "convert.log").touch()
            return {"key": "", "error": "it has no converter", "note": ""}
        with Progress(f"Converting {self.folder.name}"), self.host.cache.temporary() as scratch:
            workspace = Workspace(scratch)
            workspace.sync(_naming(tree, self.pre_tokenizer) if self.pre_tokenizer else tree)
            model = shutil.copytree(self.folder.path, scratch.joinpath("models", *names))
            if self.weights:
                self.weights.link_into(model)
            if self.architecture:
                self._declare(model, self.architecture)
            done, note = self._run(workspace, script, model, target), script.note
            if refused := re.search(r"(\w+)ForMaskedLM\W* (is )?not supported", done.log):
                base = f"{refused[1]}Model"
                self._declare(model, base)
                note = f"converted as {base}: the converter lacks its masked-LM head"
                done = self._run(workspace, script, model, target)
        self.host.counts["conversions"] += 1
        (out / "convert.log").write_text(done.log, encoding="utf-8")
        if done.status or not target.is_file() or not target.stat().st_size:
            error = first_error(cause_of(done).replace(str(scratch), "")) + way_on(done)
            return {"key": "", "error": error, "note": note}
        if self.weights:
            self.weights.require_unchanged()
            return {"key": self._share(target), "error": "", "note": note}
        return {"key": hashlib.sha256(target.read_bytes()).hexdigest(), "error": "", "note": note}

    def _declare(self, model: Path, architecture: str) -> None:
        config = {**self.folder.read_json("config.json"), "architectures": [architecture]}
        (model / "config.json").write_text(json.dumps(config))

    def _share(self, target: Path) -> str:
        """Return a key for a large file. Most converters agree, so an equal one is kept once."""
        cache = self.host.cache
        for name in cache.keys("conversions"):
            earlier = cache.folder_of("conversions") / name / target.name
            facts = cache.peek("conversions", name)
            with contextlib.suppress(OSError):  # it has no such file, or there are no hard links
                if facts and facts["key"] and filecmp.cmp(earlier, target, shallow=False):
                    os.link(earlier, target.with_suffix(".link"))
                    target.with_suffix(".link").replace(target)
                    return str(facts["key"])
        return uuid.uuid4().hex

    def _run(self, workspace: Workspace, script: Script, model: Path, target: Path) -> Finished:
        command = launch(self.environment, self.folder, workspace.source / script.name)
        what = script.half_precision if self.weights else ("--vocab-only",)
        timeout = _TIMEOUT + _TIMEOUT_PER_GB * (self.weights.size if self.weights else 0) // 10**9
        done = self.host.runner.run(
            [*command, model, *script.arguments, *what, "--outfile", target],
            cwd=workspace.source,
            env=self.environment.variables(workspace.root),
            timeout=timeout,
        )
        if done.status == launcher.NEEDS_TRUST:
            raise self.folder.refusal()
        if done.timed_out:
            raise HostError(f"the converter did not finish in {timeout} s")
        copies: Copies = {
            workspace.source: _is_given,
            model: partial(is_copied, trusted=self.folder.trusted),
        }
        blame_us(done, copies, self.environment.is_users_own)
        return done
