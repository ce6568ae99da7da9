"""Arguments, as a report quotes them for a shell."""

import os
import shutil
import subprocess

import pytest
from hypothesis import example, given, strategies as st

from llama_build.system import shells

pytestmark = pytest.mark.quick

AWKWARD = st.text("'\"\\$`!%-=~#) \n\x01\x7f\x1b\u200bé7a").map(str.encode)
ARGUMENTS = st.lists(AWKWARD | st.binary().filter(lambda data: b"\0" not in data), min_size=1)


@pytest.fixture(scope="module", params=["sh", "dash", "bash", "zsh"])
def shell(request):
    return shutil.which(request.param) or pytest.skip(f"{request.param} is not installed")


def words(arguments):
    """A command that prints each argument, and a NUL after it."""
    return ["printf", r"%s\000", *map(os.fsdecode, arguments)]


def received(shell, command):
    return subprocess.check_output([shell, "-c", command]).split(b"\0")[:-1]


@given(ARGUMENTS)
@example([b"a\nb", b"=ls", b"-\t", b"\n", b"a\n\n", b"\x1b7", b""])
def test_any_argument_survives_the_shell(shell, arguments):
    assert received(shell, " ".join(map(shells.sh_word, words(arguments)))) == arguments


@given(ARGUMENTS)
@example([b"\n", b"a\tb\n\n", b"$nl"])
def test_any_command_is_one_printable_line(shell, arguments):
    command = shells.sh_command(words(arguments))
    assert command.isprintable()
    assert received(shell, command) == arguments


def test_a_command_stays_readable():
    command = shells.sh_command(["run", "a b", "Việt\n\tNam"])
    assert command == r"""run 'a b' "$(printf 'Việt\n\tNam')" """.rstrip()
