"""The disk and memory that comparing operations takes, for Llamas of random weights."""

import contextlib
import threading
import time
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import psutil

from llama_bisect import Lab, compare
from llama_bisect.oracles.output.logits import LOGITS
from support import llamas

# The width, the layers, the feed-forward's width and the prompt's length.
MODELS = {"0.1B": (576, 30, 1536, 600), "1.1B": (2048, 22, 5632, 130)}
HEAD = 64


def write_model(path: Path, width: int, layers: int, hidden: int, wrong: str = "") -> Path:
    """Matrices of one shape are the same, which makes this quick, but for the `wrong` one."""
    rng, writer = np.random.default_rng(1), gguf.GGUFWriter(path, "llama")
    llamas.describe(writer, width, layers, hidden, width // HEAD, context=8192)
    shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    shapes = {f"blk.{at}.{name}": shape for at in range(layers) for name, shape in shapes.items()}
    shapes["token_embd"] = len(llamas.TOKENS), width
    kind = gguf.GGMLQuantizationType.Q8_0
    data = {it: gguf.quantize(rng.normal(0, it[1] ** -0.5, it), kind) for it in {*shapes.values()}}
    for name, shape in shapes.items():
        values = data[shape][::-1].copy() if name == wrong else data[shape]
        writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    norms = [f"blk.{at}.{name}_norm" for at in range(layers) for name in ("attn", "ffn")]
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    return llamas.finish(writer, path)


@contextlib.contextmanager
def peaks():
    """The largest resident size of the children, by their script's folder."""
    found, is_over = Counter[str](), threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, IndexError):
                    folder = Path(child.cmdline()[2]).parent.name
                    found[folder] = max(found[folder], child.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        yield found
    finally:
        is_over.set()


def measure(work: Path) -> dict[str, float]:
    figures = {}
    for name, (*shape, tokens) in MODELS.items():
        model = write_model(work / "random.gguf", *shape)
        text = "".join(np.random.default_rng(time.time_ns()).choice(llamas.WORDS[1:], tokens - 2))
        settings = {"model": model, "params": {"n_predict": 3}}
        with (
            Lab(repo="conda-forge", watch="output", workloads="short", **settings) as lab,
            peaks() as memory,
        ):
            folder = lab.resources.host.cache.folder_of("recordings")
            before = set(folder.glob("*/*"))
            [seen] = compare(lab, ["b6191", "b9222"], text).columns[1].probe.results
        assert seen.get(LOGITS).operations.compared, seen.summary
        assert seen.get(LOGITS).agreement == "rounding", seen.summary
        new = set(folder.glob("*/*")) - before
        figures |= {
            f"{name}: the recording, MB": sum(path.stat().st_size for path in new) / 1e6,
            f"{name}: peak MB, for the logits": memory["output"] / 1e6,
            f"{name}: peak MB, for the operations": memory["operations"] / 1e6,
        }
    return figures
