"""Shaders are shared between revisions, and lean builds compile few. This runs the real glslc."""

import os
import shutil
import subprocess

import pytest

from llama_bisect import Lab, build
from llama_build.native.shaders import reusing_shaders
from llama_build.tree import REGULAR
from llama_build.upstream import SHADER_GENERATOR
from llama_build.workspace import Workspace, write_file
from support.shaders import (
    BACKEND,
    FACTOR,
    FOLDER,
    SHADER,
    add_shaders,
    counting_glslc,
    installed_glslc,
)
from support.standins import IDS, SHIFTED, add_unit

pytestmark = pytest.mark.git

# The library holds the shader's bytes, between two marks.
EMBED = r"""
find_program(Vulkan_GLSLC_EXECUTABLE glslc)
set(spv ${CMAKE_BINARY_DIR}/scale.spv)
add_custom_command(OUTPUT ${spv} COMMAND ${Vulkan_GLSLC_EXECUTABLE} -fshader-stage=compute -O
    ${CMAKE_SOURCE_DIR}/scale.comp -o ${spv} -DOFFSET=1.0)
file(WRITE ${CMAKE_BINARY_DIR}/embed.cpp
    "asm(\".section .rodata; .incbin \\\"${spv}\\\"; .text\");")
set_source_files_properties(${CMAKE_BINARY_DIR}/embed.cpp PROPERTIES OBJECT_DEPENDS ${spv})
target_sources(llama PRIVATE ${CMAKE_BINARY_DIR}/embed.cpp)
"""


@pytest.fixture(autouse=True)
def glslc_on_the_path(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(installed_glslc(cache / "shaderc")), prepend=os.pathsep)


@pytest.mark.usefixtures("empty_cache")
def test_a_shader_is_reused_until_an_included_file_or_a_flag_changes(standin, tmp_path):
    log, glslc = counting_glslc(tmp_path)

    def compilations(offset, *edits):
        """Each call is a new run, on a new revision."""
        standin.commit("Edit", *edits)
        with Lab(repo=standin.path, defines={"CMAKE_PROGRAM_PATH": str(glslc.parent)}) as lab:
            library = build(lab, "master").library.read_bytes()
        words = ["-fshader-stage=compute", "-O", "scale.comp", "-o", "-", f"-DOFFSET={offset}"]
        assert subprocess.check_output(["glslc", *words], cwd=standin.path) in library
        return len(log.read_text())

    files = ("scale.comp", None, SHADER), ("factor.glsl", None, "#define FACTOR 2.0\n")
    assert compilations("1.0", ("CMakeLists.txt", None, EMBED), *files) == 1
    assert compilations("1.0", ("README.md", None, "More.\n")) == 1
    assert compilations("1.0", ("factor.glsl", "2.0", "3.0")) == 2
    assert compilations("1.0", ("factor.glsl", "3.0", "2.0")) == 2
    assert compilations("5.0", ("CMakeLists.txt", "OFFSET=1.0", "OFFSET=5.0")) == 3
    # Along a search path, a new file can hide the one that was read.
    searching = "CMakeLists.txt", "OFFSET=5.0", "OFFSET=5.0 -I${CMAKE_SOURCE_DIR}/include"
    assert compilations("5.0", searching) == 4
    assert compilations("5.0", ("README.md", None, "Still more.\n")) == 5


def test_a_reused_shader_still_tells_the_build_which_files_it_read(host, tmp_path):
    """A graft goes on in a kept folder, where only that makes a changed shader anew."""
    log, glslc = counting_glslc(tmp_path)
    for name in ("first", "second"):
        workspace = Workspace(tmp_path / name)
        cache = f"Vulkan_GLSLC_EXECUTABLE:FILEPATH={glslc}\n"
        texts = {"build/CMakeCache.txt": cache, "source/a.comp": SHADER}
        for path, text in (texts | {"source/factor.glsl": "#define FACTOR 2.0\n"}).items():
            write_file(workspace.root / path, text.encode(), REGULAR)
        words = ["-fshader-stage=compute", workspace.source / "a.comp", "-DOFFSET=1.0"]
        words += ["-o", workspace.build / "a.spv", "-MD", "-MF", "a.d"]
        with reusing_shaders(host, workspace) as settings:
            subprocess.run([*settings.values(), *words], cwd=workspace.build, check=True)
        target, *read = (workspace.build / "a.d").read_text().split()
        assert target == f"{workspace.build}/a.spv:"
        assert sorted(read) == [f"{workspace.source}/{it}" for it in ("a.comp", "factor.glsl")]
    assert len(log.read_text()) == 1


@pytest.mark.skipif(not shutil.which("flock"), reason="flock is not installed")
@pytest.mark.usefixtures("empty_cache")
def test_builds_side_by_side_compile_a_shader_once(standin, tmp_path):
    log, glslc = counting_glslc(tmp_path, "sleep 1")
    files = ("scale.comp", None, SHADER), ("factor.glsl", None, "#define FACTOR 2.0\n")
    revisions = [standin.commit("Add", ("CMakeLists.txt", None, EMBED), *files), standin.notes(1)]
    with Lab(repo=standin.path, defines={"CMAKE_PROGRAM_PATH": str(glslc.parent)}) as lab:
        lab.resources.host.each(lambda revision: build(lab, revision), revisions)
    assert len(log.read_text()) == 1


def lean(standin, **env):
    return standin.tokenize("--backend", "vulkan", "--lean", DEVICES=1, **env)


@pytest.fixture
def backend(standin):
    (standin.path / FOLDER).mkdir(parents=True)
    return lambda *how: standin.commit("Add Vulkan", *add_shaders(*how))


@pytest.mark.parametrize("lengths_in_the_header", [False, True])
@pytest.mark.usefixtures("empty_cache")
def test_a_lean_build_compiles_the_family_of_shaders_that_is_reached(
    standin, backend, tmp_path, lengths_in_the_header
):
    log, glslc = counting_glslc(tmp_path)

    def seen(*edits):
        standin.commit("Edit", *edits)
        done = lean(standin, CMAKE_PROGRAM_PATH=glslc.parent)
        assert "Adding grow_f32_data to the lean build" in done.err
        assert done.json["build"] == "lean"
        return done.ids, len(log.read_text())

    backend(lengths_in_the_header)
    assert seen(("README.md", None, "Some.\n")) == (IDS, 2)
    assert seen(("README.md", None, "More.\n")) == (IDS, 2)
    assert seen((FACTOR, "2.0", "3.0")) == (SHIFTED, 4)
    assert seen((SHADER_GENERATOR, "1.0", "5.0")) == (IDS, 5)


def test_a_shaders_fault_is_guessed_on_lean_builds_and_proven_on_full_ones(standin, backend):
    good = backend()
    standin.notes(1)
    fault = standin.commit("Grow more", (FACTOR, "2.0", "3.0"))
    done = standin.bisect("--backend", "vulkan", good=good, DEVICES=1)
    assert (done.named, done.json["proven"]) == ([fault], True)
    assert f"Likely, by lean builds: The first bad revision is {fault[:10]}" in done.err


def test_a_tree_that_opens_all_shaders_gets_a_full_build(standin, backend):
    backend()
    standin.commit("Edit", (BACKEND, "pipeline->compiled", "nothing"))
    done = lean(standin)
    assert "The lean build will not do: it needs all of its shaders" in done.err
    assert (done.ids, done.json["build"]) == (IDS, "full")


def test_only_a_full_build_says_that_a_shader_does_not_compile(standin, backend):
    backend()
    standin.commit("Edit", (FACTOR, None, "broken\n"))
    done = lean(standin)
    assert "The lean build will not do: the shader grow_f32" in done.err
    assert "does not build: " in done.json["results"][0]["detail"]


def test_a_search_for_devices_that_meets_a_trap_has_the_build_extended(standin, backend):
    backend()
    at_the_start = BACKEND, None, "extern int verbosity;\nint is_verbose = verbosity;\n"
    standin.commit("Log", *add_unit("debug", "int verbosity = 1;\n"), at_the_start)
    done = lean(standin)
    assert "Adding verbosity to the lean build" in done.err
    assert done.ids == IDS
