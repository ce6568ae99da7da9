"""The manual's examples, run as they are written."""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from llama_bisect.cli.commands import cli
from support import examples, llamas
from support.command import COMMAND

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a person, a cluster, a clone, builds, a hub's model or an earlier command's file.
HAS_A_TEST_OF_ITS_OWN = re.compile(r"mine\.json|--scheduler| check |build-old|MODEL|user/|\.npz")


def transcripts():
    """Each section's `console` blocks, as pairs of a command and lines of its output."""
    for page in PAGES:
        for title, text in re.findall(
            r"(?m)^#+ (.*)\n((?:(?!#+ ).*\n)*)", page.read_text(encoding="utf-8")
        ):
            blocks = "".join(re.findall(r"(?s)```console\n(.*?)```", text)).replace("\\\n", "")
            if steps := re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks):
                yield pytest.param(steps, id=title)


def commands_without_output():
    """Those of the `sh` blocks, each only once."""
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", "")
    commands = dict.fromkeys(re.findall(r"(?m)^llama-bisect .*", blocks))
    return [command for command in commands if not HAS_A_TEST_OF_ITS_OWN.search(command)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return examples.write_all(tmp_path_factory.mktemp("recipes"))


@pytest.mark.slow
@pytest.mark.parametrize("steps", list(transcripts()))
def test_commands_print_what_the_manual_shows(steps, folder, request):
    """A sweep over some twenty real trees. Each feature in it has a cheaper test of its own."""
    if "smollm2-Q8_0.gguf" in steps[0][0]:
        examples.write_with_weights(folder, request.getfixturevalue("torch_python"))
    if "@vulkan" in steps[0][0]:
        request.getfixturevalue("llvmpipe")
    for command, shown in steps:
        done = subprocess.run(["bash", "-ec", command], cwd=folder, capture_output=True, text=True)
        assert done.returncode == (1 if command.endswith("# exits 1") else 0), done.stderr
        output = " ".join(done.stdout.split())
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert re.search(pattern, output), f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("command", commands_without_output())
def test_commands_shown_without_output_reach_a_verdict(command, tmp_path):
    """conda-forge's builds stand in for upstream's history, and a tiny model for the user's."""
    if "node-llama-cpp" in command and not shutil.which("npm"):
        pytest.skip("it needs npm")
    template = examples.write_qwens_template(tmp_path).read_text(encoding="utf-8")
    llamas.write_llama(tmp_path / "model.gguf", template=template)
    for name in ("chat.json", "request.json"):
        (tmp_path / name).write_text(json.dumps(examples.REQUEST))
    (tmp_path / "report.md").write_text(
        "### Name and Version\n\nversion: 8646 (0c58ba33)\n\n### Command line\n\n"
        "```shell\nllama-server -m large.gguf -c 512\n```\n\n"
        "### Problem description & steps to reproduce\n\nIt works in b8606.\n"
    )
    words = ["b9222" if word == "master" else word for word in shlex.split(command)]
    words += ["--repo", "conda-forge"] * ("--repo" not in words)
    done = subprocess.run([*words, "--json"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    result = json.loads(done.stdout)
    print(result.get("message"))
    assert result.get("status") not in ("untestable", "good-fails", "model-too-new", "unstable")


@pytest.mark.usefixtures("release_builds")
def test_the_python_examples(tmp_path, monkeypatch, vocabularies, tiny_llama):
    shutil.copy(vocabularies() / "ggml-vocab-llama-bpe.gguf", tmp_path / "llama-bpe.gguf")
    shutil.copy(tiny_llama, tmp_path / "tiny.gguf")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/python.md").read_text(encoding="utf-8").replace("```", "")
    test = doctest.DocTestParser().get_doctest(text, {}, "python.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert failed == 0 < attempted


@pytest.mark.quick
def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for command in cli.commands.values():
        for option in command.params:
            name = (option.secondary_opts or option.opts)[0]
            assert not name.startswith("-") or f"`{name}" in manual


@pytest.mark.quick
def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, anchor)


@pytest.mark.quick
def test_each_symptom_has_valid_options():
    rows = re.findall(r"(?m)^\| \[.*recipes\.md#.*\| `(.*)` \|$", PAGES[0].read_text("utf-8"))
    assert len(rows) > 5
    for options in rows:
        cli.commands["run"].make_context("run", ["--bad", "B", *shlex.split(options)])


@pytest.mark.quick
def test_shell_completion():
    env = {
        "_LLAMA_BISECT_COMPLETE": "bash_complete",
        "COMP_WORDS": "llama-bisect run --expl",
        "COMP_CWORD": "2",
    }
    assert (
        subprocess.check_output(COMMAND, env={**os.environ, **env}, text=True)
        == "plain,--explain\n"
    )
