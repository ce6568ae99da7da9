"""A Vulkan backend for the stand-in, with a generator of shaders that writes as upstream's does."""

import json
import shutil
import subprocess
import sys

from filelock import FileLock

from llama_build.prebuilt import conda_child
from llama_build.prebuilt.conda_settings import channel_url
from llama_build.upstream import SHADER_GENERATOR
from support.standins import add_vulkan, tokenizing

FOLDER = SHADER_GENERATOR.rpartition("/")[0]
BACKEND = "ggml/src/ggml-vulkan/ggml-vulkan.cpp"
FACTOR = f"{FOLDER}/factor.glsl"
SHADER = """#version 450
#include "factor.glsl"
layout(binding = 0) buffer Values { float values[]; };
void main() { values[0] *= FACTOR + OFFSET; }
"""
# It is Python, whatever its name says. Until October 2025 the header held the lengths.
_GENERATOR = r"""
import os, subprocess, sys
glslc, in_the_header = sys.argv[1], {in_the_header}
header, source = open("shaders.hpp", "w"), open("shaders.comp.cpp", "w")
print("#include <stdint.h>", file=header)
print('#include "shaders.hpp"', file=source)
for name, offset in {{"grow_f16": 0.0, "grow_f32": 1.0, "grow_f32_wide": 9.0}}.items():
    words = ["-fshader-stage=compute", "-O", os.path.dirname(__file__) + "/grow.comp"]
    subprocess.run([glslc, *words, "-o", name + ".spv", f"-DOFFSET={{offset}}"], check=True)
    data = open(name + ".spv", "rb").read()
    length = f"const uint64_t {{name}}_len = {{len(data)}};"
    print(length if in_the_header else f"extern const uint64_t {{name}}_len;", file=header)
    print("" if in_the_header else length, file=source)
    array = "const " * (not in_the_header) + f"unsigned char {{name}}_data[{{len(data)}}]"
    print(f"extern {{array}};", file=header)
    print(array, "= {{\n" + ",".join(map(hex, data)) + "\n}};", file=source)
print("extern const uint64_t grow_len[2];", file=header)
print("const uint64_t grow_len[2] = {{grow_f16_len, grow_f32_len}};", file=source)
"""
_BACKEND = """// It looks at pipeline->compiled.
#include <string.h>
#include "shaders.hpp"
bool grows_fourfold() {
    const float four = 4;
    return memmem(grow_f32_data, grow_len[1], &four, sizeof four);
}
"""
_CMAKE = f"""
find_program(Vulkan_GLSLC_EXECUTABLE glslc)
set(folder ${{CMAKE_BINARY_DIR}}/ggml-vulkan)
file(MAKE_DIRECTORY ${{folder}})
file(GLOB shaders ${{CMAKE_SOURCE_DIR}}/{FOLDER}/*)
add_custom_command(OUTPUT ${{folder}}/shaders.comp.cpp WORKING_DIRECTORY ${{folder}} COMMAND
    {sys.executable} ${{CMAKE_SOURCE_DIR}}/{SHADER_GENERATOR} ${{Vulkan_GLSLC_EXECUTABLE}}
    DEPENDS ${{shaders}})
add_library(ggml-vulkan {BACKEND} ${{folder}}/shaders.comp.cpp)
target_include_directories(ggml-vulkan PRIVATE ${{folder}})
target_link_libraries(llama ggml-vulkan)
"""


def add_shaders(lengths_in_the_header=False):
    """The ids are shifted by one if the shader `grow_f32` multiplies by four."""
    return (
        *add_vulkan(),
        (SHADER_GENERATOR, None, _GENERATOR.format(in_the_header=lengths_in_the_header)),
        (f"{FOLDER}/grow.comp", None, SHADER),
        (FACTOR, None, "#define FACTOR 2.0\n"),
        (BACKEND, None, _BACKEND),
        ("CMakeLists.txt", None, _CMAKE),
        tokenizing("bool grows_fourfold(); shift += grows_fourfold();"),
    )


def _ask_conda(job, **arguments):
    request = json.dumps({"job": job, "arguments": arguments}, default=str)
    command = [sys.executable, "-P", conda_child.__file__]
    answer = json.loads(subprocess.check_output(command, input=request, text=True))
    assert "result" in answer, answer
    return answer["result"]


def installed_glslc(folder):
    """The folder that holds conda-forge's glslc. The first worker to ask installs it."""
    prefix, done = folder / "prefix", folder / "done"
    with FileLock(folder / "lock"):
        if not done.exists():
            channel = {"channel": channel_url(), "listings": folder / "listings", "headers": {}}
            packages = _ask_conda("solve", spec="shaderc", **channel)
            places = {"cache": folder / "packages", "folder": prefix, "final_place": prefix}
            _ask_conda("install", packages=packages, **places)
            done.touch()
    return prefix / "bin"


def counting_glslc(folder, then=":"):
    """A file that gets a line for each shader that is compiled, and the compiler that writes it."""
    log, glslc = folder / "compiled", folder / "bin/glslc"
    glslc.parent.mkdir()
    note = f'case "$*" in --version) ;; *) echo >> {log}; {then};; esac'
    glslc.write_text(f'#!/bin/sh\n{note}\nexec {shutil.which("glslc")} "$@"\n')
    glslc.chmod(0o755)
    return log, glslc
