"""A shader is compiled once for all revisions in which it is the same, with the real glslc."""

import shutil
import subprocess

import pytest

from llama_bisect import Lab, build

pytestmark = [
    pytest.mark.git,
    pytest.mark.skipif(not shutil.which("glslc"), reason="glslc is not installed"),
]

SHADER = """#version 450
#include "factor.glsl"
layout(binding = 0) buffer Values { float values[]; };
void main() { values[0] *= FACTOR + OFFSET; }
"""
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


def counting_glslc(folder, then=":"):
    """A file that gets a line for each shader that is compiled, and the compiler that writes it."""
    log, glslc = folder / "compiled", folder / "bin/glslc"
    glslc.parent.mkdir()
    note = f'case "$*" in *-E|--version) ;; *) echo >> {log}; {then};; esac'
    glslc.write_text(f'#!/bin/sh\n{note}\nexec {shutil.which("glslc")} "$@"\n')
    glslc.chmod(0o755)
    return log, glslc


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
    assert compilations("5.0", ("CMakeLists.txt", "OFFSET=1.0", "OFFSET=5.0")) == 3


@pytest.mark.skipif(not shutil.which("flock"), reason="flock is not installed")
@pytest.mark.usefixtures("empty_cache")
def test_builds_side_by_side_compile_a_shader_once(standin, tmp_path):
    log, glslc = counting_glslc(tmp_path, "sleep 1")
    files = ("scale.comp", None, SHADER), ("factor.glsl", None, "#define FACTOR 2.0\n")
    revisions = [standin.commit("Add", ("CMakeLists.txt", None, EMBED), *files), standin.notes(1)]
    with Lab(repo=standin.path, defines={"CMAKE_PROGRAM_PATH": str(glslc.parent)}) as lab:
        lab.resources.host.each(lambda revision: build(lab, revision), revisions)
    assert len(log.read_text()) == 1
