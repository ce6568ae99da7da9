"""`diagnose` on compiled servers with planted faults, and on a trained model."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from llama_bisect import Command, Lab, build, diagnose, run
from llama_bisect.engine import bisection
from llama_bisect.inputs.requests import read_requests
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_bisect.results import STAGES
from support import stages
from support.command import cli
from support.mirrors import contents, mirrored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return stages.planted(tmp_path_factory.mktemp("stages"))


@pytest.fixture
def line(tiny_llama, monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 2)
    return (
        f"llama-server -m {shlex.quote(str(tiny_llama))} --chat-template chatml -fa on -np 2 -c 512"
    )


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_is_put_in_its_stage_and_at_its_commit(planted, line, stage):
    with Lab(repo=planted.path) as lab:
        result = diagnose(lab, "good", stage, line, workloads=["short"])
    print(result.message, *result.stages, sep="\n")
    assert result.culprit.revision.id == planted.git("rev-parse", f"{stage}-fault")
    assert result.culprit.stage == stage
    differing = {it.name for it in result.stages if it.standing == "differs"}
    assert differing - {"reply"} == {stage} - {"reply"}


def test_a_programs_sampling_is_found_through_a_server_with_its_flags(planted, tiny_llama, line):
    program = f"llama-cli -m {shlex.quote(str(tiny_llama))} -no-cnv -p Hi -n 32 -t 1"
    with Lab(repo=planted.path) as lab:
        result = diagnose(lab, "good", "sampling", program, workloads=["short"])
    assert result.culprit.revision.id == planted.git("rev-parse", "sampling-fault")
    assert result.culprit.stage == "sampling"


def test_two_builds_with_no_real_change_give_no_culprit(planted, line):
    with Lab(repo=planted.path) as lab:
        result = diagnose(lab, "good", "harmless", line)
    assert [(it.name, it.standing) for it in result.stages] == [(it, "same") for it in STAGES]
    assert (result.status, result.changes) == ("no-change", [])


def test_a_fault_in_flash_attention_is_cured_by_turning_that_off(planted, line):
    with Lab(repo=planted.path) as lab:
        result = diagnose(lab, "good", "computation", line, workloads=["short"], explain=True)
    found = result.culprit.explanation
    assert (found.needs, found.cured_by) == (["-fa on"], ["-fa off"])
    assert found.departure.first.operation == "FLASH_ATTN_EXT"


def test_upstreams_binaries_are_the_default_and_can_guide(planted, line, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    commits = [planted.git("rev-parse", name) for name in ("good", "harmless", "sampling")]
    with mirrored(monkeypatch) as mirror:
        with Lab(repo=planted.path) as lab:
            for number, commit in enumerate(commits, 5000):
                made = build(lab, commit, targets=["llama-server"])
                mirror.publish(number, contents(made.prefix), commit=commit)
            result = diagnose(lab, "good", "sampling", line, workloads=["short"], prebuilt=True)
            assert result.culprit.revision.id == planted.git("rev-parse", "sampling-fault")
            assert "downloaded" in [step.level for step in result.path]
        with Lab() as lab:
            result = diagnose(lab, "b5000", "b5002", line, workloads=["short"])
    assert (result.culprit.revision.id, result.culprit.stage) == ("b5002", "sampling")


def test_a_recorded_client_finds_a_fault_that_needs_its_overlap(planted, line, tmp_path):
    client = shlex.join([sys.executable, str(Path(stages.__file__).with_name("two_streams.py"))])
    recording, fault = tmp_path / "client.json", planted.git("rev-parse", "overlap-fault")
    with Lab(repo=planted.path, command=Command(client, serve=line, record=recording)) as lab:
        assert run(lab, "good", "harmless", repeat=1).status == "no-change"
        assert [request.interrupts for request in read_requests(recording)] == [(), (0,)]
        lab.command = Command(serve=line, request=recording)
        assert run(lab, "good", "overlap").culprit.revision.id == fault
        in_turn = [
            {**it, "overlaps": [], "interrupts": []}
            for it in json.loads(recording.read_text())["requests"]
        ]
        recording.write_text(json.dumps({"format": 1, "requests": in_turn}))
        lab.command = Command(serve=line, request=recording)
        assert run(lab, "good", "overlap", repeat=3).status == "no-change"


def test_the_losses_of_a_prompt_with_tools(smollm2, tmp_path):
    request = tmp_path / "chat.json"
    request.write_text(json.dumps(CONVERSATIONS["a tool call and its result"]))
    ends = "--repo", "conda-forge", "--good", "b6191", "--bad", "b9222"
    line = f"llama-server -m {smollm2('Q8_0')} --jinja"
    done = cli(
        "diagnose", *ends, line, "--request", request, "--json", "--report", tmp_path / "bug.md"
    )
    heavy = [(it["revision"], it["stage"]) for it in done.json["changes"] if it["weight"] == 2]
    assert [it for it in heavy if it[1] not in ("speed", "memory")] == [
        ("b7880", "prompt"),
        ("b8606", "prompt"),
    ]
    report = (tmp_path / "bug.md").read_text()
    assert "\n-You can call any" in report and '\n-  "tool_calls"' in report
