"""Where the user's conda, mamba or pixi would get conda-forge's packages."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rattler
import rattler.exceptions
import yaml

from llama_build.errors import InputError

_CHANNEL = "conda-forge"


def _rc_files() -> Iterator[Path]:
    """Yield the places of conda's and mamba's settings, those that override the others first.

    The source is "Searching for .condarc" in conda's manual, and libmamba's list.
    """
    yield from (Path(os.environ[name]) for name in ("MAMBARC", "CONDARC") if os.environ.get(name))
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    installation = os.environ.get("CONDA_EXE") and Path(os.environ["CONDA_EXE"]).parent.parent
    folders = [os.environ.get("CONDA_PREFIX"), Path.home(), Path.home() / ".conda"]
    folders += [Path.home() / ".mamba", Path(config, "mamba"), Path(config, "conda")]
    folders += [os.environ.get("MAMBA_ROOT_PREFIX"), installation]
    folders += [sys.base_prefix, "/var/lib/conda", "/etc/conda", "C:/ProgramData/conda"]
    for folder in filter(None, folders):
        yield from (Path(folder, name) for name in (".mambarc", "mambarc"))
        yield from sorted(Path(folder).glob("condarc.d/*.y*ml"), reverse=True)
        yield from (Path(folder, name) for name in (".condarc", "condarc"))


def _mirror_in(settings: dict[str, Any]) -> str | None:
    if mirrors := (settings.get("mirrored_channels") or {}).get(_CHANNEL):
        return str(mirrors[0])
    for channel in settings.get("channels") or ():
        if "://" in channel and channel.rstrip("/").endswith(f"/{_CHANNEL}"):
            return str(channel)
    server = (settings.get("custom_channels") or {}).get(_CHANNEL) or settings.get("channel_alias")
    return f"{server.rstrip('/')}/{_CHANNEL}" if server else None


def _conda_mirror(default: str) -> str | None:
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS") or os.environ.get("MAMBA_CHANNEL_ALIAS"):
        return _mirror_in({"channel_alias": alias})
    for path in filter(Path.is_file, _rc_files()):
        try:
            mirror = _mirror_in(yaml.safe_load(path.read_bytes()) or {})
            if mirror and mirror.rstrip("/") != default:  # Miniforge's own file names the default
                return os.path.expandvars(mirror)
        except (yaml.YAMLError, AttributeError, TypeError, LookupError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"cannot understand {path}: {cause}") from error
    return None


def channel_url() -> str:
    default = rattler.Channel(_CHANNEL).base_url.rstrip("/")
    if mirror := _conda_mirror(default):
        return mirror.rstrip("/")
    try:
        settings = rattler.Config.load_from_default_locations("pixi")
    except rattler.exceptions.ConfigError as error:
        raise InputError(f"cannot understand pixi's settings: {error}") from error
    for channel, mirrors in settings.mirrors.items():
        usable = [mirror for mirror in mirrors if not mirror.startswith(("oci:", "s3:", "gcs:"))]
        if usable and default.startswith(channel.rstrip("/")):
            return usable[0].rstrip("/") + default.removeprefix(channel.rstrip("/"))
    return default
