"""Real faults of upstream's, on conda-forge's builds, typed as their reporters would type them."""

import json
import shutil

import numpy as np
import pytest

from llama_bisect.oracles.template.conversations import CONVERSATIONS
from support import examples, llamas
from support.command import cli

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")

HELLO = '{"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6}'
KNOWS_NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, tiny_llama, monkeypatch):
    shutil.copy(tiny_llama, tmp_path / "tiny.gguf")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def bisect(good, bad, *more):
    return cli("run", "--repo", "conda-forge", "--good", good, "--bad", bad, *more, "--json").json


def culprit(result):
    assert result["status"] == "found", result["message"]
    return result["changes"][result["culprit"]]


def test_a_reply_that_leaves_its_grammar_outweighs_a_changed_label(folder):
    """The line also has a path, continuations, a public host and a port of its own."""
    (folder / "two.gbnf").write_text('root ::= "yes" | "no"')
    server = "./build/bin/llama-server -m tiny.gguf --chat-template chatml \\\n"
    server += "  --grammar-file two.gbnf --host 0.0.0.0 \\\n  --port 8080"
    line = f"curl http://localhost:8080/v1/chat/completions \\\n  -d '{HELLO}'"
    result = bisect("b7126", "b8646", "--serve", server, "--exec", line)
    assert culprit(result)["revision"] == "b8606"


def test_an_error_that_became_a_vector_outweighs_its_rounding():
    server = "llama-server -m tiny.gguf --embeddings --pooling last"
    line = """curl localhost:8080/v1/embeddings -d '{"input": "hello world"}'"""
    result = bisect("b7126", "b5649", "--serve", server, "--exec", line)
    assert (culprit(result)["revision"], result["is_fix"]) == ("b6191", True)


def test_each_loss_in_a_prompt_is_named_with_its_diff(folder):
    (folder / "plain.jinja").write_text(KNOWS_NO_TOOLS)
    (folder / "call.json").write_text(json.dumps(CONVERSATIONS["a tool call and its result"]))
    given = ("--watch", "template", "--model", "tiny.gguf", "--chat", "call.json")
    result = bisect("b6191", "b9222", *given, "--chat-template", "plain.jinja", "--report", "a.md")
    losses = [change["revision"] for change in result["changes"] if change["weight"] == 2]
    assert (result["status"], losses) == ("several", ["b7880", "b8606"])
    assert (folder / "a.md").read_text().count("```diff") == len(result["changes"])


def test_an_abort_is_found_with_its_assertion_although_timings_vary(folder):
    (folder / "out.gguf").write_text("the user's")
    line = "llama-quantize --tensor-type attn=q4_k tiny.gguf out.gguf Q4_K_M"
    change = culprit(bisect("b6402", "b5649", "--exec", line))
    assert change["revision"] == "b6191" and "GGML_ASSERT" in change["before"]["detail"]
    assert (folder / "out.gguf").read_text() == "the user's"


@pytest.mark.parametrize(
    ("program", "flags"), [("llama-cli", "--temp 0 -n 100"), ("llama-server", "--seed 1 -n 24")]
)
def test_texts_that_part_or_end_inside_a_character_are_rounding(folder, program, flags):
    """Most tokens of this model are single bytes, of which a server lists only some."""
    llamas.write_llama(folder / "q8.gguf", kind=llamas.gguf.GGMLQuantizationType.Q8_0)
    line = f"{program} -m q8.gguf -t 1 {flags}"
    chat = {"messages": [{"role": "user", "content": "Output a JSON object"}], "stream": True}
    (folder / "chat.json").write_text(json.dumps(chat))
    given = {
        "llama-cli": ("--exec", f"{line} -p 'Output a JSON object'"),
        "llama-server": ("--serve", line, "--request", "chat.json"),
    }
    result = bisect("b7880", "b8224", *given[program])
    assert result["status"] == "rounding" and "near tie" in result["message"]


def test_a_failure_does_not_hide_that_the_last_working_build_is_wrong(folder):
    """From b8606 on the server ignores the schema, and from b9222 on it refuses it."""
    letters = {"logit_bias": [[llamas.TOKENS.index("x"), 50]]}  # stray bytes would be an error
    (folder / "hi.json").write_text(json.dumps(json.loads(HELLO) | letters))
    server = """llama-server -m tiny.gguf -t 1 -j '{"type": "boolean"}'"""
    result = bisect("b8224", "b9222", "--serve", server, "--request", "hi.json")
    assert culprit(result)["revision"] == "b9222"
    assert any("in text" in note and "--bad b8646" in note for note in result["notes"])


def test_an_error_that_is_only_logged_is_shown(folder):
    task = ["a b c d e f g h " * 4, "0", *["i j k l"] * 4]
    (folder / "tasks.txt").write_text("\n".join(task * 4))
    line = "llama-perplexity -m tiny.gguf -t 1 -f tasks.txt --hellaswag --hellaswag-tasks 4"
    done = cli("run", "--repo", "conda-forge", "--good", "b5649", "--bad", "b6191", "--exec", line)
    assert done.status == 0 and "llama_decode() failed" in done.out


def test_a_match_is_found_in_standard_error(folder):
    weights = llamas.random_weights()
    for name in filter(lambda name: "ffn_down" in name, weights):
        weights[name] = np.tile(weights[name], 2)  # a row of K-quants has 256 values
    llamas.write_llama(folder / "wide.gguf", weights)
    line = "llama-quantize --tensor-type ffn_down=q4_k wide.gguf out.gguf Q4_K_M"
    result = bisect("b7423", "b8646", "--exec", line, "--match", r"converting to (\w+)")
    assert culprit(result)["revision"] == "b7880"
    ends = "--repo", "conda-forge", "--good", "b7423", "--bad", "b8646"
    change = culprit(cli("diagnose", *ends, line, "--json").json)
    assert (change["revision"], change["weight"]) == ("b7880", 3)
    assert change["aspects"][0] == "tensor types of the models written"


@pytest.mark.parametrize("flag", ["-fa", "-fa on"])
def test_a_flag_that_changed_its_form_works_in_both_eras(folder, flag):
    (folder / "slots").mkdir()
    server = f"llama-server -m tiny.gguf {flag} --slot-save-path slots/"
    ask = """curl -X POST 'localhost:8080/slots/0?action={}' -d '{{"filename": "a"}}'"""
    line = f"{ask.format('save')}; {ask.format('restore')}"
    result = bisect("b6999", "b5649", "--serve", server, "--exec", line)
    assert culprit(result)["revision"] == "b6191"
    assert sum(note.startswith(f"{flag} becomes") for note in result["notes"]) == 1
    assert not list((folder / "slots").iterdir())


def test_a_flag_that_only_the_bad_end_refuses_is_no_all_clear_and_can_be_bisected():
    given = ("b8646", "b9222", "--serve", "llama-server -m tiny.gguf --draft-max 4", "--repeat", 2)
    given += ("--exec", """curl localhost:8080/tokenize -d '{"content": "a"}'""")
    result = bisect(*given)
    assert result["culprit"] is None and "add --as-written" in result["message"]
    assert culprit(bisect(*given, "--as-written"))["revision"] == "b9222"


def test_no_run_reads_the_prompt_cache_of_another(folder):
    run = "llama-completion -m tiny.gguf -p 'a b c' -n 6 --temp 0 --prompt-cache p"
    change = culprit(bisect("b7423", "b9222", "--exec", f"{run}; {run} --prompt-cache-ro"))
    assert (change["revision"], change["aspects"]) == ("b8224", ["generated text"])
    assert not (folder / "p").exists()


def test_a_servers_flag_reaches_the_template(folder):
    template = examples.write_template(folder, "ibm-granite-granite-3.3-2B-Instruct")
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well"}]
    (folder / "chat.json").write_text(json.dumps(messages))
    server = f"llama-server -m tiny.gguf --reasoning-budget 0 --chat-template-file '{template}'"
    given = ("--watch", "template", "--serve", server, "--chat", "chat.json")
    change = culprit(bisect("b5649", "b6191", *given))
    assert "HTTP 500" in change["after"]["detail"]


def test_a_swap_is_said_first_and_can_be_declined():
    line = "llama-cli -m tiny.gguf -p abc -n 1 -no-cnv --grammar 'root ::= \"a\"' | cat"
    result = bisect("b7126", "b7700", "--exec", line, "--repeat", 2)
    assert result["message"].startswith("llama-cli became a chat")
    assert culprit(bisect("b7126", "b7700", "--exec", line, "--as-written"))["revision"] == "b7423"


def test_the_chat_takes_one_turn_and_is_compared_on_its_text():
    line = "llama-cli -m tiny.gguf -p Hi -n 9 --temp 0 --grammar 'root ::= [a-z]+'"
    result = bisect("b8646", "b9222", "--exec", line, "--repeat", 3)
    assert result["status"] == "no-change" and "set aside" not in str(result["notes"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama-bench --n-prompts 8", "invalid parameter for argument: --n-prompts"),
        ("llama-quantize --typo", "refuses the line"),
        ("llama-quantize missing.gguf Q8_0", "fails alike"),
        ("llama-tokenize -m tiny.gguf -p a > /dev/null", "prints nothing"),
    ],
)
def test_a_line_that_shows_nothing_gets_no_culprit_and_no_all_clear(line, said):
    result = bisect("b7700", "b8606", "--exec", line, "--repeat", 2)
    assert (result["status"], result["changes"]) == ("untestable", [])
    assert said in result["message"]


def test_a_folder_of_the_users_runs_its_own_programs(folder):
    cli("build", "b7880", "--repo", "conda-forge", "--prefix", folder / "mine")
    given = ("--exec", "./mine/bin/llama-quantize tiny.gguf Q8_0", "--match", r"converting to \w+")
    [column] = cli("compare", "./mine", *given, "--json").json["columns"]
    assert "converting to q8_0" in column["results"][0]["output"]
    assert not list(folder.glob("ggml-model*"))


def test_huge_inputs_take_a_screenful(folder):
    (folder / "newlines.txt").write_text("\n" * 40_000)
    (folder / "plain.jinja").write_text(KNOWS_NO_TOOLS)
    turns = [{"role": role, "content": "hi"} for role in ("assistant", "user") * 2000]
    (folder / "long.json").write_text(json.dumps(turns))
    chat = ("--watch", "template", "--chat-template", "plain.jinja", "--chat", "long.json")
    for given in (("--file", "newlines.txt"), (*chat, "--report", "whole.html")):
        done = cli("compare", "b9222", "--repo", "conda-forge", "--model", "tiny.gguf", *given)
        assert done.status == 0 and done.out.count("\n") < 60 and len(done.out) < 5000
    assert (folder / "whole.html").read_text().count("im_start") > 4000


@pytest.mark.slow
def test_a_sampled_text_that_leaves_its_grammar_is_no_rounding(folder, smollm2):
    (folder / "two.gbnf").write_text('root ::= "Hi" | "Hello"')
    server = f"llama-server -m {smollm2('Q8_0')} -c 512 --grammar-file two.gbnf"
    line = f"curl localhost:8080/v1/chat/completions -d '{HELLO}'"
    change = culprit(bisect("b7423", "b8646", "--serve", server, "--exec", line))
    assert (change["revision"], change["aspects"][0]) == ("b8606", "text")


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        ("--exec", "llama-cli -m @ -p 'Write a haiku about rain.' -n 32 --jinja"),
        ("--exec", "llama-simple -m @ -n 48 Once upon a time"),
        (
            "--serve",
            "llama-server -m @ -c 512",
            "--exec",
            "curl localhost:8080/v1/chat/completions -d @long.json",
        ),
    ],
)
def test_a_text_that_parts_at_a_near_tie_is_rounding(folder, smollm2, given):
    (folder / "long.json").write_text(HELLO.replace("6", "48"))
    given = [word.replace("-m @", f"-m {smollm2('Q8_0')}") for word in given]
    result = bisect("b6191", "b6441", *given)
    assert result["status"] == "rounding" and "at b6402, the text parts" in result["message"]
