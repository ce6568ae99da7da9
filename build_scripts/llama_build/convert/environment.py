"""The Python environment in which converters and reference tokenizers run."""

import json
import logging
import os
import shutil
import sys
import threading
import venv
from functools import cached_property
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, first_error
from llama_build.host import Host
from llama_build.progress import Progress
from llama_build.system.files import HAS_LINKS, SYSTEM, VENV_PYTHON

logger = logging.getLogger(__name__)

# No torch and no mistral_common: most conversions only import them (see launcher.py).
_PACKAGES = ("transformers>=5,<6", "sentencepiece", "protobuf", "tiktoken", "jinja2", "requests")
_TORCH_SIZE = "6 GB, since its usual build brings CUDA" if SYSTEM == "linux" else "1 GB"
_REPORTED = (
    "torch",
    "numpy",
    "protobuf",
    "sentencepiece",
    "tiktoken",
    "tokenizers",
    "transformers",
)
_LIST_INSTALLED = """
import importlib.metadata, json, platform
found = {str(d.metadata["Name"]).lower(): d.version for d in importlib.metadata.distributions()}
print(json.dumps({**found, "python": platform.python_version()}))
"""


class Environment:
    """The user's own interpreter, or one that is set up in the cache on first use."""

    def __init__(self, host: Host, python: str | Path | None = None, torch: bool = False) -> None:
        """Only converting weights needs `torch`."""
        self._host, self._torch = host, torch
        self._packages = (*_PACKAGES, "torch") if torch else _PACKAGES
        self._own = python and shutil.which(python)
        self._lock = threading.Lock()
        if python and not self._own:
            raise InputError(f"{python} is not a Python interpreter")

    @property
    def is_users_own(self) -> bool:
        return bool(self._own)

    @property
    def python(self) -> Path:
        with self._lock:
            return Path(self._own).absolute() if self._own else self._managed

    @cached_property
    def _managed(self) -> Path:
        key = digest(self._packages, sys.version, sys.base_prefix)
        # With torch it is too large to be checked at each run.
        entry = self._host.cache.ensure("environments", key, self._install, growing=self._torch)
        return entry.path / VENV_PYTHON

    def _install(self, folder: Path) -> None:
        if self._torch:
            logger.warning(
                "Setting up Python with torch, to convert weights (once, about %s);"
                " --converter-python names one of your own",
                _TORCH_SIZE,
            )
        else:
            logger.info("Setting up Python for converters and references (once, about 300 MB)")
        venv.create(folder, symlinks=HAS_LINKS)
        python = folder / VENV_PYTHON
        steps = (["ensurepip"], ["pip", "install", "--no-input", "--no-compile", *self._packages])
        for step in steps:
            with Progress(f"Running {step[0]}"):
                done = self._host.runner.run([python, "-I", "-m", *step])
            if done.status:
                raise HostError(
                    f"cannot set up the converter's Python ({first_error(done.log)});"
                    " --converter-python names one of your own"
                )

    @cached_property
    def _installed(self) -> dict[str, str]:
        done = self._host.runner.run([self.python, "-I", "-c", _LIST_INSTALLED])
        if done.status or b'"transformers"' not in done.output:
            raise InputError(f"{self.python} needs transformers, sentencepiece and protobuf")
        if self._torch and b'"torch"' not in done.output:
            raise InputError(f"{self.python} needs torch to convert weights")
        return dict(json.loads(done.output.splitlines()[-1]))

    @property
    def versions(self) -> str:
        """Of the packages that are likeliest to change a result."""
        installed = self._installed
        return ", ".join(f"{name} {installed[name]}" for name in _REPORTED if name in installed)

    @property
    def key(self) -> str:
        """A digest of the versions of Python and of all its packages."""
        return digest(sorted(self._installed.items()), self.is_users_own)

    @staticmethod
    def variables(scratch: Path) -> dict[str, str]:
        """Keep a child off the network, and away from code that the hub's cache may hold."""
        return {
            "HF_HOME": str(scratch / "hub"),
            "HF_HUB_CACHE": str(scratch / "hub"),
            "HF_MODULES_CACHE": str(scratch / "modules"),
            "HF_HUB_OFFLINE": "1",
            "TOKENIZERS_PARALLELISM": os.environ.get("TOKENIZERS_PARALLELISM", "false"),
            "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        }
