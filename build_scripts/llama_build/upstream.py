"""What we know of the names of llama.cpp's files and programs.

The patterns for paths are matched from the start of a path. None of them decides an answer: they
order a search, or choose a shortcut whose failure is noticed.
"""

import re
from collections.abc import Collection

from llama_build.tree import Tree


def any_of(*patterns: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile("|".join(pattern.pattern for pattern in patterns))


UPSTREAM = "https://github.com/ggml-org/llama.cpp"
MIRROR = "LLAMA_BISECT_RELEASES_MIRROR"
"""The variable that names a server to ask in its place."""

TOKENIZER_UNITS = re.compile(r"src/(llama-vocab|unicode)[\w-]*\.")
"""The tokenizer's own files, from when it has had any that compile apart from the rest."""
TOKENIZER = re.compile(r"(src/)?(llama-vocab|unicode)[\w-]*\.|(src/)?llama\.cpp$")
"""Those, and the one file that held it, and later its table of pre-tokenizers, until 2025."""
TABLE_HOST, TABLE_MARK = "src/llama-model.cpp", b"void llm_load_vocab("
"""For some days of January 2025 that table was in this file, in this function."""
CONVERTER = re.compile(r"convert[\w-]*\.py$|conversion/|gguf-py/gguf/")
LIBRARY = re.compile(
    r"(src|include)/[^/]*$|ggml/(include|src)/(ggml|gguf)\.|(llama|ggml)[\w-]*\.(h|c|cpp)$"
)
TEMPLATES = re.compile(r"common/(chat|jinja/|minja|json-partial)|vendor/minja/|src/llama-chat\.")
SERVER_UNITS = re.compile(r"(examples|tools)/server/[^/]*\.(cpp|h|hpp)$")
SERVER = any_of(SERVER_UNITS, re.compile("common/"))
COMPILED = re.compile(r".*(\.(c|cc|cpp|cu|cuh|h|hpp|cmake|in)|CMakeLists\.txt)$")
CMAKE = re.compile(r".*(\.(cmake|in)|CMakeLists\.txt)$")
_NEVER_BUILT = re.compile(
    r"(tests|ci|grammars|prompts|\.\w+)/|.*\.(md|py|nix|swift|zig)$|Makefile$"
)
PUBLIC_HEADER = re.compile(r"((ggml/)?include/[\w-]+|llama|ggml(-alloc|-backend)?)\.h$")
BACKEND_HEADER = re.compile(r"ggml-(cuda|opencl|metal|sycl|vulkan|kompute)\.h")
"""An old `llama.h` includes these, but only under a macro that the bindings never define."""

LEAN_UNIT = re.compile(
    r"llama(-(vocab|model|model-loader|arch|hparams|impl|mmap))?|unicode.*|gguf"
    r"|ggml(-(threading|backend|backend-reg|backend-dl|cuda|vulkan[\w-]*))?|\w+\.comp"
)
"""The stems of the units that a `vocab_only` load reaches."""
CUDA_UNIT = re.compile(
    r"ggml-cuda|binbcast|convert|cpy|fattn|getrows|mmf|mmq|mmvf|mmvq|norm|quantize|rope|scale"
    r"|set-rows|softmax|unary|fwht|mmq-few"
)
"""The stems of the CUDA units that nearly every model reaches."""
CUDA_INSTANCES = "/template-instances/"
COMMON_SHADER = re.compile(
    r"(add|add_rms|mul)_f32_f32_f32|(cpy|contig_cpy)_f32_f(16|32)|get_rows_f32_f32|scale_f32"
    r"|rms_norm(?!_back)\w*|rope_(norm|neox)_f32\w*|set_rows(_f32)?_f16(_i64)?(_rte)?|swiglu_f32\w*"
    r"|soft_max_f32(_f16)?|\w*split_k_reduce|quantize_q8_1\w*|multi_add\w*"
)
"""The Vulkan shaders that nearly every model reaches."""
SHADER_GENERATOR = "ggml/src/ggml-vulkan/vulkan-shaders/vulkan-shaders-gen.cpp"
NOT_FOR_INFERENCE = re.compile(r"llama-(chat|grammar|model-saver|quant|sampler)")
"""The stems of the units that evaluating a model does not reach."""
CHATTING = frozenset({"llama-server", "llama-cli", "llama-completion"})
"""The programs that run a model, sample from it and render its chat template."""
LIBRARY_FOR_A_CHAT = re.compile(r"llama-(chat|grammar|sampler|sampling)")
"""The stems of the library's units that those reach besides."""
NOT_FOR_A_CHAT = re.compile(
    r"tools/mtmd/(models/|mtmd-(audio|image))|vendor/hash/"
    r"|common/(parsers/(?!parsers|lfm2)|debug|hf-cache|imatrix|llguidance|ngram|reasoning|subproc)"
)
"""The units of those programs that a plain chat with a local model does not reach."""
FITTING = re.compile(r"(llama_)?memory_breakdown\w*|llama_params_fit\w*")
"""The functions with which those programs fit a model into memory."""
RARE_MEMORY = re.compile(r"llama-(kv-cache-(dsa|dsv4|msa)|memory-(hybrid|recurrent)).*")
"""The stems of the units for what few architectures have in place of a plain KV cache."""
USES_RARE_MEMORY = re.compile(r"dsa|dsv4|msa|hybrid|recurrent|build_rs")
_RARELY_CALLED = (
    r"\w*(state_(seq_)?(save|load)|(save|load)_session|opt_(init|epoch|step))\w*"
    r"|llama_meta_device_get_split_state|llama_(model_quantize|apply_lora|lora_adapter_init)\w*"
    r"|gguf_write_\w+|ggml_(opt(?!_free)|graph_(dump|export|import)|compute_backward|build_backward)\w*"
    rf"|{FITTING.pattern}"
    r"|quantize_(row_)?[it]q\w+|quantize_q\w+|quantize_row_q\w+_impl|quantize_row_q[2-6]_K_ref"
    r"|iq[23]xs_init_impl|ggml_validate_row_data"
    r"|ggml_compute_forward_(\w+_back|conv|im2col|col2im|pool|upscale|pad|roll|rwkv|ssm|gla|gated"
    r"|win|\w+_rel_pos|out_prod|cross_entropy|timestep|solve_tri|add1|acc|group_norm|dsv4)\w*"
    r"|ggml_compute_forward_(abs|sgn|neg|step|elu|hard\w+|sin|cos|expm1|softplus|floor|ceil|round"
    r"|trunc|xielu|log|sub|leaky_relu|cumsum|tri|argmax|count_equal|arange|fwht|lightning_indexer)"
    r"|ggml_gem[mv]_\w+|ggml_quantize_mat_\w+|repack_\w+|ggml_vec_dot_[it]q\w+|dequantize_row_[it]q\w+"
    r"|ggml_tiled_matmul_type_dispatch|tiled_(run_microtile|repack_src\d)"
    r"|ggml_backend_meta_(get_split_state|graph_compute|\w+_tensor\w*)|llama_adapter_lora_init_impl"
)
RARELY_CALLED = re.compile(_RARELY_CALLED)
"""Large functions that few models call, such as the kernels for one type of weights."""
NOT_CALLED_FOR_TOKENS = re.compile(
    rf"{_RARELY_CALLED}|(llm_)?load_tensors|load_arch_tensors|create_memory|(llama_)?build_graph"
    r"|\w*buft_(list|supported)|\w*select\w*_buft|create_tensor\w*|load_all_data|load_data_for"
    r"|init_mappings|check_tensor_dims|build_arch_graph|graph|llm_build_\w+|llama_sample_\w+"
    r"|llama_(eval|decode|encode)_(internal|impl)|llama_grammar_\w+|llama_beam_search"
    r"|llama_chat_apply_template\w*|llama_kv_cache_\w+|ggml_compute_forward\w*"
    r"|\w*state_(read|write|[gs]et|seq)\w*|ggml_backend_sched_\w+|gguf_(set|add)_\w+"
)
"""Functions that a `vocab_only` load does not call."""
RUNS_A_MODEL = re.compile(r"load_tensors$|^ggml_compute_forward")
ALL_ARCHITECTURES = "all"
"""It stands in for an architecture's name where a build must load models of any."""
UNKNOWN_ARCHITECTURE = re.compile(r"unknown (model )?architecture")
QUANTISING = frozenset({"llama_model_quantize", "llama_model_quantize_default_params"})
MODELS_HEADER = "src/models/models.h"
KERNELS = re.compile(r"(ggml-|k_)quants|ggml-aarch64|sgemm")
"""The stems of the units that compute, besides those in the CPU backend's folder."""
CPU_BACKEND = "ggml/src/ggml-cpu/"
INFERENCE = re.compile(
    r"(src/)?llama(-(batch|context|graph|hparams|kv|memory|model)[\w-]*)?\.(cpp|h)$"
    r"|(ggml/src/)?(ggml(-alloc|-backend|-quants)?|k_quants|sgemm)\.(c|cpp)$"
)
"""The files that compute a model's output, but for its architecture's and the backend's own."""
_SHARED_GRAPH = re.compile(r"src/llama-graph\.cpp$")
GRAPH = any_of(_SHARED_GRAPH, re.compile(r"src/models/.*\.cpp$"))
AROUND_THE_GRAPH = re.compile(r"src/llama-(batch|context|hparams|kv|memory|model)[\w-]*\.cpp$")
"""The units that load a model's weights, feed its graph and keep its cache."""
_KERNEL_FILES = {
    "MUL_MAT(_ID)?": "mm|mul_mat|vecdot|dequant|quantize|quants|sgemm|repack",
    "FLASH_ATTN_EXT": "fattn|flash_attn",
    "(RMS_)?NORM": "(rms_)?norm",
    r"\w*(GLU|[GR]ELU|SILU)\w*": r"unary|\w*(glu|[gr]elu|silu)",
    "ADD|MUL|DIV": r"binbcast|binary|(add|mul|div)\.",
}
"""How the names of files begin, for the operations that do not lend them their own."""
LIBRARY_TARGET = re.compile(r"llama|ggml[\w-]*")
_LIBRARY_ONLY = {
    f"LLAMA_BUILD_{part}": "OFF"
    for part in ("COMMON", "TESTS", "EXAMPLES", "TOOLS", "SERVER", "APP")
}
WEB_UI_DOWNLOADS = ("LLAMA_USE_PREBUILT_UI", "LLAMA_USE_PREBUILT_WEBUI", "LLAMA_BUILD_UI")
"""With any of these on, building the server fetches its web page from the hub or from npm."""

ARCHIVES: dict[str, dict[str, tuple[str, ...]]] = {
    "linux": {
        "cpu": ("ubuntu-{}",),
        "cuda": ("ubuntu-cuda-{cuda}.*-{}",),
        "vulkan": ("ubuntu-vulkan-{}",),
        "hip": ("ubuntu-rocm-*-{}",),
        "sycl": ("ubuntu-sycl-fp32-{}",),
    },
    "macos": {"cpu": ("macos-{}",), "metal": ("macos-arm64",)},
    "windows": {
        "cpu": ("win-cpu-{}", "win-avx2-{}", "win-llvm-{}"),
        "cuda": ("win-cuda-{cuda}.*-{}", "win-cu*-cu{cuda}.*-{}"),
        "vulkan": ("win-vulkan-{}",),
        "hip": ("win-hip-radeon-{}", "win-rocm-*-{}"),
        "sycl": ("win-sycl-{}",),
    },
}
"""The VARIANT of `llama-bN-bin-VARIANT.zip`, best first, with gaps for the processor and CUDA.

The source is upstream's `.github/workflows/release.yml`, in each era.
"""
FIRST_CHAT_BUILD = 7348
BEFORE_ANY_RELEASE = 10_000
"""No release `vX.Y.Z` has a build this early: the first was in August 2026."""

_TARGETS = {
    "llama": ["llama-app"],
    "llama-cli": ["llama-cli", "main"],
    "llama-completion": ["llama-completion", "llama-cli", "main"],
}
PROGRAMS = frozenset(
    f"llama-{name}"
    for name in (
        *("batched", "batched-bench", "bench", "cli", "completion", "cvector-generator", "debug"),
        *("diffusion-cli", "embedding", "eval-callback", "export-lora", "finetune", "fit-params"),
        *("gguf", "gguf-hash", "gguf-split", "gritlm", "idle", "imatrix", "infill", "llava-cli"),
        *("lookahead", "lookup", "lookup-create", "lookup-merge", "lookup-stats", "mtmd-cli"),
        *("parallel", "passkey", "perplexity", "quantize", "results", "retrieval", "run"),
        *("save-load-state", "server", "simple", "simple-chat", "speculative", "tokenize", "tts"),
        *("speculative-simple", "template-analysis", "debug-template-parser"),
    )
)
# The names of all its programs and scripts, but for the old names of those above.
_OTHER_PROGRAMS = re.compile(
    r"(llama|test-)[\w-]*|convert[\w-]*\.py|(ggml-)?rpc-server|baby-llama|beam-search|benchmark"
    r"|convert-llama2c-to-ggml|quantize-stats|train-text-from-scratch"
)
NAMING_THEIR_FILES = ("llama-quantize", "llama-gguf", "llama-gguf-hash", "llama-gguf-split")
"""The programs that take a model by its place in the line, and have no `-m`."""
GENERATING = ("llama-cli", "llama-completion", "llama-simple")
"""The programs whose standard output is the model's text."""
PRINTING_NUMBERS = (
    *("llama-embedding", "llama-perplexity", "llama-imatrix", "llama-retrieval"),
    *("llama-eval-callback", "llama-debug"),
)
SUBCOMMANDS = {
    **{name: f"llama-{name}" for name in ("server", "cli", "completion", "bench", "version")},
    **{name: f"llama-{name}" for name in ("batched-bench", "fit-params", "quantize", "perplexity")},
    "serve": "llama-server",
    "client": "llama-cli",
    "complete": "llama-completion",
}
"""What the one program `llama` takes as its first word, with the program that does the same."""
# A word that is not part of a path, an option or a file name.
_PROGRAM = re.compile(
    r"(?<![\w./=:-])llama(?:-(?!bisect\b)[a-z][a-z0-9-]*(?![\w./-])"
    rf"|(?= +(?:{'|'.join(SUBCOMMANDS)})\b))"
)


def cause_of_refusal(line: str) -> str:
    """A line that is logged for a model that does not load, without the callers that it names."""
    return re.sub(r"^(\w+: )*(error loading [\w ]+: )*", "", line)


def family_of(function: str) -> str:
    """Whoever calls one kernel for a type of weights calls the others too."""
    family = re.search(r"tiled|(?<=_)[it]?q\d_[^_]+", function)
    return family[0] if family else function


def shader_family(name: str) -> str:
    """The shaders of one operation on one type differ in what follows the type's name."""
    family = re.match(r"\w+?_([it]?q\d_[^_]+|[a-z]+\d+)(?![^_])", name)
    return family[0] if family else name


def opens_shaders_when_needed(tree: Tree) -> bool:
    """Until January 2025, the Vulkan backend opened all of its shaders at the start."""
    paths = tree.by_name.get("ggml-vulkan.cpp", ())
    return any(b"pipeline->compiled" in text for _, text in tree.read(paths))


def parts_for(programs: Collection[str]) -> dict[str, str]:
    """CMake's settings that leave out what neither the library nor these programs need."""
    return {"LLAMA_BUILD_TESTS": "OFF"} if programs else _LIBRARY_ONLY


def _files_of(backend: str) -> re.Pattern[str]:
    return re.compile(rf"(ggml/src/)?(ggml-{backend}|{backend}-shaders)")


def backend_files(backend: str) -> re.Pattern[str]:
    return _files_of("(cuda|hip)" if backend == "hip" else backend)


def kernel_files(backend: str, operation: str) -> re.Pattern[str]:
    """Those of a backend's files whose names say that they compute an operation."""
    starts = (start for name, start in _KERNEL_FILES.items() if re.fullmatch(name, operation))
    start = next(starts, re.escape(operation.lower()).replace("_", "[-_]?"))
    return re.compile(rf"{backend_files(backend).pattern}.*/({start})[^/]*$")


def may_be_built(path: str, backend: str, with_programs: bool) -> bool:
    """By its name alone."""
    others = {"cuda", "hip", "musa", "vulkan", "metal", "sycl", "kompute", "opencl", "cann", "rpc"}
    others -= {backend, "cuda"} if backend == "hip" else {backend}
    if any(_files_of(name).match(path) for name in others):
        return False
    if _NEVER_BUILT.match(path):
        return False
    return with_programs or not re.match(r"(examples|tools|common|app|pocs)/", path)


def architecture_file(architecture: str) -> re.Pattern[str]:
    """Its name may be punctuated otherwise than the architecture's."""
    if architecture == ALL_ARCHITECTURES:
        return re.compile(r"src/models/")
    letters = map(re.escape, re.sub(r"[-_.]", "", architecture))
    return re.compile(rf"src/models/{'[-_.]?'.join(letters)}\.cpp$")


def graph_files(architecture: str) -> re.Pattern[str]:
    return any_of(_SHARED_GRAPH, architecture_file(architecture))


def programs_in(line: str) -> set[str]:
    """The programs that a shell command names, such as `llama-cli`, or `llama` in `llama cli`."""
    return set(_PROGRAM.findall(line))


def file_stem(path: str) -> str:
    """A program's name, from its path on any system."""
    return re.split(r"[/\\]", path)[-1].removesuffix(".exe")


def todays_name(old: str) -> str | None:
    """That of a program from before June 2024, when all got their prefix."""
    name = "llama-cli" if old == "main" else f"llama-{old}"
    return name if name in PROGRAMS else None


def is_its_program(file: str) -> bool:
    """Whether llama.cpp has had a program of this name, in any era."""
    name = file_stem(file)
    return bool(todays_name(name) or _OTHER_PROGRAMS.fullmatch(name))


def targets_of(program: str) -> list[str]:
    """The names that CMake has had for a program, newest first."""
    return _TARGETS.get(program, [program, program.removeprefix("llama-")])


def runtime_archives(archive: str) -> list[str]:
    """The names that the CUDA runtime for a build's archive has had."""
    variant = archive.partition("-bin-")[2]
    older = re.sub(r"-(cuda|cublas)-cu", "-cu", variant)
    return [f"cudart-{archive}", f"cudart-llama-bin-{variant}", f"cudart-llama-bin-{older}"]


def number_of(build: str) -> int:
    return int(build.removeprefix("b"))


def cli_is_a_chat(tree: Tree) -> bool:
    """Since b7348 `llama-cli` is an interactive chat, and `llama-completion` is what it was."""
    return "tools/completion/CMakeLists.txt" in tree.files
