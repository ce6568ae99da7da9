"""A random model's keys and shapes, how a library's complaints complete them, and its file."""

import math
import re
import zlib
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_bisect.oracles.output.making.keys import HEAD, OFTEN_NEEDED, RECURRENT, Keys, value_for
from llama_bisect.oracles.output.tasks import ONLY_EMBEDS

Shape = tuple[int, ...]

_SPECIAL = ["<unk>", "<s>", "</s>"]
_LETTERS = ["▁", *"abcdefghijklmnopqrstuvwxyz.,"]
_TOKENS = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS]
_TYPES = [2, 3, 3, *[6] * 256, *[1] * len(_LETTERS)]
_MOST_TENSORS, _MOST_NUMBERS = 1000, 32 << 20
_CONVERTERS = {"f32": float, "u32": int, "bool": bool}


@dataclass(frozen=True)
class Refusal:
    """Why a recipe came to nothing."""

    reason: str
    tensors: int = 0
    """The more it had by then, the more the reason tells."""


@dataclass
class Recipe:
    architecture: str
    keys: Keys = field(default_factory=dict)
    tensors: dict[str, Shape] = field(default_factory=dict)
    """The shapes are in numpy's order."""
    embeds: bool = False
    offered: tuple[str, ...] = OFTEN_NEEDED

    def heed(self, complaint: str) -> bool:
        """Change what a library has refused the file for. False if that is past mending."""
        own = re.escape(self.architecture) + r"\.([\w.]+)"
        if key := re.search(rf"key not found in model: {own}", complaint):
            self.keys.setdefault(key[1], value_for(key[1]))
            if key[1].endswith("kv_lora_rank"):  # latent attention rotates only a part of a head
                self.keys.setdefault("rope.dimension_count", HEAD // 2)
            if "array key" in complaint:
                self._retype(key[1], "arr")
        elif key := re.search(rf"{own} has wrong type \w+ but expected type (\w+)", complaint):
            self._retype(key[1], key[2])
        elif key := re.search(rf"{own} has wrong array length; expected (\d+)", complaint):
            values = self.keys[key[1]]
            self.keys[key[1]] = [values[at % len(values)] for at in range(int(key[2]))]
        elif tensor := re.search(r"'(.+)' has wrong shape; expected (.+?), got", complaint):
            self.tensors[tensor[1]] = tuple(map(int, tensor[2].split(",")))[::-1]
        elif tensor := re.search(r"missing tensor '(.+)'|tensor '(.+)' not found", complaint):
            name = tensor[1] or tensor[2]
            self.tensors.setdefault(name, self._guess(name))
        else:
            return False
        is_possible = all(extent > 0 for shape in self.tensors.values() for extent in shape)
        is_small = sum(map(math.prod, self.tensors.values())) <= _MOST_NUMBERS
        return is_possible and is_small and len(self.tensors) <= _MOST_TENSORS

    def with_fused_attention(self) -> "Recipe":
        """A library may ask for the three separate matrices although it cannot use them."""
        layers = range(self.keys["block_count"])
        return replace(self, tensors={f"blk.{at}.attn_qkv.weight": (1,) for at in layers})

    def _retype(self, key: str, kind: str) -> None:
        value = self.keys[key]
        if kind == "arr" and not isinstance(value, list):
            # There is an entry for each layer. A pattern's number was its period.
            layers = range(self.keys["block_count"])
            self.keys[key] = [(at + 1) % value if "pattern" in key else value for at in layers]
        elif kind in _CONVERTERS:
            self.keys[key] = _CONVERTERS[kind](max(value) if isinstance(value, list) else value)

    def _guess(self, name: str) -> Shape:
        """A right guess saves a load."""
        role = re.sub(r"\d+", "", name)
        alike = (shape for it, shape in self.tensors.items() if re.sub(r"\d+", "", it) == role)
        return next(alike, (self.keys["embedding_length"],))

    @property
    def layers(self) -> list[str]:
        """The starts of their tensors' names."""
        starts = (re.match(r".*blk\.\d+\.", name) for name in self.tensors)
        return sorted({start[0] for start in starts if start})

    @property
    def lacks_its_recurrent_layers(self) -> bool:
        wants_some = any(map(RECURRENT.search, self.keys))
        return wants_some and not any(map(RECURRENT.search, self.tensors))

    def write(self, path: Path, with_values: bool) -> None:
        """Without values the weights are zeros, which take no time and no disk."""
        import gguf
        import numpy as np

        path.unlink(missing_ok=True)  # a file system may flush a file that is overwritten
        with closing(gguf.GGUFWriter(path, self.architecture)) as writer:
            for key, value in self.keys.items():
                _add(writer, f"{self.architecture}.{key}", value)
            if self.embeds:
                writer.add_bool(f"{self.architecture}.{ONLY_EMBEDS}", True)
            if self.keys:
                writer.add_vocab_size(len(_TOKENS))
                writer.add_tokenizer_model("llama")
                writer.add_token_list(_TOKENS)
                writer.add_token_scores([0.0] * len(_TOKENS))
                writer.add_token_types(_TYPES)
                writer.add_token_type_count(2)
            sizes = {name: 4 * math.prod(shape) for name, shape in self.tensors.items()}
            for name, shape in self.tensors.items():
                writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, shape in self.tensors.items() if with_values else ():
                writer.write_tensor_data(_values(name, shape).astype(np.float32))
        if not with_values:
            with path.open("ab") as file:
                padding = gguf.GGUF_DEFAULT_ALIGNMENT
                file.truncate(file.tell() + sum(sizes.values()) + padding * (1 + len(sizes)))


def _add(writer: Any, key: str, value: Any) -> None:
    methods = {bool: "bool", int: "uint32", float: "float32", list: "array", str: "string"}
    getattr(writer, f"add_{methods[type(value)]}")(key, value)


def _values(name: str, shape: Shape) -> Any:
    """Products keep the size of their input, and scales stay near 1."""
    import numpy as np

    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("ssm_a", "ssm_a.weight")):  # a state must decay
        return random.uniform(-1, -0.1, shape)
    if name.endswith("bias"):
        return random.normal(0, 0.1, shape)
    if "norm" in name or math.prod(shape) == max(shape):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, next(it for it in shape[::-1] if it > 1) ** -0.5, shape)
