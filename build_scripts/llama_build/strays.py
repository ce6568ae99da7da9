"""Keep the plug-ins of another llama.cpp out of a command that runs in the user's folder."""

from pathlib import Path

from llama_bindings.linking import plug_ins_in
from llama_build.errors import InputError


def refuse_stray_plug_ins() -> None:
    """ggml searches the current folder for backends, and no setting stops it."""
    if strays := plug_ins_in(Path.cwd()):
        raise InputError(
            f"every revision would load {strays[0].name} from the current folder, as if it were its"
            " own: run this from a folder without ggml's libraries"
        )
