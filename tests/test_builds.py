"""A cached build behaves as one made from nothing, whatever changed."""

import os
import platform
import random
import shutil
import subprocess

import pytest

from llama_bisect import Lab, build, tokenize
from llama_build import Level
from llama_build.native.toolchain import Toolchain
from support.command import cli, wrapper
from support.standins import FAULT, IDS, SHIFTED, TEXT, VOCAB, cmake, tokenizing

COMMENT = (VOCAB, None, "// A comment.\n")
# The script writes a header into the build folder, from a file that CMake never hears of.
SCRIPT = """#!/bin/sh
mkdir -p "$1/made" && echo "#define SHIFT $(cat "$(dirname "$0")/amount.txt")" > "$1/made/shift.h"
"""
RUN_SCRIPT = cmake(
    "execute_process(COMMAND ${CMAKE_SOURCE_DIR}/scripts/make.sh ${CMAKE_BINARY_DIR})\n"
    "include_directories(${CMAKE_BINARY_DIR}/made)"
)


def ids_of(repo, full=False, **settings):
    """A run in this process, which saves the second that the command takes to start."""
    with Lab(repo=repo.path, model=repo.model, lean=not full, **settings) as lab:
        return list(tokenize(lab, "master", TEXT).results[0].ids)


def write(repo, path, text, mode=0o644):
    file = repo.path / path
    file.parent.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)
    file.write_text(text)
    file.chmod(mode)


def link(repo, path, target):
    (repo.path / path).unlink(missing_ok=True)
    (repo.path / path).symlink_to(target)


def shift(amount):
    return f"#define SHIFT {amount}\n"


def two_settings(repo):
    for amount in (0, 1):
        write(repo, f"settings/{amount}.h", shift(amount))


def hiding_header(repo):
    yield
    write(repo, "src/shift.h", shift(1))


def retargeted_link(repo):
    two_settings(repo)
    link(repo, "include/shift.h", "../settings/0.h")
    yield
    link(repo, "include/shift.h", "../settings/1.h")


def link_behind_a_link(repo):
    two_settings(repo)
    link(repo, "settings/chosen.h", "0.h")
    link(repo, "include/shift.h", "../settings/chosen.h")
    yield
    link(repo, "settings/chosen.h", "1.h")


def file_that_a_script_reads(repo):
    write(repo, "scripts/make.sh", SCRIPT, 0o755)
    write(repo, "scripts/amount.txt", "0")
    repo.edit(*RUN_SCRIPT)
    yield
    write(repo, "scripts/amount.txt", "1")


def mode_of_a_script(repo):
    write(repo, "scripts/make.sh", SCRIPT)
    write(repo, "scripts/amount.txt", "1")
    repo.edit(*RUN_SCRIPT)
    yield
    (repo.path / "scripts/make.sh").chmod(0o755)


def header_that_is_only_tested_for(repo):
    repo.edit(*tokenizing('\n#define NAME "flag.h"\n#if __has_include(NAME)\nshift++;\n#endif'))
    yield
    write(repo, "include/flag.h", "")


def header_made_while_building(repo):
    write(repo, "scripts/make.sh", SCRIPT, 0o755)
    write(repo, "scripts/amount.txt", "0")
    command = "COMMAND ${CMAKE_SOURCE_DIR}/scripts/make.sh ${CMAKE_BINARY_DIR}"
    repo.edit(*cmake(f"add_custom_command(OUTPUT made/shift.h {command})"))
    repo.edit("CMakeLists.txt", "add_library(llama ", "add_library(llama made/shift.h ")
    repo.edit("CMakeLists.txt", "PUBLIC include", "PUBLIC ${CMAKE_BINARY_DIR}/made include")
    yield
    write(repo, "scripts/amount.txt", "1")


def source_that_cmake_rewrites(repo):
    write(repo, "amount.txt", "0")
    repo.edit(*cmake('file(READ amount.txt N)\nfile(WRITE include/shift.h "#define SHIFT ${N}")'))
    yield
    write(repo, "amount.txt", "1")


def file_that_the_assembler_reads(repo):
    write(repo, "amount.txt", "0")
    repo.edit(*cmake("add_compile_options(-I${CMAKE_SOURCE_DIR})"))
    repo.edit(VOCAB, "extern int", 'asm("amount: .incbin \\"amount.txt\\"");\nextern int')
    repo.edit(
        VOCAB, "extern int", 'extern char amount __attribute__((visibility("hidden")));\nextern int'
    )
    repo.edit(*tokenizing("shift += amount - '0';"))
    yield
    write(repo, "amount.txt", "1")


def plant(repo, scene):
    """Return the good commit and the fault.

    A search builds the fault right after a good commit, and only a later one edits the tokenizer.
    """
    steps = scene(repo)
    next(steps)
    good = repo.commit("Prepare")
    for _ in range(2):
        repo.commit("Harmless", ("unused.h", None, "\n"))
    next(steps, None)
    fault = repo.commit("Fault")
    repo.commit("Comment", COMMENT)
    return good, fault


@pytest.mark.parametrize(
    ("scene", "level"),
    [
        (hiding_header, "lean"),
        (link_behind_a_link, "lean"),
        (file_that_a_script_reads, "lean"),
        (mode_of_a_script, "lean"),
        (header_that_is_only_tested_for, "lean"),
        (header_made_while_building, "lean"),
        (source_that_cmake_rewrites, "lean"),
        (file_that_the_assembler_reads, "lean"),
        (hiding_header, "full"),
        (retargeted_link, "full"),
        (file_that_the_assembler_reads, "full"),
    ],
)
def test_no_change_escapes_a_build(standin, scene, level):
    good, fault = plant(standin, scene)
    with Lab(repo=standin.path, model=standin.model, lean=level == "lean", jobs=1) as lab:
        seen = [list(tokenize(lab, commit, TEXT).results[0].ids) for commit in (good, fault)]
    assert seen == [IDS, SHIFTED]


@pytest.mark.parametrize("scene", [hiding_header, retargeted_link])
def test_a_command_is_bisected_to_a_change_that_ninja_would_miss(standin, scene):
    """The library is declared in `src/`, as upstream's is: `cmake --fresh` keeps those objects."""
    library = "add_library(llama src/llama.cpp src/llama-vocab.cpp)"
    standin.edit("CMakeLists.txt", library, "add_subdirectory(src)")
    standin.edit("src/CMakeLists.txt", None, library.replace("src/", ""))
    good, fault = plant(standin, scene)
    assert standin.bisect_command("llama-tokenize ab", good=good).named == [fault]


def test_builds_side_by_side_compile_a_common_unit_once(standin, empty_cache, tmp_path):
    log = tmp_path / "compiled"
    script = f'case "$*" in *" -c "*llama.cpp" "*) echo >> {log}; sleep 1;; esac'
    standin.commit("Fault", FAULT)
    given = ("--repo", standin, *standin.input, "--fail-if-different", "--jobs", 2)
    assert cli("compare", standin.base, "master", *given, **wrapper(tmp_path, "c++", script)).status
    assert log.read_text() == "\n"


def edit_at_random(repo, rng):
    """Change, in one of many ways, what `#include "shift.h"` may lead to."""
    places = ["src/shift.h", "first/shift.h", "settings/0.h", "settings/1.h", "settings/2.h"]
    place, other = rng.sample(places, 2)
    path, script = repo.path / place, repo.path / "scripts/make.sh"
    path.parent.mkdir(exist_ok=True)
    kind = rng.choice(["add", "add", "remove", "link", "rename", "mode", "read", "script", "cmake"])
    if kind == "add":
        write(repo, place, shift(rng.randrange(100)))
    elif kind == "remove":
        path.unlink(missing_ok=True)
    elif kind == "link":
        link(
            repo, place, f"../{rng.choice([p for p in places if p > place] or ['include/shift.h'])}"
        )
    elif kind == "rename" and (repo.path / other).is_file():
        write(repo, place, (repo.path / other).read_text())
        (repo.path / other).unlink()
    elif kind == "mode":
        script.chmod(script.stat().st_mode ^ 0o111)
    elif kind == "read":
        write(repo, "scripts/amount.txt", str(rng.randrange(100)))
    elif kind == "script":
        script.write_text(SCRIPT.replace("SHIFT ", f"SHIFT {rng.randrange(100)} + "))
    else:
        order = rng.choice(["BEFORE", "AFTER"])
        write(repo, "more.cmake", f"include_directories({order} first)\n")
    return f"{kind} {place}"


def built_by_hand(repo, folder):
    """The ids from CMake and the compiler alone, in a new folder."""
    shutil.rmtree(folder, ignore_errors=True)
    for command in (["-GNinja", "-S", repo.path, "-B", folder], ["--build", folder]):
        subprocess.run(["cmake", *command], check=True, capture_output=True)
    return tuple(map(int, subprocess.check_output([folder / "llama-tokenize", TEXT]).split()))


@pytest.mark.parametrize(
    ("seed", "commits"),
    [
        (1, 4),
        *(pytest.param(n, 60, marks=pytest.mark.slow) for n in (2, 3, 4)),
    ],
)
def test_after_random_edits_each_cached_build_behaves_as_one_from_nothing(
    standin, tmp_path, seed, commits
):
    rng, answers = random.Random(seed), set()
    write(standin, "scripts/make.sh", SCRIPT)
    write(standin, "scripts/amount.txt", "7")
    write(standin, "more.cmake", "include_directories(first)\n")
    standin.commit("Prepare", RUN_SCRIPT, cmake("include(more.cmake)"))
    settings = {"repo": standin.path, "model": standin.model}
    with Lab(**settings, lean=True) as lean, Lab(**settings) as full:
        for _ in range(commits):
            commit = standin.commit(", ".join(edit_at_random(standin, rng) for _ in range(3)))
            right = built_by_hand(standin, tmp_path / "by hand")
            answers.add(right)
            for lab, level in ((lean, "lean"), (full, "full")):
                probe = tokenize(lab, commit, TEXT).columns[0].probe
                assert (probe.level, probe.results[0].ids) == (level, right), standin.git(
                    "log", "--stat"
                )
    assert len(answers) > 2


def test_an_edited_toolchain_file_is_honoured_and_so_is_what_it_includes(standin, tmp_path):
    standin.commit("Prepare", tokenizing("shift += EXTRA;"))
    (tmp_path / "toolchain.cmake").write_text(f"include({tmp_path}/more.cmake)\n")
    defines = {"CMAKE_TOOLCHAIN_FILE": f"{tmp_path}/toolchain.cmake"}
    for amount, right in ((0, IDS), (1, SHIFTED)):
        (tmp_path / "more.cmake").write_text(f"set(CMAKE_CXX_FLAGS_INIT -DEXTRA={amount})\n")
        assert ids_of(standin, defines=defines) == right


@pytest.mark.parametrize("full", [False, True])
def test_a_compilers_own_arguments_are_honoured(standin, monkeypatch, full):
    standin.commit("Prepare", tokenizing("\n#ifdef EXTRA\nshift++;\n#endif"))
    monkeypatch.setenv("CXX", "c++ -DEXTRA")
    assert ids_of(standin, full=full) == SHIFTED


def test_a_build_for_another_processor_is_not_reused(standin, tmp_path, monkeypatch):
    standin.commit("Prepare", tokenizing("shift += PROCESSOR;"))
    env = wrapper(tmp_path, "c++", 'set -- "-DPROCESSOR=$PROCESSOR" "$@"')
    monkeypatch.setenv("PATH", env["PATH"])
    for number, right in (("0", IDS), ("1", SHIFTED)):
        monkeypatch.setenv("PROCESSOR", number)
        assert ids_of(standin, full=True) == right


@pytest.mark.parametrize("level", [Level.LEAN, Level.FULL])
def test_a_changed_system_header_gives_a_new_build(standin, tmp_path, monkeypatch, level):
    header = tmp_path / "system/sys/amount.h"
    header.parent.mkdir(parents=True)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path / "system"))
    standin.commit("Prepare", tokenizing("\n#include <sys/amount.h>\n"))
    for amount, right in ((0, IDS), (1, SHIFTED)):
        header.write_text(f"shift += {amount};\n")
        with Lab(repo=standin.path, model=standin.model, lean=level == Level.LEAN) as lab:
            probe = tokenize(lab, "master", TEXT).columns[0].probe
        assert (probe.level, list(probe.results[0].ids)) == (level, right)


@pytest.mark.parametrize(
    ("variables", "defines"),
    [
        ({"C_INCLUDE_PATH": "{}/include"}, {}),
        ({"CXXFLAGS": "-isystem {}/include"}, {}),
        ({}, {"CMAKE_CXX_FLAGS": "-I{}/include"}),
        ({"CMAKE_PREFIX_PATH": "{}"}, {}),
        ({}, {"CMAKE_PREFIX_PATH": "/nowhere;{}"}),
        ({"VULKAN_SDK": "{}"}, {}),
    ],
    ids=str,
)
def test_headers_count_wherever_a_build_may_find_them(
    host, tmp_path, monkeypatch, variables, defines
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    defines = {name: value.format(tmp_path) for name, value in defines.items()}
    (tmp_path / "include").mkdir()
    (tmp_path / "include/loop").symlink_to(".")
    (tmp_path / "include/linked.h").symlink_to("../elsewhere.h")
    keys = [Toolchain(host, defines, "vulkan").key for _ in range(2)]
    (tmp_path / "elsewhere.h").touch()
    assert keys[0] == keys[1] != Toolchain(host, defines, "vulkan").key


def test_the_current_folder_and_the_cache_hold_no_system_headers(host, tmp_path, monkeypatch):
    """An empty part of a search path, which `CPATH=$CPATH:...` leaves, means the current folder."""
    for folder in (tmp_path / "work", host.cache.root / "more"):
        folder.mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("CPATH", f":{host.cache.root}")
    before = Toolchain(host, {}).key
    for folder in (tmp_path / "work", host.cache.root / "more"):
        (folder / "new.h").touch()
    assert Toolchain(host, {}).key == before


def test_a_variable_counts_if_it_can_change_a_build(host, monkeypatch):
    def counts(name):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            return Toolchain(host, {}).key != usual

    usual = Toolchain(host, {}).key
    weighty = ["LD_RUN_PATH", "CMAKE_LIBRARY_PATH", "PKG_CONFIG_PATH", "NVCC_APPEND_FLAGS"]
    assert list(filter(counts, [*weighty, "CMAKE_BUILD_PARALLEL_LEVEL", "EDITOR"])) == weighty


def test_where_a_build_was_made_does_not_show_in_its_output(standin):
    standin.commit("Prepare", tokenizing("puts(__FILE__);"))
    last = standin.commit("Comment", COMMENT)
    with Lab(repo=standin.path) as lab:
        build(lab, "master^", targets=["llama-tokenize"])
    done = standin.bisect_command("llama-tokenize ab", good="master^", bad=last)
    assert done.json["status"] == "no-change"


def test_the_web_page_is_not_downloaded_unless_asked_for(standin, tmp_path):
    fetch = f'if(LLAMA_USE_PREBUILT_UI)\nfile(TOUCH "{tmp_path}/fetched")\nendif()'
    standin.commit("Add a page", cmake(f'option(LLAMA_USE_PREBUILT_UI "" ON)\n{fetch}'))
    for defines in ({}, {"LLAMA_USE_PREBUILT_UI": "ON"}):
        with Lab(repo=standin.path, defines=defines) as lab:
            build(lab, "master", targets=["llama-tokenize"])
        assert (tmp_path / "fetched").exists() == bool(defines)


def test_without_glibc_the_full_build_is_used(standin, monkeypatch):
    def refuse(_name):  # as musl does
        raise OSError(22, "Invalid argument")

    monkeypatch.setattr(os, "confstr", refuse)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1.2"))
    with Lab(repo=standin.path, model=standin.model, lean=True) as lab:
        probe = tokenize(lab, "master", TEXT).columns[0].probe
    assert (probe.level, list(probe.results[0].ids)) == ("full", IDS)


@pytest.mark.parametrize(
    ("edit", "cure"),
    [
        (("CMakeLists.txt", "VERSION 3.14", "VERSION 3.1"), "CMake 4 refuses"),
        ((VOCAB, "#include", "uint32_t early;\n#include"), "<cstdint>"),
        ((VOCAB, "#include", "auto early = std::chrono::seconds(1);\n#include"), "<chrono>"),
    ],
)
def test_a_workaround_is_applied_when_its_error_shows(standin, empty_cache, caplog, edit, cure):
    standin.commit("Rely on an old tool", edit)
    caplog.set_level("INFO", "llama_build")
    for is_first_run in (True, False):
        caplog.clear()
        assert ids_of(standin) == IDS
        assert (cure in caplog.text) == is_first_run
