"""`--metric` and `--crashes`: what is read, and the real command on the stand-in."""

import json

import pytest

from llama_bisect import InputError
from llama_bisect.inputs.metric import Metric, read_bench
from support.command import cli
from support.standins import FAULT, VOCAB, loading, tokenizing

TESTS = [(512, 0, 0, 100.5), (0, 128, 0, 20.25), (512, 0, 1, 110.0), (0, 128, 1, 21.0)]
RECORDS = [
    {"model_type": "llama 7B, Q4_0", "flash_attn": fa, "n_prompt": pp, "n_gen": tg}
    | {"test_time": f"12:0{n}", "avg_ns": n, "avg_ts": speed}
    for n, (pp, tg, fa, speed) in enumerate(TESTS)
]


def markdown(space="", sign="±"):
    rows = [
        f"| llama 7B, Q4_0 | 3.5 GiB | {fa} | {'pp' if pp else 'tg'}{space}{pp or tg} |"
        f" {speed} {sign} 0.12 |"
        for pp, tg, fa, speed in TESTS
    ]
    head = ["| model | size | flash_attn | test | t/s |", "| --- | ---: | -: | ---: | ---: |"]
    return "\n".join(["ggml_cuda_init: found 1 device | x", *head, *rows, "", "build: abc (1)"])


def comma_separated():
    rows = [",".join(f'"{value}"' for value in record.values()) for record in RECORDS]
    return "\n".join([",".join(RECORDS[0]), *rows])


FORMS = {
    "markdown": markdown(),
    "markdown until May 2024": markdown(" "),
    "markdown on Windows": markdown(sign="┬▒").replace("\n", "\r\n"),
    "csv": comma_separated(),
    "json": json.dumps(
        [{**record, "samples_ts": [n, 1]} for n, record in enumerate(RECORDS)], indent=2
    ),
    "jsonl": "load: a log\n" + "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.quick
@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_of_llama_bench_reads_alike(text):
    assert [(row.name, speed, row.about) for row, speed in read_bench(text).items()] == [
        ("pp512", 100.5, "llama 7B, Q4_0, flash_attn=0"),
        ("tg128", 20.25, "llama 7B, Q4_0, flash_attn=0"),
        ("pp512 #2", 110.0, "llama 7B, Q4_0, flash_attn=1"),
        ("tg128 #2", 21.0, "llama 7B, Q4_0, flash_attn=1"),
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("printed", "values"),
    [("x = 1\nx = -2.5e3\n", [-2500]), ("x = 0", [0]), ("x = nan", []), ("x = 1,5", []), ("", [])],
)
def test_a_regular_expression_takes_its_last_match(printed, values):
    assert list(Metric(r"x = (\S+)").read(1, 1, printed).values()) == values


@pytest.mark.quick
@pytest.mark.parametrize("text", ["tiem", "(", "(a)(b)", ""])
def test_a_metric_that_means_nothing_is_refused(text):
    with pytest.raises(InputError, match="--metric"):
        Metric(text)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--metric", "bench", "--text", "a"], "goes with --exec"),
        (["--metric", "time", "--text", "a", "--text", "b"], "one input"),
        (["--metric", "time", "--text", "a", "--expect", "1"], "one input"),
        (["--metric", "time", "--exec", "true", "--match", "a"], "leave out --match"),
        (["--exec", "true", "--crashes", "--exit-code"], "not both"),
        (["--crashes"], "go with --exec"),
    ],
)
def test_options_that_do_not_go_together(standin, more, cause):
    model = () if "--exec" in more else ("--model", standin.model)
    assert cli("run", *standin.ends(), *model, *more).refused(2, cause)


def test_the_memory_of_a_probe_and_of_a_command(standin):
    leak = "static char * volatile kept; if (!kept) memset(kept = new char[64 << 20], 1, 64 << 20);"
    fault = standin.commit("Leak", tokenizing(leak + " if (!kept[5]) abort();"))
    probe = standin.bisect("--metric", "memory")
    command = standin.bisect_command("llama-tokenize ab | cat", "--metric", "memory")
    assert probe.named == command.named == [fault]
    assert probe.json["effects"][0]["after"] > 64
    assert 64 < command.json["effects"][0]["after"] < 80


def test_a_number_on_standard_error(standin, tmp_path):
    standin.notes(1)
    fault = standin.commit("Fault", FAULT)
    done = cli("run", *standin.ends(), "--exec", "llama-tokenize a >&2", "--metric", r"^(\d+)$")
    assert f"The first bad revision is {fault[:10]}" in done.out
    assert "from 97 to 98: +1.0%" in done.out
    assert "98 (" in done.out.splitlines()[-1]
    mute = standin.bisect_command("llama-tokenize a", "--metric", "bench").json
    assert (mute["status"], "no llama-bench results" in mute["message"]) == ("good-fails", True)


@pytest.mark.luck
def test_a_crash_in_one_run_of_three_is_found_and_explained(standin, tmp_path):
    standin.notes(1)
    count = f'FILE * runs = fopen("{tmp_path}/runs", "a"); fputc(0, runs); long n = ftell(runs);'
    when = 'n % 3 == 0 && !getenv("GGML_CPU_DISABLE_FUSION")'
    crash = tokenizing(f"{count} fclose(runs); if ({when}) raise(SIGSEGV);")
    fault = standin.commit("Fault", crash, loading("base += 0;"))
    done = standin.bisect_command("echo $$; llama-tokenize ab", "--crashes", "--explain")
    [change] = done.json["changes"]
    assert (change["revision"], change["after"]["signal"]) == (fault, "SIGSEGV")
    assert (change["effects"][0]["before"], round(change["effects"][0]["after"], 1)) == (0, 0.3)
    assert [hunk["path"] for hunk in change["explanation"]["hunks"]] == [VOCAB]
    assert change["explanation"]["cured_by"] == ["GGML_CPU_DISABLE_FUSION=1"]
    assert done.json["stats"]["probes"] < 600  # the seven switches that cure nothing take few
