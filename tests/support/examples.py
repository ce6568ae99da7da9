"""The inputs of docs/recipes.md. From tests/, `python -m support.examples FOLDER` writes them."""

import difflib
import json
import os
import shutil
import sys
from pathlib import Path

from llama_bisect import Lab
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_build.sources.pypi.versions import Releases
from support import faults, labs, llamas, models
from support.repos import BREAK, SPACE_FAULT, Repo, undo

MESSAGES = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "Hi there!"},
]
PROMPT = (
    "<|start_header_id|>system<|end_header_id|>\n\nYou are a helpful assistant.<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nHi there!<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
REQUEST = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "temperature": 0}
TOOL_CALL = CONVERSATIONS["a tool call and its result"]
PLANTED = ["one_layer", *faults.NOISY]
SPLIT_AT_MARKS = """\
    for (size_t at = 0; at < text.size();) {
        const size_t open = text.find("<s>", at), mark = std::min(open, text.find("</s>", at));
        if (mark > at) llama_tokenizer(vocab).tokenize(text.substr(at, mark - at), output);
        if (mark == std::string::npos) break;
        output.push_back(mark == open ? 1 : 2);
        at = text.find('>', mark) + 1;
    }
"""


def merged_fault(path):
    """The fault is on a merged branch; the main line does not build just before the merge."""
    repo = Repo(path, "0.2.11")
    repo.git("tag", "b100")
    repo.notes(3)
    repo.git("checkout", "-qb", "side")
    repo.notes(2)
    repo.fault = repo.commit("Tidy <script>alert(1)</script> | `spaces` (#77)", SPACE_FAULT)
    repo.notes(2)
    repo.git("checkout", "-q", "master")
    repo.notes(2)
    repo.commit("Break the build", BREAK)
    repo.notes(3)
    repo.git("merge", "-q", "--no-ff", "-m", "Merge side", "side")
    repo.commit("Mend the build", undo(BREAK))
    repo.notes(4)
    return repo


def converter_fault(path):
    """Upstream's one-day converter fault, planted in 0.3.38 among nineteen harmless hunks."""
    repo = Repo(path, "0.3.38")
    repo.git("tag", "good")
    repo.notes(5)
    script = "conversion/base.py"
    lines = (repo.path / script).read_text().splitlines()
    methods = [line for line in lines if line.startswith("    def _") and lines.count(line) == 1]
    repo.fault = repo.commit(
        "Normalise added tokens",
        (
            script,
            "encode(token, add_special_tokens=False))  # ty: ignore[invalid-assignment]",
            "encode(token))",
        ),
        *((script, f"\n{line}\n", f"\n    # Tidied.\n{line}\n") for line in methods[:19]),
    )
    repo.notes(6)
    return repo


def pasted_patch(lab):
    """Teaches 0.1.78 `<s>` and `</s>`. It has a title, CRLF and a cut-off end."""
    old = dict(labs.tree_of(lab, "0.1.78").read(["llama.cpp"]))["llama.cpp"].decode()
    new = old.replace("    tokenizer.tokenize(text, output);\n", SPLIT_AT_MARKS)
    diff = list(
        difflib.unified_diff(
            old.split("\n"), new.split("\n"), "a/llama.cpp", "b/llama.cpp", lineterm=""
        )
    )
    return "\r\n".join(["special.diff", "", *diff[:-1]]).encode()


def write_template(folder, name, saved_as="upstream.jinja"):
    path = f"models/templates/{name}.jinja"
    with Lab(repo="pypi") as lab:
        (folder / saved_as).write_bytes(dict(labs.tree_of(lab, "0.3.38").read([path]))[path])
    return folder / saved_as


def write_qwens_template(folder):
    return write_template(folder, "Qwen-Qwen2.5-7B-Instruct", "qwen.jinja")


def write_all(folder):
    merged_fault(folder / "clone")
    converter_fault(folder / "planted")
    plamo3 = models.plamo3_folder(folder / "plamo3")
    llamas.write_llama(folder / "tiny.gguf")
    (folder / "chat.json").write_text(json.dumps(MESSAGES))
    write_qwens_template(folder)
    (folder / "call.json").write_text(json.dumps(TOOL_CALL))
    (folder / "request.json").write_text(json.dumps(REQUEST))
    (folder / "yes-no.gbnf").write_text('root ::= "yes" | "no"')
    (folder / "specials.txt").write_text("<|reserved_special_token_100|>hello\n" * 600)
    (folder / "prompt.txt").write_text(PROMPT)
    with Lab(repo="pypi", convert=plamo3) as lab:
        vocabularies = Releases(lab.resources.host).vocabularies
        bpe = shutil.copy(
            vocabularies("0.3.5") / "ggml-vocab-llama-bpe.gguf", folder / "llama-bpe.gguf"
        )
        models.llama3_folder(folder / "llama3", bpe)
        shutil.copy(vocabularies("0.1.78") / "ggml-vocab.bin", folder)
        shutil.copy(labs.converted_by(lab, "0.3.36"), folder / "old-plamo3.gguf")
        (folder / "special.diff").write_bytes(pasted_patch(lab))
    return folder


def write_with_weights(folder, torch_python):
    models.quantised(models.converted(models.SMOLLM2, torch_python), "Q8_0", folder)
    if not (folder / "faults").exists():
        faults.planted(folder / "faults", faults.OLD, PLANTED)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
    if python := os.environ.get("LLAMA_TEST_TORCH_PYTHON"):
        write_with_weights(Path(sys.argv[1]), python)
