"""The project as users install it, and with the oldest version of each dependency."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support.command import FOX, FOX_IDS, FOX_WRONG_IDS, Done
from support.servers import serve

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", "uv", "pipx"], check=True)
    return folder


@pytest.fixture(scope="module")
def install(tools, tmp_path_factory):
    """Gives the `bin` folder of a new environment."""

    def install(requirement, resolution):
        target = tmp_path_factory.mktemp(resolution)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", target], check=True)
        index = os.environ.get("PIP_INDEX_URL")
        options = ["--default-index", index] if index else []
        options += ["--python", target / "bin/python", "--resolution", resolution]
        options += ["--cache-dir", tools / "cache", "-r", ROOT / "pyproject.toml"]
        subprocess.run([tools / "bin/uv", "pip", "install", *options, requirement], check=True)
        return target / "bin"

    return install


@pytest.fixture(scope="module")
def installed(install):
    return install(ROOT, "lowest-direct")


@pytest.fixture(scope="module")
def lowest(installed, tmp_path_factory):
    """Run its command, with a cache of its own so that nothing is left undone."""
    ours = {
        "PATH": f"{installed}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "LLAMA_BISECT_CACHE": tmp_path_factory.mktemp("cache"),
    }

    def run(*arguments, **env):
        command = [installed / "llama-bisect", *arguments]
        done = subprocess.run(command, env=os.environ | ours | env, capture_output=True, text=True)
        print(done.stderr, file=sys.stderr)
        return Done(done.returncode, done.stdout, done.stderr)

    return run


def test_each_bound_can_be_installed(installed):
    """A bound that another dependency overrules would never be tested."""
    listing = (
        "import importlib.metadata as m, json;"
        "print(json.dumps({d.name: d.version for d in m.distributions()}))"
    )
    found = json.loads(subprocess.check_output([installed / "python", "-I", "-c", listing]))
    versions = {canonicalize_name(name): Version(version) for name, version in found.items()}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        if requirement.marker is None or requirement.marker.evaluate():
            [bound] = [Version(s.version) for s in requirement.specifier if s.operator == ">="]
            version = versions[canonicalize_name(requirement.name)]
            assert (version.major, version.minor) == (bound.major, bound.minor), requirement


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_outside_the_checkout(install, origin, resolution, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(command, check=True)
        [requirement] = tmp_path.glob("*.whl")
    command = [install(requirement, resolution) / "llama-bisect", "run", "--repo", "pypi", *FOX]
    command += ["--good", "0.2.0", "--bad", "0.2.18", "--report", "report.html"]
    shown = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "first bad revision is 0.2.12" in shown


@pytest.mark.parametrize("start", ["uvx --from", "pipx run --spec"])
def test_the_readmes_one_line_needs_no_checkout_and_no_compiler(tools, start, tmp_path):
    [line] = re.findall(r"(?m)^uvx --from (.*)", (ROOT / "README.md").read_text())
    (programs := tmp_path / "bin").mkdir()
    for path in Path(shutil.which("git")).parent.iterdir():
        if not re.search(r"(^|-)(g?cc|[cg]\+\+|c[89]9|clang.*|c?make|ninja|as|ld)(-|$)", path.name):
            (programs / path.name).symlink_to(path)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {
        "PATH": f"{tools / 'bin'}:{programs}",
        "UV_CACHE_DIR": tools / "cache",
        "PIPX_HOME": tmp_path,
    }
    env["UV_PYTHON"] = sys.executable
    env |= {"UV_DEFAULT_INDEX": env["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in env else {}
    line = f"{start} {line.replace('URL', ROOT.as_uri())}"
    shown = subprocess.check_output(line, shell=True, cwd=tmp_path, env=env, text=True)
    assert "first bad revision is b8224" in shown


def test_a_bisect_of_releases(lowest, tmp_path):
    ends = ("--lean", "--repo", "pypi", "--good", "0.2.11", "--bad", "0.2.12")
    done = lowest("run", *ends, *FOX, "--report", tmp_path / "report.html")
    for ids in (FOX_IDS, FOX_WRONG_IDS):
        assert " ".join(map(str, ids)) in done.out
    assert "0.2.12" in (tmp_path / "report.html").read_text()


def test_an_audit(lowest):
    sides = ("0.2.12", "--lean", "--against", "0.2.11", "--repo", "pypi")
    done = lowest("audit", *sides, "--model", "vocab:llama-spm", "--json")
    assert done.status == 1
    assert done.json["findings"]


def test_a_clone(lowest, repo):
    done = lowest("tokenize", "HEAD", "--repo", repo.path, *FOX, "--lean", "--json")
    assert done.json["results"][0]["ids"] == FOX_IDS


def test_a_hub_model(lowest, tmp_path):
    model = ("--convert", "openai-community/gpt2", "--text", "Hello world")
    done = lowest(
        "tokenize", "0.3.6", "--repo", "pypi", *model, "--lean", "--json", HF_HOME=tmp_path
    )
    assert done.json["results"][0]["ids"] == [15496, 995]


@pytest.mark.parametrize(
    ("code", "error", "status", "cause"),
    [
        (401, "GatedRepo", 2, "accept its licence"),
        (404, "RepoNotFound", 2, "misspelt"),
        (418, "", 3, "cannot fetch"),
        (None, "", 3, "cannot fetch"),
    ],
)
def test_a_refused_hub_download(lowest, tmp_path, code, error, status, cause):
    def refuse(request):
        if code:  # else the connection just closes
            request.send_response(code)
            request.send_header("X-Error-Code", error)
            request.end_headers()

    command = ("tokenize", "0.2.11", "--repo", "pypi", "--convert", "some/model", "--text", "a")
    with serve(refuse) as hub:
        done = lowest(*command, HF_ENDPOINT=hub.url, HF_HOME=tmp_path)
    assert hub.requests
    assert done.refused(status, cause)
