"""Convert one model's vocabulary with any revision's converter and `gguf-py`."""

import hashlib
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.convert import launcher
from llama_build.convert.environment import Environment
from llama_build.convert.folders import ModelFolder
from llama_build.errors import HostError, blame_host, first_error
from llama_build.host import Host
from llama_build.process import Finished
from llama_build.tree import Tree
from llama_build.workspace import Workspace

logger = logging.getLogger(__name__)

CONVERTER_FILES = re.compile(r"convert[^/]*\.py$|conversion/|gguf-py/(?!tests|examples).*\.py$")
_SCRIPTS = ("convert_hf_to_gguf.py", "convert-hf-to-gguf.py", "convert.py")
_TIMEOUT = 900  # a vocabulary takes seconds


@dataclass(frozen=True)
class Conversion:
    path: Path | None
    """The GGUF, or None if the conversion failed."""
    key: str
    """A digest of its bytes."""
    error: str
    note: str
    log: Path


def launch(environment: Environment, folder: ModelFolder, script: Path) -> list[str | Path]:
    trust = "trusted" if folder.trusted else "untrusted"
    return [environment.python, "-I", launcher.__file__, trust, script]


@dataclass(frozen=True)
class Converter:
    host: Host
    environment: Environment
    folder: ModelFolder

    def convert(self, tree: Tree) -> Conversion:
        # The converter is given these files and no others, so they are all that it can depend on.
        tree = tree.only(
            lambda path: (
                CONVERTER_FILES.match(path) or path.startswith(("gguf-py/", "models/templates/"))
            )
        )
        key = digest(tree.key, self.folder.key, self.folder.trusted, self.environment.versions)
        entry = self.host.cache.ensure("conversions", key, lambda out: self._make(tree, out))
        path = None if entry.facts["error"] else entry.path / "vocab.gguf"
        return Conversion(path, log=entry.path / "convert.log", **entry.facts)

    def _make(self, tree: Tree, out: Path) -> dict[str, Any]:
        target = out / "vocab.gguf"
        script = next((name for name in _SCRIPTS if name in tree.files), None)
        if not script:
            (out / "convert.log").touch()
            return {"key": "", "error": "it has no converter", "note": ""}
        logger.info("Converting %s", self.folder.name)
        with self.host.cache.temporary() as scratch:
            workspace = Workspace(scratch)
            workspace.sync(tree)
            model = shutil.copytree(self.folder.path, scratch / "model")
            done, note = self._run(workspace, script, model, target), ""
            if refused := re.search(r"(\w+)ForMaskedLM\W* (is )?not supported", done.log):
                config = {
                    **self.folder.read_json("config.json"),
                    "architectures": [f"{refused[1]}Model"],
                }
                (model / "config.json").write_text(json.dumps(config))
                note = f"converted as {refused[1]}Model: the converter lacks its masked-LM head"
                done = self._run(workspace, script, model, target)
        self.host.counts["conversions"] += 1
        (out / "convert.log").write_text(done.log)
        if done.status or not target.is_file() or not target.stat().st_size:
            error = first_error(done.log.strip().rpartition("\n")[2]).replace(str(scratch), "")
            return {"key": "", "error": error, "note": note}
        return {"key": hashlib.sha256(target.read_bytes()).hexdigest(), "error": "", "note": note}

    def _run(self, workspace: Workspace, script: str, model: Path, target: Path) -> Finished:
        command = launch(self.environment, self.folder, workspace.source / script)
        done = self.host.runner.run(
            [*command, model, "--vocab-only", "--outfile", target],
            cwd=workspace.source,
            env=self.environment.variables(workspace.root),
            timeout=_TIMEOUT,
        )
        if done.status == launcher.NEEDS_TRUST:
            raise self.folder.refusal()
        if done.timed_out:
            raise HostError(f"the converter did not finish in {_TIMEOUT} s")
        blame_host("the converter", done.status, done.log)
        missing = re.search(r"No module named '(?!gguf|conver)(\w+).*\s*\Z", done.log)
        if done.status and missing:
            raise HostError(
                f"this conversion needs the Python package {missing[1]}"
                + ", which we leave out" * (missing[1] == "torch")
                + "; --converter-python names an environment that has it"
            )
        return done
