"""Generate a long git history on a real llama.cpp tree, with faults at seeded places."""

import random
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Commit = tuple[dict[str, bytes | None], str]
"""The files that it writes or removes, and its tag if it has one."""

# Estimated share of upstream commits that touch each group. A commit draws every group
# on its own, and one that draws none edits a backend, a tool or a document.
SHARES = [
    (0.10, ["src/llama-model.cpp"]),
    (0.08, ["convert_hf_to_gguf.py", "conversion/base.py", "conversion/qwen.py"]),
    (0.05, [f"{d}/CMakeLists.txt" for d in ("src", "ggml/src", "common", "tools", "tests")]),
    (0.04, ["include/llama.h"]),
    (0.04, ["src/llama-arch.cpp", "src/llama-arch.h"]),
    (0.04, ["ggml/src/ggml.c"]),
    (0.03, ["ggml/include/ggml.h"]),
    (0.04, ["common/chat.cpp", "common/common.cpp"]),
    (0.03, ["src/llama-vocab.cpp"]),
    (0.03, ["src/llama-graph.cpp"]),
    (0.02, ["common/common.h"]),
    (0.02, ["src/llama-hparams.h"]),
    (0.01, ["src/llama-model-loader.cpp"]),
    (0.003, ["src/unicode.cpp"]),
]
ELSEWHERE = [
    "ggml/src/ggml-cpu/ops.cpp",
    "ggml/src/ggml-cuda/norm.cu",
    "ggml/src/ggml-metal/ggml-metal.cpp",
    "ggml/src/ggml-sycl/norm.cpp",
    "ggml/src/ggml-vulkan/ggml-vulkan.cpp",
    "ggml/src/ggml-vulkan/vulkan-shaders/norm.comp",
    "tools/server/server-context.cpp",
    "tools/server/server.cpp",
    "tools/perplexity/perplexity.cpp",
    "README.md",
    "CONTRIBUTING.md",
]


@dataclass(frozen=True)
class Fault:
    path: str
    old: str
    new: str

    def planted_in(self, text: str) -> str:
        assert self.old in text, self
        return text.replace(self.old, self.new)


FAULTS = {
    "spm": Fault(
        "src/llama-vocab.cpp",
        "if (add_space_prefix && is_prev_special) {",
        "if (add_space_prefix && !is_prev_special) {",
    ),
    "bpe": Fault(
        "src/llama-vocab.cpp",
        "PRE_TYPE_LLAMA3;\n                ignore_merges = true;",
        "PRE_TYPE_LLAMA3;\n                ignore_merges = false;",
    ),
    "outside": Fault("src/llama-arch.cpp", "ggml.bos_token_id", "ggml.eos_token_id"),
    "rope": Fault(
        "ggml/src/ggml-cpu/ops.cpp",
        "powf(freq_base, -2.0f/n_dims)",
        "powf(freq_base, -1.0f/n_dims)",
    ),
    "shader": Fault(
        "ggml/src/ggml-vulkan/vulkan-shaders/rope_funcs.glsl",
        "pow(p.theta_scale, iw/2.0f)",
        "pow(p.theta_scale, iw/4.0f)",
    ),
    "reply": Fault(
        "tools/server/server-task.cpp",
        'std::string finish_reason = "length";',
        'std::string finish_reason = "stop";',
    ),
    "converter": Fault(
        "conversion/base.py",
        "tokenizer.encode(token, add_special_tokens=False)",
        "tokenizer.encode(token)",
    ),
}


def edit(path: str, text: str, n: int) -> str:
    """Add a line that the file's compiler or interpreter sees."""
    if path.endswith(".h"):
        line = f"enum {{ BENCH_EDIT_{Path(path).stem.replace('-', '_')}_{n} = {n} }};\n"
        if "#pragma once" in text:
            return text + line
        head, guard, tail = text.rpartition("#endif")
        return head + line + guard + tail
    if path.endswith((".c", ".cpp", ".cu")):
        return f"{text}int bench_edit_{Path(path).stem.replace('-', '_')}_{n} = {n};\n"
    if path.endswith(".comp"):
        return f"{text}const int bench_edit_{n} = {n};\n"
    if path.endswith("CMakeLists.txt"):
        return f"{text}add_compile_definitions(BENCH_EDIT_{n})\n"
    return f"{text}BENCH_EDIT_{n} = {n}\n"


def git(repo: Path, *args: str, stdin: bytes | None = None) -> str:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
    command = ["git", *identity, "-C", str(repo), *args]
    return subprocess.run(command, input=stdin, check=True, capture_output=True).stdout.decode()


def write(repo: Path, commits: Iterable[Commit]) -> None:
    """Turn the tree in `repo` into a history, with the tags `good`, `bad` and the commits' own."""
    stream = []
    for n, (changed, tag) in enumerate(commits, 1):
        stream.append(
            b"commit refs/heads/main\nmark :%d\n"
            b"committer Benchmark <benchmark@example.invalid> %d +0000\n"
            b"data <<END\nEdit %d\nEND\n%s"
            % (n, 1_800_000_000 + n, n, b"from refs/tags/good\n" if n == 1 else b"")
        )
        for path, data in changed.items():
            if data is None:
                stream.append(b"D %s\n" % path.encode())
            else:
                line = b"M 100644 inline %s\n" % path.encode()
                stream.append(b"%sdata %d\n%s\n" % (line, len(data), data))
        if tag:
            stream.append(b"reset refs/tags/%s\nfrom :%d\n" % (tag.encode(), n))
    git(repo, "init", "-q", "-b", "main")
    git(repo, "add", "-Af")
    git(repo, "commit", "-qm", "Base tree")
    git(repo, "tag", "good")
    git(repo, "fast-import", "--quiet", stdin=b"".join(stream))
    git(repo, "tag", "bad", "main")
    git(repo, "reset", "-q", "--hard")


def generated(tree: Path, commits: int, faults: Sequence[str], seed: int) -> Iterator[Commit]:
    """Each fault's commit has the tag `fault-NAME`."""
    rng = random.Random(seed)
    places = dict(zip(rng.sample(range(1, commits + 1), len(faults)), faults, strict=True))
    texts: dict[str, str] = {}

    def read(path: str) -> str:
        return texts[path] if path in texts else (tree / path).read_text()

    for n in range(1, commits + 1):
        paths = [rng.choice(group) for share, group in SHARES if rng.random() < share]
        changed = {path: edit(path, read(path), n) for path in paths or [rng.choice(ELSEWHERE)]}
        if n in places:
            fault = FAULTS[places[n]]
            changed = {fault.path: fault.planted_in(read(fault.path))}
        texts.update(changed)
        tag = f"fault-{places[n]}" if n in places else ""
        yield {path: text.encode() for path, text in changed.items()}, tag
