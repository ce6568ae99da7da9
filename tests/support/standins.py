"""Git histories of a stand-in for llama.cpp, which builds in a fraction of a second."""

import os
import shutil
import sysconfig
import venv
from pathlib import Path

import gguf

from llama_build.system.files import VENV_PYTHON
from support.command import cli
from support.repos import Repo

FOLDER = Path(__file__).with_name("standin")
VOCAB = "src/llama-vocab.cpp"
TEXT, IDS = "ab", [97, 98]
SHIFTED = [98, 99]
BREAK = (VOCAB, "extern int base;", "extern broken int base;")
CONVERTER = "convert_hf_to_gguf.py"
_CONVERTER = """\
import os, struct, sys
base = 0
{code}
strings = [struct.pack("<Q", len(text)) + text for text in (b"general.name", b"base=%d" % base)]
with open(sys.argv[-1], "wb") as file:
    file.write(struct.pack("<4sIQQ", b"GGUF", 3, 0, 1) + struct.pack("<I", 8).join(strings))
"""
_REGISTRY = """
#include <stdlib.h>
const char * mark = "ggml_vulkan: ";
extern "C" {
size_t ggml_backend_reg_count() { return 1; }
const void * ggml_backend_reg_get(size_t) { return mark; }
const char * ggml_backend_reg_name(const void *) { return "Vulkan"; }
size_t ggml_backend_reg_dev_count(const void *) { return atoi(getenv("DEVICES")); }
const void * ggml_backend_reg_dev_get(const void *, size_t) { return mark; }
const char * ggml_backend_dev_description(const void *) { return "Some GPU"; }
}
"""


def tokenizing(code):
    """An edit that runs `code` before each text. It sees `text`, and can change `shift`."""
    return VOCAB, "    // tokenizing\n", f"    // tokenizing\n    {code}\n"


def loading(code):
    """An edit, outside the tokenizer's files, that runs `code` when a model has been read."""
    return "src/llama.cpp", "    // loaded\n", f"    // loaded\n    {code}\n"


def cmake(code):
    """An edit that runs `code` before the library is declared."""
    return "CMakeLists.txt", "add_library(llama ", f"{code}\nadd_library(llama "


def add_unit(name, code):
    """The edits that add a file to the library."""
    listed = f"target_sources(llama PRIVATE src/{name}.cpp)\n"
    return (f"src/{name}.cpp", None, code), ("CMakeLists.txt", None, listed)


def add_vulkan():
    """The edits that add ggml's registry, with as many devices as the variable DEVICES says."""
    listed = "if(GGML_VULKAN)\ntarget_sources(llama PRIVATE vulkan.cpp)\nendif()\n"
    option = cmake('option(GGML_VULKAN "" OFF)')
    return ("vulkan.cpp", None, _REGISTRY), option, ("CMakeLists.txt", None, listed)


def converter(code="pass"):
    """An edit that adds a converter. It runs `code`, which can change the model's `base`."""
    return CONVERTER, None, _CONVERTER.format(code=code)


FAULT = tokenizing("shift += 1;")
CRASH = tokenizing("abort();")
OUTSIDE_FAULT = loading("base += 2;")
_IS_EOG = "bool llama_vocab_is_eog(const struct llama_vocab * vocab, llama_token token)"
STOPS = [
    ("include/llama.h", "int32_t llama_tokenize(", f"{_IS_EOG};\nint32_t llama_tokenize("),
    (VOCAB, None, f"{_IS_EOG} {{ return token == 2; }}\n"),
]
NEVER_STOPS = (VOCAB, "return token == 2;", "return false;")


def files():
    paths = sorted(path for path in FOLDER.rglob("*") if path.is_file())
    return {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in paths}


def write_python(folder):
    """A Python with our packages and an empty transformers, which takes no time to import."""
    venv.create(folder, symlinks=os.name == "posix")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    texts = {
        "ours.pth": sysconfig.get_path("purelib"),
        "transformers-5.dist-info/METADATA": "Name: transformers\nVersion: 5\n",
        "transformers/__init__.py": "AutoConfig = AutoTokenizer = None",
        "transformers/dynamic_module_utils.py": "",
        "transformers/models/gpt2/tokenization_gpt2.py": "bytes_to_unicode = None",
    }
    for name, text in texts.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    return folder / VENV_PYTHON


def write_model(path, base=0, numbers=None):
    """A GGUF whose ids start from `base`, with `numbers` as further metadata."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(f"base={base}")
    for key, number in (numbers or {}).items():
        writer.add_uint16(key, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class StandIn(Repo):
    """A repository in `folder`, with a model beside it."""

    def __init__(self, folder):
        shutil.copytree(FOLDER, folder / "llama.cpp")
        super().__init__(folder / "llama.cpp")
        self.model = write_model(folder / "model.gguf")
        self.input = ("--model", self.model, "--text", TEXT)

    def undo(self, commit):
        self.git("revert", "--no-edit", commit)
        return self.git("rev-parse", "HEAD")

    def ends(self, good=None, bad="master"):
        return "--repo", self, "--good", good or self.base, "--bad", bad

    def bisect(self, *more, good=None, bad="master", **env):
        return cli("run", *self.ends(good, bad), *self.input, "--json", *more, **env)

    def bisect_command(self, line, *more, good=None, bad="master", **env):
        return cli("run", *self.ends(good, bad), "--exec", line, "--json", *more, **env)

    def tokenize(self, *more, revision="master", **env):
        return cli("tokenize", revision, "--repo", self, *self.input, "--json", *more, **env)
