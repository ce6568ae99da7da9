"""`diagnose` on conda-forge's builds. test_real_stages.py plants a fault in every stage."""

import json
import re
import shutil
import subprocess
from unittest.mock import Mock

import pytest

import llama_bisect
from llama_bisect import Lab, Observation, Outcome
from llama_bisect.aspects import Number
from llama_bisect.commands.diagnose import _default_repo
from llama_bisect.diagnosis import costs
from llama_bisect.diagnosis.costs import Costs
from llama_bisect.diagnosis.overview import Overview
from llama_bisect.diagnosis.plan import Plan
from llama_bisect.diagnosis.quick_pairs import in_words, outgrows, standing_of
from llama_bisect.engine.measuring import PairedRuns, Quantity
from llama_bisect.engine.sampler import Symptom
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_bisect.results import STAGES, Bisection, Scale, Stage, Status
from support import examples, llamas
from support.command import cli
from support.repos import fingerprint
from support.servers import serve

HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6}
EIGHT_FLAGS = "--chat-template chatml -t 1 --top-k 20 --grammar-file two.gbnf --min-p 0.1 -ub 64"
EIGHT_FLAGS += " --no-mmap -np 1"
KNOWS_NO_TOOLS = "{% for m in messages %}<|im_start|>{{ m.role }}\n\t{{ m.content }}'\n{% endfor %}"


@pytest.fixture(autouse=True)
def folder(tmp_path, tiny_llama, monkeypatch):
    shutil.copy(tiny_llama, tmp_path / "tiny.gguf")
    (tmp_path / "hi.json").write_text(json.dumps(HI))
    (tmp_path / "two.gbnf").write_text('root ::= "yes" | "no"')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def diagnose(good, bad, line, *more):
    return cli(
        "diagnose", "--repo", "conda-forge", "--good", good, "--bad", bad, line, *more, "--json"
    )


def causes(result):
    weight = min(change["weight"] for change in result["changes"])
    return [(it["revision"], it["stage"]) for it in result["changes"] if it["weight"] == weight]


def standings(result):
    return {stage["name"]: stage["standing"] for stage in result["stages"]}


def test_a_lost_grammar_is_a_setting_and_needs_one_flag_of_eight(folder):
    before = fingerprint(folder)
    done = diagnose(
        "b7880",
        "b8646",
        f"llama-server -m tiny.gguf {EIGHT_FLAGS}",
        "--request",
        "hi.json",
        "--explain",
    )
    assert (done.status, causes(done.json)) == (0, [("b8606", "settings")])
    [found] = [change["explanation"] for change in done.json["changes"]]
    assert (found["needs"], found["cured_by"]) == (["--grammar-file two.gbnf"], [])
    assert found["line"] == "llama-server -m tiny.gguf --grammar-file two.gbnf"
    assert standings(done.json)["sampling"] == "same"
    assert done.err.index("grammar set → none") < done.err.index("Testing")
    assert fingerprint(folder) == before


@pytest.mark.parametrize("empties_the_cache", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_in_the_report_gives_the_prompts_losses_in_an_empty_folder(
    folder, tmp_path_factory, monkeypatch, empties_the_cache
):
    """The model is only a vocabulary, on a server, so that the report can name it."""
    (folder / "plain.jinja").write_text(KNOWS_NO_TOOLS)
    call = json.dumps(CONVERSATIONS["a tool call and its result"])
    (folder / "call.sh").write_text(
        f"curl localhost:1/v1/chat/completions -H 'x-api-key: s3cret' -d '{call}'"
    )
    writer = llamas.gguf.GGUFWriter(folder / "words.gguf", "llama")
    llamas.describe(writer, 64, 1, 64, 2)
    data = llamas.finish(writer, folder / "words.gguf").read_bytes()
    with serve(lambda request: request.reply(data, "application/octet-stream")) as server:
        line = f"llama-server -mu {server.url}/a.gguf --jinja"
        line += f" --chat-template-file {folder}/plain.jinja"
        result = diagnose("b7700", "b8606", line, "--request", "call.sh", "--report", "bug.md").json
        report = (folder / "bug.md").read_text()
        [script] = re.findall(r"(?s)```sh\n(.*?)\n```", report)
        empty = tmp_path_factory.mktemp("empty")
        if empties_the_cache:
            monkeypatch.setenv("LLAMA_BISECT_CACHE", str(tmp_path_factory.mktemp("cache")))
        again = subprocess.run(["sh", "-c", f"{script} --json"], cwd=empty, stdout=subprocess.PIPE)
    losses = [("b7880", "prompt"), ("b8606", "prompt")]
    assert causes(result) == causes(json.loads(again.stdout)) == losses
    assert (empty / "plain.jinja").read_text() == KNOWS_NO_TOOLS
    assert (standings(result)["tokens"], standings(result)["computation"]) == (
        "same",
        "not watched",
    )
    assert report.startswith("### Name and Version") and report.count("```diff") >= 2
    assert "s3cret" not in report and str(folder) not in report


def test_builds_with_no_real_change_give_no_culprit_in_any_stage():
    line = "llama-server -m tiny.gguf --chat-template chatml --grammar 'root ::= [a-z]+' -t 1"
    done = diagnose("b7126", "b7423", line, "--workload", "short")
    assert (done.status, done.json["changes"]) == (1, [])
    assert done.json["message"].startswith("No stage that was watched got worse")
    assert tuple(standings(done.json)) == STAGES and standings(done.json)["reply"] == "form"
    assert "not watched" not in standings(done.json).values()


def test_a_server_that_no_longer_takes_its_line():
    line = "llama-server --embeddings --pooling last -m tiny.gguf --draft-max 4 -t 1"
    result = diagnose("b8646", "b9222", line, "--workload", "short").json
    assert causes(result) == [("b9222", "start")] and "--as-written" in result["command"]


def test_an_embedding_needs_no_request_and_a_fix_is_found():
    line = """llama-server -m tiny.gguf --embeddings --pooling last -t 1
    curl localhost:8080/v1/embeddings -d '{"input": "hello world"}'"""
    result = diagnose("b6191", "b5649", line).json
    assert (causes(result), result["is_fix"]) == ([("b6191", "reply")], True)
    result = diagnose("b5649", "b6191", line).json
    assert result["status"] == "good-fails" and "swap" in result["message"]
    result = diagnose("b8606", "b8646", line.splitlines()[0], "--workload", "short").json
    assert result["status"] == "no-change" and standings(result)["reply"] == "same"


def test_memory_that_grows_only_over_the_users_requests_is_found(folder, monkeypatch):
    """From b6999 on, the server keeps the cache of each earlier prompt."""
    monkeypatch.setattr(costs, "_LEAST_MIB", 20)  # or it would take four times the requests
    monkeypatch.setattr(costs, "_SECONDS_TO_TIME", 0.01)
    llamas.write_wide_headed_llama(folder / "wide.gguf")
    prompts = ([10 + n] * 50 for n in range(9))
    lines = (json.dumps({"prompt": it, "n_predict": 1, "temperature": 0}) for it in prompts)
    (folder / "many.jsonl").write_text("\n".join(lines))
    line = "llama-server -m wide.gguf -c 512 -np 2 -t 1 -ctk f32 -ctv f32 -fa off"
    with Lab(repo="conda-forge") as lab:
        given = {"request": "many.jsonl", "workloads": ["short"]}
        result = llama_bisect.diagnose(lab, "b6441", "b6999", line, **given)
    assert (result.culprit.stage, result.culprit.case.watch) == ("memory", "memory")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "twice"),
    [
        ("cd a; X=1 llama-cli -p b # c", "cd a; X=1 llama-cli -p b && X=1 llama-cli -p b # c"),
        ("llama-cli -p b 2>log | wc", "llama-cli -p b 2>log && llama-cli -p b 2>log | wc"),
    ],
)
def test_only_the_program_of_a_line_runs_twice(line, twice):
    assert ProgramLine.parse(line).twice == twice


def test_an_event_that_breaks_clients_is_found_with_no_request():
    line = "llama-server --chat-template chatml -fa off -t 1"
    result = diagnose("b6191", "b6402", line, "--model", "vocab:llama-spm").json
    assert causes(result) == [("b6402", "reply")]
    assert result["changes"][0]["aspects"][0].startswith("an event with no choices")


def test_a_report_can_have_a_line_of_the_users_that_takes_no_m(folder):
    (folder / "report.md").write_text("### Name and Version\n\nversion: 8646 (0c58ba33)\n")
    line = "llama-quantize tiny.gguf out.gguf Q8_0"
    result = diagnose("b8606", "b8646", "report.md", "--line", line).json
    assert result["status"] == "no-change" and standings(result)["reply"] == "same"


def test_a_programs_line_has_its_stages_too():
    """Only a second run reads the prompt cache, and with it meets the fault."""
    line = "llama-completion -m tiny.gguf -p 'a b c' -n 6 --temp 0 -t 1 --prompt-cache p"
    result = diagnose("b7880", "b8224", line).json
    assert causes(result) == [("b8224", "reply")]
    assert {"tokens", "computation", "sampling", "speed"} <= standings(result).keys()


def test_a_stand_in_servers_fault_counts_only_where_the_program_has_it_too(folder):
    flags = '-m tiny.gguf -t 1 -n 6 -p Hi -j \'{"type": "boolean"}\''
    result = diagnose("b8224", "b8606", f"llama-completion {flags} -no-cnv").json
    assert (result["changes"], standings(result)["settings"]) == ([], "form")
    template = examples.write_template(folder, "Qwen-Qwen3-0.6B").name
    result = diagnose("b8224", "b8606", f"llama-cli {flags} --chat-template-file {template}").json
    assert causes(result) == [("b8606", "settings")]


def test_a_stand_ins_sampling_is_not_blamed_for_a_tie_at_another_step(folder):
    """At b8224 the text parts by rounding, and at b9222 only the server samples otherwise."""
    llamas.write_llama(folder / "q8.gguf", kind=llamas.gguf.GGMLQuantizationType.Q8_0)
    schema = json.dumps({"type": "string", "pattern": "^[a-z]{40}$"})
    line = f"llama-cli -m q8.gguf -t 1 -n 60 -p Hi -j '{schema}'"
    result = diagnose("b7880", "b9222", line, "--workload", "short").json
    assert (result["status"], result["changes"]) == ("rounding", [])
    assert (standings(result)["sampling"], standings(result)["reply"]) == ("form", "rounding")


def test_a_stage_that_cannot_take_the_input_is_only_not_watched(folder):
    (folder / "long.json").write_text(json.dumps({"prompt": "a" * 300, "n_predict": 1}))
    result = diagnose(
        "b6402", "b6441", "llama-server -m tiny.gguf -t 1", "--request", "long.json"
    ).json
    assert (standings(result)["computation"], standings(result)["reply"]) == ("not watched", "same")


def test_a_swapped_program_gives_no_all_clear():
    line = "llama-cli -m tiny.gguf -t 1 -n 6 --temp 0 -p Hi --chat-template llama2"
    assert causes(diagnose("b7327", "b7423", line).json) == [("b7423", "reply")]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama-server -m tiny.gguf --typo", "refuses the line"),
        ("llama-bench -m tiny.gguf --typo", "refuses the line"),
    ],
)
def test_a_line_that_the_good_revision_refuses_gets_no_verdict(line, said):
    result = diagnose("b8606", "b8646", line).json
    assert (result["status"], result["changes"]) == ("untestable", []) and said in result["message"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["./my-script"], "runs none of llama.cpp's programs"),
        (["llama-server -c 9"], "names no model"),
        (["llama-server -m gone.gguf"], "cannot read the model gone.gguf"),
        (["llama-cli -m tiny.gguf", "--request", "hi.json"], "goes with llama-server"),
        (["llama-server -m tiny.gguf", "--workload", "all"], "no workload 'all'"),
        (["llama-quantize tiny.gguf Q8_0", "--model", "tiny.gguf"], "name the model in the line"),
        (["gone.md"], "cannot read gone.md"),
    ],
)
def test_wrong_use_is_told_at_once(words, cause):
    assert diagnose("b8606", "b8646", *words).refused(2, cause)


@pytest.mark.quick
def test_binaries_are_the_default_unless_sources_are_needed_or_at_hand(folder):
    with Lab() as lab:
        assert _default_repo(lab, ["b8224", "version: 8606 (12ab34cd)"], False) == "releases"
        assert _default_repo(lab, ["b8224", "12ab34cd"], False) is None
        assert _default_repo(lab, ["b8224", "b8606"], True) is None
        (folder / ".git").mkdir()
        (folder / "llama.h").touch()
        assert _default_repo(lab, ["b8224", "b8606"], False) is None


@pytest.mark.quick
def test_what_a_line_says():
    line = ProgramLine.parse(
        "export A=1; PATH=/b GGML_X='2' ./llama-cli -hf a/b -hff c.gguf -fa -t -1 -n -1 -ctk q8_0"
        " --temp 0 --override-kv a.b=int:1,c=str:d,e -p 'a\\nb'"
    )
    assert (line.model, line.variables, line.prompt) == (
        "a/b:c",
        {"A": "1", "GGML_X": "2"},
        b"a\nb",
    )
    assert line.params == {"flash_attn": True, "type_k": "q8_0"}
    assert line.overrides == {"a.b": 1, "c": "d,e"}


@pytest.mark.quick
def test_a_cost_that_nobody_would_notice_is_no_change():
    def least_changes(milliseconds, mebibytes):
        printed = json.dumps({"timings": {"predicted_ms": milliseconds}})
        return [round(it.least_change, 2) for it in Costs().read(1, mebibytes << 20, printed)]

    assert (least_changes(5000, 8000), least_changes(10, 100)) == ([0.1, 0.1], [1.39, 0.69])


def pairs_of(*values):
    number = Number("time", unit="s", better=-1, least_change=0.2)
    pairs = [tuple({0: Observation(Outcome.OK, {number: it})} for it in pair) for pair in values]
    return PairedRuns("good", "bad", Quantity(Symptom(0, number), Scale.RATIO), pairs, 1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "standing", "words"),
    [
        ([(2, 1), (2, 1)], "better", "time 2 → 1 s"),
        ([(9, 1), (1, 1)], "same", ""),
        ([(1, 2), (1, 2), (1, 2), (1, 1.1)], "differs", "time 1 → 2 s"),
        ([(1, 2), (1, 2), (1, 2), (1, 0.9)], "same", "but not in every pair"),
        ([(1, 1.15), (1, 1.15)], "same", "only beyond 1.221 does it count"),
    ],
)
def test_a_few_pairs_count_only_if_they_agree(values, standing, words):
    runs = pairs_of(*values)
    assert standing_of(runs) == standing and words in in_words(runs)


@pytest.mark.quick
def test_the_users_requests_are_searched_only_for_a_growth_that_needs_them():
    none, timed, as_much, more = (pairs_of(*[(100, it)] * 4) for it in (101, 200, 210, 400))
    assert outgrows(more, timed) and outgrows(timed, none)
    assert not outgrows(as_much, timed) and not outgrows(none, timed)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("status", "standing"), [(Status.NO_CHANGE, "varies"), (Status.UNTESTABLE, "differs")]
)
def test_a_cost_that_the_search_does_not_confirm_no_longer_differs(status, standing):
    found = [Stage("speed", "differs", "time 1 → 2 s")]
    overview = Overview(Mock(cases=[]), "good", "bad", Plan(), _findings=found)
    overview.settle(Bisection(status=status, message="", cases=[], endpoints=[]))
    assert [row.standing for row in overview.stages()] == [standing]
