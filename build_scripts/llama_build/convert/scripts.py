"""Which of a tree's scripts converts a model, and with which arguments."""

import re
from dataclasses import dataclass

from llama_build.convert.folders import ModelFolder
from llama_build.tree import Tree

LLAMA_SCRIPT = "convert.py"
_GENERAL_SCRIPTS = ("convert_hf_to_gguf.py", "convert-hf-to-gguf.py")
_ONE_ARCHITECTURE_SCRIPT = re.compile(r"convert-\w+-hf-to-gguf\.py")
# convert.py names no architecture: it takes whatever it is given for a Llama.
_LLAMA_FAMILY = re.compile(r"llama|mistral|mixtral|aquila", re.IGNORECASE)
_LLAMA_CLASS = re.compile(r"^class LlamaModel\b.*?^(?=\S)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Script:
    name: str
    arguments: tuple[str, ...] = ()
    """What follows the model's folder on the command line."""

    @property
    def half_precision(self) -> tuple[str, ...]:
        """Asks for f16 weights, since a change of the default would pass for a fault."""
        return () if _ONE_ARCHITECTURE_SCRIPT.fullmatch(self.name) else ("--outtype", "f16")

    @property
    def note(self) -> str:
        if self.name in _GENERAL_SCRIPTS:
            return ""
        return f"converted with {' '.join((self.name, *self.arguments))}"


def choose_script(tree: Tree, folder: ModelFolder, architecture: str) -> Script | None:
    """The script that the tree has for this model, else the one whose refusal says most."""
    general = next((name for name in _GENERAL_SCRIPTS if name in tree.files), None)
    if general and _takes(_source(tree, general), folder, architecture):
        return Script(general)
    for name in sorted(filter(_ONE_ARCHITECTURE_SCRIPT.fullmatch, tree.files)):
        if architecture in _names_in(_source(tree, name)):
            return Script(name, ("1",))  # the type of the weights, which some of these require
    if LLAMA_SCRIPT in tree.files and _LLAMA_FAMILY.match(architecture):
        return Script(LLAMA_SCRIPT, _vocabulary_option(_source(tree, LLAMA_SCRIPT), folder))
    if general:
        return Script(general)
    return Script(LLAMA_SCRIPT) if LLAMA_SCRIPT in tree.files else None


def _source(tree: Tree, path: str) -> str:
    [(_, data)] = tree.read([path])
    return data.decode(errors="replace")


def _names_in(source: str) -> list[str]:
    return re.findall(r"[\"'](\w+)[\"']", source)


def _takes(general_source: str, folder: ModelFolder, architecture: str) -> bool:
    """The general script learnt Llama's SentencePiece vocabularies before its BPE ones."""
    if architecture not in _names_in(general_source):
        return False
    llama_class = _LLAMA_CLASS.search(general_source)
    if llama_class and _LLAMA_FAMILY.match(architecture):
        return "_set_vocab_gpt2" in llama_class[0] or _vocabulary_type(folder) != "bpe"
    return True


def _vocabulary_type(folder: ModelFolder) -> str:
    """The type of vocabulary, in convert.py's words."""
    if (folder.path / "tokenizer.model").is_file():
        return "spm"
    model = folder.read_json("tokenizer.json").get("model")
    return "hfft" if isinstance(model, dict) and model.get("byte_fallback") else "bpe"


def _vocabulary_option(source: str, folder: ModelFolder) -> tuple[str, ...]:
    option = re.search(r"[\"'](--vocab-?type)[\"']", source)
    kind = _vocabulary_type(folder)
    if option and kind != "spm" and kind in _names_in(source):
        return option[1], kind
    return ()
