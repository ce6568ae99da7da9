"""Small Hugging Face folders and model files."""

import json
import shutil
import struct
import subprocess

import gguf

from llama_bisect import Lab, build
from llama_bisect.inputs.gguf_metadata import read_metadata
from support import labs

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{"
    " '\\n\\n' }}"
)
PLAMO_CODE = '''
import json, os, re
from transformers import PreTrainedTokenizer

class Plamo3Tokenizer(PreTrainedTokenizer):
    """Unigram, after cutting around each run of four or more equal characters."""

    def __init__(self, **options):
        with open(os.path.join(options["name_or_path"], "tokenizer.jsonl")) as file:
            rows = [json.loads(line) for line in file]
        self.texts = [row[0] for row in rows]
        self.scores = {row[0]: row[1] for row in rows if row[2] == "NORMAL"}
        super().__init__(**options)

    vocab_size = property(lambda self: len(self.texts))

    def get_vocab(self):
        return {text: index for index, text in enumerate(self.texts)}

    def _convert_token_to_id(self, token):
        return self.texts.index(token)

    def _convert_id_to_token(self, index):
        return self.texts[index]

    def best(self, text):
        if not text:
            return 0, []
        options = []
        for token, score in self.scores.items():
            if text.startswith(token):
                rest_score, rest = self.best(text[len(token):])
                options.append((score + rest_score, [token, *rest]))
        return max(options)

    def _tokenize(self, text):
        segments = re.sub(r"(.)\\1{3,}", lambda run: "\\0" + run[0] + "\\0", text).split("\\0")
        return [token for segment in segments for token in self.best(segment)[1]]
'''


def converted(name, torch_python):
    """A hub model as an f16 GGUF."""
    with Lab(repo="pypi", watch="output", convert=name, converter_python=torch_python) as lab:
        return labs.converted_by(lab, "0.3.6")


def quantised(f16, kind, folder):
    path = f16 if kind == "f16" else folder / f"smollm2-{kind}.gguf"
    if not path.exists():
        with Lab(repo="conda-forge") as lab, lab.resources.host.cache.temporary() as scratch:
            quantize = build(lab, "b9222").program("llama-quantize")
            subprocess.run([quantize, f16, scratch / "model.gguf", kind], check=True)
            shutil.move(scratch / "model.gguf", path)
    return path


def write_json(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / f"{name}.json").write_text(json.dumps(data))
    return folder


def llama3_folder(folder, vocabulary):
    """Llama 3's tokenizer, rebuilt from upstream's `ggml-vocab-llama-bpe.gguf`."""
    metadata = read_metadata(vocabulary)
    tokens = [token.decode() for token in metadata["tokenizer.ggml.tokens"]]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": tokens[i], "special": True, **flags}
        for i in range(128000, len(tokens))
    ]
    bos = {"SpecialToken": {"id": tokens[128000], "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": LLAMA3_SPLIT},
        "behavior": "Isolated",
        "invert": False,
    }
    return write_json(
        folder,
        config={
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(tokens),
            **SHAPE,
        },
        tokenizer_config={
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": tokens[128000],
            "eos_token": tokens[128001],
            "chat_template": LLAMA3_TEMPLATE,
        },
        tokenizer={
            "version": "1.0",
            "added_tokens": added,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            # Without it the converter takes this for another tokenizer, and the fault vanishes.
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, text],
                "pair": [bos, text, bos, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {
                    tokens[128000]: {
                        "id": tokens[128000],
                        "ids": [128000],
                        "tokens": [tokens[128000]],
                    }
                },
            },
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "ignore_merges": True,
                "vocab": {token: i for i, token in enumerate(tokens[:128000])},
                "merges": [merge.decode() for merge in metadata["tokenizer.ggml.merges"]],
            },
        },
    )


def _message(*fields):
    """A protocol buffer from pairs of a field's number and its value."""

    def varint(number):
        if number < 128:
            return bytes([number])
        return bytes([number % 128 + 128]) + varint(number // 128)

    def field(number, value):
        if isinstance(value, bytes):
            return varint(number * 8 + 2) + varint(len(value)) + value
        if isinstance(value, float):
            return varint(number * 8 + 5) + struct.pack("<f", value)
        return varint(number * 8) + varint(value)

    return b"".join(field(number, value) for number, value in fields)


def llama2_folder(folder, vocabulary):
    """Llama 2's SentencePiece model, rebuilt from upstream's `ggml-vocab-llama-spm.gguf`."""
    metadata = read_metadata(vocabulary)
    columns = [metadata[f"tokenizer.ggml.{name}"] for name in ("tokens", "scores", "token_type")]
    pieces = [
        (1, _message((1, text), (2, score), (3, kind)))
        for text, score, kind in zip(*columns, strict=True)
    ]
    bpe_with_byte_fallback = _message((3, 2), (4, len(pieces)), (35, 1))
    keep_all_spaces = _message((1, b"identity"), (3, 1), (4, 0))
    write_json(
        folder,
        config={
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(pieces),
            "bos_token_id": 1,
            "eos_token_id": 2,
            **SHAPE,
        },
        tokenizer_config={
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "unk_token": "<unk>",
            "bos_token": "<s>",
            "eos_token": "</s>",
        },
    )
    (folder / "tokenizer.model").write_bytes(
        _message(*pieces, (2, bpe_with_byte_fallback), (3, keep_all_spaces))
    )
    return folder


def plamo3_folder(folder):
    """A made-up PLaMo-3 whose tokenizer brings its own code."""
    rows = [[f"<|plamo:{name}|>", 0, "CONTROL"] for name in ("unk", "bos", "eos", "pad", "tag")]
    rows[0][2] = "UNKNOWN"
    rows += [[f"<0x{byte:02X}>", 0, "BYTE"] for byte in range(256)]
    rows += [
        [text, score, "NORMAL"]
        for text, score in (("hello", -1), ("hell", -3), ("ooo", -2), ("oooo", -2))
    ]
    rows += [[letter, -10, "NORMAL"] for letter in "abcdefghijklmnopqrstuvwxyz "]
    write_json(
        folder,
        config={
            "architectures": ["Plamo3ForCausalLM"],
            "vocab_size": len(rows),
            "head_dim": 32,
            **SHAPE,
        },
        tokenizer_config={
            "tokenizer_class": "Plamo3Tokenizer",
            "auto_map": {"AutoTokenizer": ["own_tokenizer.Plamo3Tokenizer", None]},
            **{f"{name}_token": f"<|plamo:{name}|>" for name in ("unk", "bos", "eos", "pad")},
        },
    )
    (folder / "tokenizer.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "own_tokenizer.py").write_text(PLAMO_CODE)
    return folder


def write_gguf(path, values, tensor=None):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if tensor is not None:
        writer.add_tensor("weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_version_1(path, source):
    """Rewrite a vocabulary with 32-bit lengths, the only kind that 0.1.79 reads."""

    def pack(value):
        if isinstance(value, list):
            items = list(map(pack, value))
            kind = {4: 5}.get(items[0][0], items[0][0])  # token types are signed
            return 9, struct.pack("<II", kind, len(items)) + b"".join(data for _, data in items)
        if isinstance(value, bytes):
            return 8, struct.pack("<I", len(value)) + value
        kind, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
        return kind, struct.pack(f"<{code}", value)

    metadata = read_metadata(source)
    parts = [struct.pack("<4sIII", b"GGUF", 1, 0, len(metadata))]
    for key, value in metadata.items():
        kind, data = pack(value)
        parts += [pack(key.encode())[1], struct.pack("<I", kind), data]
    path.write_bytes(b"".join(parts))
    return path
