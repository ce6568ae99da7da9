"""Whole bisects, by wall time, from empty caches. Each must name the planted commit."""

import shutil
import time
from pathlib import Path

import baselines
import history
from llama_build import Host
from llama_build.sources.releases import Releases
from support.command import FOX_IDS, cli
from support.models import llama3_folder
from support.repos import write_release

COMMITS, SEED, TEXT = 1024, 1, "The quick brown fox"


def vocabulary(name: str) -> Path:
    with Host() as host:
        return Releases(host).vocabularies("0.3.5") / f"ggml-vocab-{name}.gguf"


def repository(
    work: Path, name: str = "main", faults: tuple[str, ...] = ("spm", "bpe"), commits: int = COMMITS
) -> Path:
    if not (work / name / ".git/refs/tags/bad").exists():
        shutil.rmtree(work / name, ignore_errors=True)
        write_release("0.3.36", work / name)
        history.generate(work / name, commits, list(faults), SEED)
    return work / name


def bisect(repo: Path, fault: str, *options: object, cold: bool = True) -> dict[str, float]:
    cache = repo.parent / "cache"
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    known = len(list(cache.glob("entries/objects/*")))
    start = time.perf_counter()
    done = cli(
        "run",
        "--repo",
        repo,
        "--good",
        "good",
        "--bad",
        "bad",
        *options,
        "--json",
        LLAMA_BISECT_CACHE=cache,
    )
    seconds = time.perf_counter() - start
    assert done.named == [history.git(repo, "rev-parse", f"fault-{fault}").strip()]
    stats, new = done.json["stats"], len(list(cache.glob("entries/objects/*"))) - known
    return {
        "seconds": seconds,
        "revisions tested": len(done.json["path"]),
        "builds": stats["builds"],
        "units compiled": stats["objects"],
        "units compiled although built before": stats["objects"] - new,
        "cache, MB": cli("cache", "--json", LLAMA_BISECT_CACHE=cache).json["bytes"] / 1e6,
    }


def spm() -> tuple[object, ...]:
    return "--model", vocabulary("llama-spm"), "--text", TEXT


def kept_folder(work: Path) -> dict[str, float]:
    return baselines.kept_folder(
        repository(work), vocabulary("llama-spm"), TEXT, ",".join(map(str, FOX_IDS))
    )


def fresh_build(work: Path) -> dict[str, float]:
    return baselines.fresh_build(repository(work))


def cold_then_warm(work: Path) -> dict[str, float]:
    repo = repository(work)
    runs = {
        "cold": bisect(repo, "spm", *spm()),
        "again": bisect(repo, "spm", *spm(), cold=False),
        "another model": bisect(
            repo, "bpe", "--model", vocabulary("llama-bpe"), "--text", " Việt", cold=False
        ),
    }
    return {f"{name}: {key}": value for name, run in runs.items() for key, value in run.items()}


def outside(work: Path) -> dict[str, float]:
    return bisect(repository(work, "outside", ("outside",)), "outside", *spm())


def converter(work: Path) -> dict[str, float]:
    model = llama3_folder(work / "llama3", vocabulary("llama-bpe"))
    repo = repository(work, "converter", ("converter",))
    return bisect(repo, "converter", "--convert", model, "--text", "Hi<|eot_id|>")


def long(work: Path) -> dict[str, float]:
    return bisect(repository(work, "long", ("spm",), 10 * COMMITS), "spm", *spm())
