"""Arguments, as a report quotes them for a shell."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_bisect.quoting import shell_word

pytestmark = pytest.mark.quick


@given(
    st.text("'\"\\$`! \n\x1béa").map(str.encode)
    | st.binary().filter(lambda data: b"\0" not in data)
)
def test_any_argument_survives_the_shell(data):
    assert (
        subprocess.check_output(["bash", "-c", f"printf %s {shell_word(os.fsdecode(data))}"])
        == data
    )
