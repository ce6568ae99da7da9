"""Nothing but a build's own files is loaded."""

import os
import subprocess

import pytest

from support.command import cli
from support.standins import FAULT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it compiles a plug-in with cc")

LEAVES_A_MARK = """
#include <stdio.h>
__attribute__((constructor)) static void start(void) { fclose(fopen(MARK, "w")); }
"""


@pytest.mark.parametrize("name", ["libggml-cuda.so", "named by the variable.so"])
def test_a_templates_server_loads_no_other_plug_in(name, tiny_llama, tmp_path):
    mark = tmp_path / "loaded"
    command = ["cc", "-shared", "-fPIC", f'-DMARK="{mark}"', "-xc", "-", "-o", tmp_path / name]
    subprocess.run(command, input=LEAVES_A_MARK.encode(), check=True)
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "hi"}]')
    given = ("--repo", "conda-forge", "--watch", "template", "--model", tiny_llama, "--json")
    given += ("--chat-template", "chat.jinja", "--chat", "chat.json")
    env = {"GGML_BACKEND_PATH": tmp_path / name} if "variable" in name else {}
    done = cli("compare", "b8224", *given, cwd=tmp_path, **env)
    assert done.json["columns"][0]["results"][0]["outcome"] == "ok"
    assert not mark.exists()


def test_a_command_does_not_see_a_plug_in_in_its_folder(standin, tmp_path):
    fault = standin.commit("Fault", FAULT)
    (tmp_path / "libggml-cpu-haswell.so").touch()
    done = standin.bisect_command("ls | grep -c ggml; llama-tokenize ab", cwd=tmp_path)
    assert (done.named, done.json["changes"][0]["after"]["output"]) == ([fault], "0\n98 99\n")
