"""What a lean build leaves out costs time, and never changes an answer."""

import json
import random
import subprocess

import gguf
import pytest

from llama_bisect import Command, Lab, tokenize
from llama_bisect.aspects import OUTPUT, OWN_LOG
from llama_bisect.oracles.command.trial import Trial, flags_of
from llama_bisect.oracles.output.logits import LOGITS
from llama_build import Builder, LeftOut, Level
from llama_build.native.lean import functions
from llama_build.native.lean.instances import instances
from llama_build.native.lean.plan import Unit
from llama_build.native.lean.prelude import Prelude
from llama_build.native.toolchain import Toolchain
from llama_build.tree import File, Tree, blob_id
from support import labs
from support.command import FOX, FOX_IDS
from support.llamas import write_llama
from support.standins import FAULT, IDS, SHIFTED, VOCAB, add_unit, cmake, tokenizing
from support.worlds import line, told

SOURCE = """\
static int kept(int a) {
    return a;
}

bool thing::unwanted(
        int a, const std::vector<int> & b) const {
#define TWICE(x) \\
    (2 * x)
#ifdef ONE
    if (a) { return heavy(b); }
#endif

// at the margin
    return true;
}

int unwanted_too(int a);
int after() { return TWICE(1); }
"""


@pytest.mark.quick
def test_pruning_takes_only_the_bodies_that_are_named():
    text = functions.prune(SOURCE, lambda name: name.startswith("unwanted"))
    assert "heavy" not in text
    assert text.startswith(SOURCE[: SOURCE.index(" const {")])
    assert text.endswith(SOURCE[SOURCE.index("}\n\nint unwanted_too") :])
    assert "#define TWICE(x) \\\n    (2 * x)\n#ifdef ONE\n#endif\n" in text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("symbol", "is_here"),
    [
        ("thing::unwanted[abi:cxx11](int, std::vector<int, std::allocator<int> > const&)", True),
        ("vtable for thing", True),
        ("after()", True),
        ("other::unwanted(int)", False),
        ("kept(int)", False),
        ("heavy", False),
    ],
)
def test_a_symbol_leads_to_its_definition(symbol, is_here):
    assert functions.defines(SOURCE, functions.name_in_source(symbol)) == is_here


def test_gcc_takes_the_precompiled_header_with_upstreams_warnings(host, tmp_path):
    flags = ["-DLLAMA_BUILD", "-O3", "-DNDEBUG", "-Wall", "-Wpedantic", "-O0", "-w", "-fPIC"]
    toolchain = Toolchain(host, {}, "cpu")
    if not toolchain.is_gcc:
        pytest.skip("it needs gcc")
    header = Prelude(host, toolchain, [flags] * 4).header(flags).path / "prelude.h"
    command = [*toolchain.cxx, *flags, "-include", header, "-H", "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert done.stderr.startswith(f"! {header}.gch")


@pytest.mark.git
def test_a_lean_build_gains_what_it_reaches_and_no_more(standin):
    standin.commit(
        "Ask around",
        *add_unit("first", "int second();\nint first() {\n    return second();\n}\n"),
        *add_unit("second", "int gguf_write_it();\nint second() { return gguf_write_it(); }\n"),
        *add_unit("never", "#error nothing calls this\n"),
        ("src/llama.cpp", None, "int gguf_write_it() {\n    return 1;\n}\n"),
        tokenizing("int first(); shift += first();"),
    )
    done = standin.tokenize("--lean")
    assert (done.json["build"], done.ids) == ("lean", SHIFTED)


@pytest.mark.git
def test_a_function_that_cannot_be_emptied_is_compiled_whole(standin):
    odd = 'constexpr int gguf_write_it() {\n    return 1;\n}\nstatic_assert(gguf_write_it(), "");\n'
    standin.commit("Compute it early", (VOCAB, None, odd))
    done = standin.tokenize("--lean")
    assert (done.json["build"], done.ids) == ("lean", IDS)


@pytest.mark.git
def test_threads_that_meet_a_trap_together_are_no_crash(standin):
    threads = (
        "int far(); static pthread_barrier_t gate; pthread_barrier_init(&gate, 0, 8);"
        " pthread_t all[8];"
        " for (auto & one : all) pthread_create(&one, 0,"
        " [](void *) { pthread_barrier_wait(&gate); return (void *) (long) far(); }, 0);"
        " for (auto one : all) pthread_join(one, 0);"
    )
    include = (VOCAB, "#include <signal.h>", "#include <pthread.h>\n#include <signal.h>")
    standin.commit(
        "Go", *add_unit("far", "int far() { return 0; }\n"), include, tokenizing(threads)
    )
    done = standin.tokenize("--lean")
    assert (done.json["build"], done.ids) == ("lean", IDS)


def long_history(standin, *edits):
    standin.notes(9)
    fault = standin.commit("The fault", *edits)
    standin.notes(9)
    return fault


def built_in_full(done):
    return {step["revision"] for step in done.json["path"] if step["build"] == "full"}


@pytest.mark.git
def test_a_command_is_narrowed_on_lean_builds_and_proven_on_full_ones(standin):
    standin.commit(
        "Move it away",
        *add_unit("far", "int far() { return 0; }\n"),
        tokenizing("int far(); shift += far();"),
    )
    fault = long_history(standin, FAULT)
    done = standin.bisect_command("llama-tokenize ab 2>/dev/null || echo hidden", good="master~19")
    assert done.named == [fault]
    assert len(built_in_full(done)) == 4
    assert done.json["changes"][0]["build"] == "full"
    assert "hidden" not in done.out.replace("echo hidden", "")


@pytest.mark.git
def test_a_command_that_needs_the_optimiser_is_bisected_on_full_builds(standin):
    fault = long_history(standin, tokenizing("\n#ifdef __OPTIMIZE__\nshift += 1;\n#endif"))
    done = standin.bisect_command("llama-tokenize ab")
    assert done.named == [fault]


@pytest.mark.git
def test_a_lean_build_has_the_sources_that_the_trees_own_commands_make(standin):
    source = "${CMAKE_SOURCE_DIR}/amount.txt"
    made = cmake(f"add_custom_command(OUTPUT made.cpp COMMAND cp {source} made.cpp)")
    added = ("CMakeLists.txt", None, "target_sources(llama PRIVATE made.cpp)\n")
    amount = ("amount.txt", None, "int amount() { return 0; }\n")
    standin.commit("Generate", made, added, amount, tokenizing("int amount(); shift += amount();"))
    fault = long_history(standin, ("amount.txt", "return 0", "return 1"))
    done = standin.bisect_command("llama-tokenize ab", "--lean", good="master~19")
    assert (done.named, {step["build"] for step in done.json["path"]}) == ([fault], {"lean"})


@pytest.mark.git
def test_a_trap_in_a_server_or_in_its_help_is_no_failure_of_the_revision(standin, host):
    far = add_unit("far", "int far() { return 0; }\n")
    standin.commit("Move it away", *far, tokenizing("int far(); shift += far();"))
    with Lab(repo=standin.path) as lab:
        tree, name = lab.resources.source.tree("master"), "llama-tokenize"
        lean = Builder(host).build(tree, Level.LEAN, programs=[name])
    trial = Trial(host, Command(name), lean, "", {name: name}, False, 60, None, None, None)
    with pytest.raises(LeftOut, match="far"), trial.started(f"{name} ab") as (server, _):
        server.becomes_healthy(60)
    with pytest.raises(LeftOut, match="far"):
        flags_of(host, lean, lean.program(name))


def status_of(word):
    return {"A": 0, "B": 1}[word]


@pytest.mark.quick
def test_honest_lean_builds_leave_four_full_builds_to_make():
    world = line("A*40 B*24")
    assert told(world.run_command("0", "63", status_of)) == "found 40"
    assert world.real_builds == {"0", "39", "40", "63"}


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(200))
def test_lean_builds_that_lie_never_change_a_commands_culprit(seed):
    rng = random.Random(seed)
    length = rng.randint(17, 60)
    fault, share = rng.randrange(1, length), rng.choice([0.05, 0.3, 1])
    lies = {str(n): rng.choice("AB") for n in range(length) if rng.random() < share}
    world = line(f"A*{fault} B*{length - fault}", on_lean=lies)
    assert told(world.run_command("0", str(length - 1), status_of)) == f"found {fault}"


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2.11", "0.2.90", "0.3.21", "0.3.38"])
def test_a_usual_model_reaches_nothing_that_was_left_out(version, tiny_llama, caplog):
    caplog.set_level("INFO")
    for settings in ({"model": "vocab:llama-spm"}, {"model": tiny_llama, "watch": "output"}):
        with Lab(repo="pypi", lean=True, **settings) as lab:
            [column] = tokenize(lab, version, "a b").columns
        assert (column.probe.level, column.probe.results[0].ok) == ("lean", True)
    assert "Adding" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("yours", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "77"}, 77)])
def test_a_probes_threads_soon_stop_spinning(tiny_llama, monkeypatch, yours, spins):
    for name, value in {"OMP_DISPLAY_ENV": "verbose", **yours}.items():
        monkeypatch.setenv(name, value)
    with Lab(repo="pypi", model=tiny_llama, watch="output", workloads="short", lean=True) as lab:
        [seen] = labs.probe(lab, "0.3.38", "a b").results
    assert f"GOMP_SPINCOUNT = '{spins}'" in seen.get(OWN_LOG)


@pytest.mark.parametrize("version", ["0.2.11", pytest.param("0.3.38", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("release_builds")
def test_the_kernels_that_a_model_asks_for_give_a_full_builds_bits(tmp_path, version):
    model = write_llama(tmp_path / "q4_0.gguf", kind=gguf.GGMLQuantizationType.Q4_0)
    with Lab(repo="pypi", model=model, watch="output", workloads="short") as lab:
        full = labs.probe(lab, version, "the quick brown fox")
        lab.lean = True
        lean = labs.probe(lab, version, "the quick brown fox")
    assert (lean.level, full.level) == ("lean", "full")
    assert lean.results[0].get(LOGITS).numbers == full.results[0].get(LOGITS).numbers


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2.90", "0.3.16"])
def test_upstreams_program_runs_on_a_lean_build(spm, version):
    command = Command(f"llama-tokenize -m '{spm}' -p '{FOX[-1]}' --ids --log-disable")
    with Lab(repo="pypi", command=command, lean=True) as lab:
        probe = labs.probe(lab, version)
    assert (probe.level, probe.results[0].get(OUTPUT).decode().strip()) == ("lean", str(FOX_IDS))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2.90", "0.3.16", "0.3.38"])
def test_upstreams_server_answers_on_a_lean_build(tiny_llama, version, caplog):
    caplog.set_level("INFO")
    body = '{"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "temperature": 0}'
    client = f"curl -s localhost:8080/v1/chat/completions -d '{body}'"
    command = Command(client, serve=f"llama-server -m '{tiny_llama}' --chat-template chatml")
    with Lab(repo="pypi", command=command, lean=True) as lab:
        probe = labs.probe(lab, version)
    assert probe.level == "lean"
    assert json.loads(probe.results[0].get(OUTPUT))["usage"]["completion_tokens"] == 3
    assert caplog.text.count("Adding") <= 2


@pytest.mark.slow
def test_a_template_is_rendered_on_a_lean_build_that_gains_what_it_reaches(caplog):
    caplog.set_level("INFO")
    with Lab(repo="pypi", model="vocab:qwen2", watch="template", lean=True) as lab:
        probe = labs.probe(lab, "0.3.38", [lab.chat([{"role": "user", "content": "hi"}])])
    assert (probe.level, probe.results[0].ids[-3:]) == ("lean", (151644, 77091, 198))
    assert "Adding" in caplog.text


@pytest.mark.quick
def test_an_instance_of_a_cuda_template_gets_a_unit_of_its_own():
    folder = "ggml-cuda/template-instances"
    texts = {
        "ggml-cuda/mmq.cuh": b"#define DECL(type) template void mmq_case<type>(int x)",
        "ggml-cuda/fattn.cuh": b"#define DECL(size) template void fattn_case \\\n <size>()",
        f"{folder}/mmq-q4.cu": b'#include "../mmq.cuh"\nDECL(4);',
        f"{folder}/mmq-q8.cu": b'#include "../mmq.cuh"\nDECL(8);',
        f"{folder}/fattn-64.cu": b'#include "../fattn.cuh"\nDECL(64);',
    }
    tree = Tree({path: File.of(text) for path, text in texts.items()})
    units = [Unit(path, ("-x", "cu"), "ggml-cuda") for path in texts if path.endswith(".cu")]
    reached = ["void mmq_case<(ggml_type)8>(int)", "void other<1>()", "mmq_case(int)"]
    [(unit, file)] = instances(units, tree, reached).items()
    assert (unit.flags, unit.source.rpartition("/")[0]) == (("-x", "cu"), folder)
    assert file.id == blob_id(
        b'#include "../mmq.cuh"\ntemplate void mmq_case<(ggml_type)8>(int);\n'
    )
