"""Whole bisects, by wall time, from empty caches. Each must name the planted commit."""

import json
import math
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import gguf

import baselines
import history
import split_history
from llama_bisect import Lab
from llama_build import Host
from llama_build.sources.pypi.versions import Releases
from support.command import FOX_IDS, cli as run_command
from support.llamas import write_llama
from support.models import llama3_folder
from support.repos import write_release

Figures = dict[str, float]

COMMITS, SEEDS, TEXT = 1024, range(1, 6), "The quick brown fox"
cli = partial(run_command, shell='exec "$@"')  # so that the time includes the start


def vocabulary(name: str) -> Path:
    with Host() as host:
        return Releases(host).vocabularies("0.3.5") / f"ggml-vocab-{name}.gguf"


def _written(repo: Path, release: str, commits: Callable[[], Iterable[history.Commit]]) -> Path:
    if not (repo / ".git/refs/tags/bad").exists():
        shutil.rmtree(repo, ignore_errors=True)
        write_release(release, repo)
        history.write(repo, commits())
    return repo


def repository(
    work: Path, faults: tuple[str, ...] = ("spm",), seed: int = 1, commits: int = COMMITS
) -> Path:
    repo = work / "-".join([*faults, str(commits), str(seed)])
    return _written(repo, "0.3.36", partial(history.generated, repo, commits, faults, seed))


def split_repository(work: Path, fault: str, seed: int) -> Path:
    commits = partial(split_history.split, work, fault, seed)
    return _written(work / f"{fault}-split-{seed}", split_history.OLD, commits)


def empty_cache(work: Path) -> Path:
    shutil.rmtree(work / "cache", ignore_errors=True)
    return work / "cache"


def timed_run(cache: Path, culprit: str, *options: object) -> Figures:
    start = time.perf_counter()
    done = cli("run", *options, "--json", LLAMA_BISECT_CACHE=cache)
    seconds = time.perf_counter() - start
    again = cli("run", *options, "--json", LLAMA_BISECT_CACHE=cache).json
    assert done.json["changes"][0]["revision"] == again["changes"][0]["revision"] == culprit
    assert done.json["status"] == "found"
    return {
        "seconds": seconds,
        "seconds to likely": done.json["stats"]["seconds_to_likely"],
        "revisions tested": len({step["revision"] for step in done.json["path"]}),
        "builds": done.json["stats"]["builds"],
        "units compiled": done.json["stats"]["objects"],
        "seconds when repeated": again["stats"]["seconds"],
        "builds when repeated": again["stats"]["builds"],
        "cache, MB": cli("cache", "--json", LLAMA_BISECT_CACHE=cache).json["bytes"] / 1e6,
    }


def bisect(repo: Path, fault: str, *options: object, cold: bool = True) -> Figures:
    cache = empty_cache(repo.parent) if cold else repo.parent / "cache"
    culprit = history.git(repo, "rev-parse", f"fault-{fault}").strip()
    figures = timed_run(cache, culprit, "--repo", repo, "--good", "good", "--bad", "bad", *options)
    commits = int(history.git(repo, "rev-list", "--count", "good..bad"))
    return figures | {"git's steps": math.log2(commits)}


def floor(cache: Path, repo: object, revisions: list[str], *options: object) -> Figures:
    """Observe the endpoints, the culprit and its parent, as one who knew the answer would."""
    start = time.perf_counter()
    done = cli(
        "compare",
        *revisions,
        "--repo",
        repo,
        *options,
        "--fail-if-different",
        LLAMA_BISECT_CACHE=cache,
    )
    assert done.status == 1
    return {"seconds": time.perf_counter() - start}


def generated_floor(repo: Path, fault: str, *options: object) -> Figures:
    revisions = ["good", f"fault-{fault}~", f"fault-{fault}", "bad"]
    return floor(empty_cache(repo.parent), repo, revisions, *options)


def likely_floor(repo: Path, *options: object) -> Figures:
    """Observe the endpoints on the cheapest builds, which any guess needs."""
    return floor(empty_cache(repo.parent), repo, ["good", "bad"], "--lean", *options)


def median(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


# Tokens


def spm() -> tuple[object, ...]:
    return "--model", vocabulary("llama-spm"), "--text", TEXT


def fresh_tokenize(work: Path, seed: int) -> Figures:
    return baselines.fresh_build(repository(work, seed=seed), "llama-tokenize")


def tokens(work: Path, seed: int) -> Figures:
    return bisect(repository(work, seed=seed), "spm", *spm())


def tokens_floor(work: Path) -> Figures:
    return generated_floor(repository(work), "spm", *spm())


def tokens_likely_floor(work: Path) -> Figures:
    return likely_floor(repository(work), *spm())


def split_tokens(work: Path, seed: int) -> Figures:
    return bisect(split_repository(work, "spm", seed), "spm", *spm())


def split_tokens_floor(work: Path) -> Figures:
    return generated_floor(split_repository(work, "spm", 1), "spm", *spm())


# Real releases: since 0.3.29, BERT's tokenizer drops a combining accent.

RELEASES, RELEASES_CULPRIT = ("0.3.21", "0.3.38"), "0.3.29"


def accent() -> tuple[object, ...]:
    return "--model", vocabulary("bert-bge"), "--text", "cafe\u0301"


def steps_between(repo: str, good: str, bad: str) -> int:
    with Lab(repo=repo) as lab:
        return math.ceil(math.log2(len(lab.resources.source.history(good, bad).parents)))


def releases(work: Path) -> Figures:
    ends = "--repo", "pypi", "--good", RELEASES[0], "--bad", RELEASES[1]
    figures = timed_run(empty_cache(work), RELEASES_CULPRIT, *ends, *accent())
    return figures | {"git's steps": steps_between("pypi", *RELEASES)}


def releases_floor(work: Path) -> Figures:
    return floor(empty_cache(work), "pypi", [*RELEASES, "0.3.28", RELEASES_CULPRIT], *accent())


# conda-forge: since b8224, Qwen2's tokenizer takes </s> for one token.

BUILDS, BUILDS_CULPRIT = ("b5649", "b9222"), "b8224"


def closing_tag() -> tuple[object, ...]:
    return "--model", vocabulary("qwen2"), "--text", "a</s>"


def with_dependencies_cached(work: Path, measure: Callable[[Path], Figures]) -> Figures:
    """The first run fetches them. The others find nothing else in the cache."""
    cache, runs = empty_cache(work), []
    first = measure(cache)
    for _ in SEEDS:
        others = [path for path in cache.glob("entries/*") if path.name != "conda"]
        own_packages = cache.glob("entries/conda/packages/data/llama.cpp-*/")
        for folder in (*others, *own_packages, cache / "declarations"):
            shutil.rmtree(folder)
        runs.append(measure(cache))
    return median(runs) | {"seconds from an empty cache": first["seconds"]}


def conda(work: Path) -> Figures:
    options = "--repo", "conda-forge", "--good", BUILDS[0], "--bad", BUILDS[1], *closing_tag()
    figures = with_dependencies_cached(work, lambda at: timed_run(at, BUILDS_CULPRIT, *options))
    return figures | {"git's steps": steps_between("conda-forge", *BUILDS)}


def conda_floor(work: Path) -> Figures:
    builds = [*BUILDS, "b7880", BUILDS_CULPRIT]
    return with_dependencies_cached(
        work, lambda at: floor(at, "conda-forge", builds, *closing_tag())
    )


# Output


def tiny_llama(work: Path) -> Path:
    return write_llama(work / "tiny.gguf", kind=gguf.GGMLQuantizationType.Q8_0)


def tiny_model(work: Path) -> tuple[object, ...]:
    return "--watch", "output", "--workload", "short", "--model", tiny_llama(work), "--text", TEXT


def fresh_results(work: Path, seed: int) -> Figures:
    return baselines.fresh_build(repository(work, ("rope",), seed), "llama-results")


def output(work: Path, seed: int) -> Figures:
    return bisect(repository(work, ("rope",), seed), "rope", *tiny_model(work))


def output_floor(work: Path) -> Figures:
    return generated_floor(repository(work, ("rope",)), "rope", *tiny_model(work))


def output_likely_floor(work: Path) -> Figures:
    return likely_floor(repository(work, ("rope",)), *tiny_model(work))


def split_output(work: Path, seed: int) -> Figures:
    return bisect(split_repository(work, "rope", seed), "rope", *tiny_model(work))


def split_output_floor(work: Path) -> Figures:
    return generated_floor(split_repository(work, "rope", 1), "rope", *tiny_model(work))


# Output on Vulkan, which needs llvmpipe or a GPU, and glslc


def vulkan_repository(work: Path, seed: int) -> Path:
    os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # or llvmpipe is passed over
    return repository(work, ("shader",), seed, COMMITS // 4)


def vulkan_by_hand(work: Path, seed: int) -> Figures:
    """The dots make 24 ids. With 21, `llama-results` reserves too little memory and aborts."""
    return baselines.vulkan(vulkan_repository(work, seed), tiny_llama(work), f"{TEXT}...")


def vulkan(work: Path, seed: int) -> Figures:
    return bisect(vulkan_repository(work, seed), "shader", "--backend", "vulkan", *tiny_model(work))


def vulkan_floor(work: Path) -> Figures:
    repo = vulkan_repository(work, 1)
    return generated_floor(repo, "shader", "--backend", "vulkan", *tiny_model(work))


# A server's reply


def chat_request(work: Path) -> Path:
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "temperature": 0}
    (work / "request.json").write_text(json.dumps(body))
    return work / "request.json"


def served(work: Path) -> tuple[object, ...]:
    client = f"curl -s localhost:8080/v1/chat/completions -d @{chat_request(work)}"
    return "--serve", f"llama-server -m {tiny_llama(work)}", "--exec", client


def server_by_hand(work: Path, seed: int) -> Figures:
    return baselines.reply(repository(work, ("reply",), seed), tiny_llama(work), chat_request(work))


def server(work: Path, seed: int) -> Figures:
    return bisect(repository(work, ("reply",), seed), "reply", *served(work))


def server_floor(work: Path) -> Figures:
    return generated_floor(repository(work, ("reply",)), "reply", *served(work))


# A command

_IDS = ",".join(map(str, FOX_IDS))


def script(work: Path) -> tuple[object, ...]:
    flags = '-I"$LLAMA_BISECT_PREFIX/include" -L"$LLAMA_BISECT_PREFIX/lib"'
    line = baselines.script(work, flags, vocabulary("llama-spm"), TEXT, _IDS)
    return "--exec", line, "--exit-code"


def command_by_hand(work: Path, seed: int) -> Figures:
    return baselines.tokens(repository(work, seed=seed), vocabulary("llama-spm"), TEXT, _IDS)


def command(work: Path, seed: int) -> Figures:
    return bisect(repository(work, seed=seed), "spm", *script(work))


def command_floor(work: Path) -> Figures:
    """Four full builds. The second is the first's neighbour."""
    repo, cache, seconds = repository(work), empty_cache(work), []
    for revision in ("fault-spm~", "fault-spm", "good", "bad"):
        start = time.perf_counter()
        assert not cli("build", revision, "--repo", repo, LLAMA_BISECT_CACHE=cache).status
        seconds.append(time.perf_counter() - start)
    return {
        "seconds": sum(seconds),
        "a full build, seconds": seconds[0],
        "its neighbour's, seconds": seconds[1],
    }


# Other token bisects


def cold_then_warm(work: Path) -> Figures:
    repo = repository(work, ("spm", "bpe"))
    bpe = "--model", vocabulary("llama-bpe"), "--text", " Việt"
    runs = {
        "cold": bisect(repo, "spm", *spm()),
        "again": bisect(repo, "spm", *spm(), cold=False),
        "another model": bisect(repo, "bpe", *bpe, cold=False),
    }
    return {f"{name}: {key}": value for name, run in runs.items() for key, value in run.items()}


def outside(work: Path) -> Figures:
    return bisect(repository(work, ("outside",)), "outside", *spm())


def converter(work: Path) -> Figures:
    model = llama3_folder(work / "llama3", vocabulary("llama-bpe"))
    repo = repository(work, ("converter",))
    return bisect(repo, "converter", "--convert", model, "--text", "Hi<|eot_id|>")


def long(work: Path) -> Figures:
    return bisect(repository(work, commits=10 * COMMITS), "spm", *spm())
