"""Markdown and HTML reports can be published as they are."""

import html
import json
import re
import shlex
import subprocess

import pytest
from markdown_it import MarkdownIt

from support.command import cli
from support.servers import serve
from support.standins import FAULT, tokenizing, write_model

PROMPT = "it's /home/ann/notes/a.txt --api-key abcdef123 https://a:b@c.invalid/d?token=e"


def reports(folder, *arguments, **more):
    """The Markdown and the HTML, as a reader sees them."""
    paths = folder / "bug.md", folder / "bug.html"
    cli(*arguments, "--report", paths[0], "--report", paths[1], **more)
    return paths[0].read_text(), html.unescape(paths[1].read_text())


def public(text):
    from llama_bisect.reports.document import Code
    from llama_bisect.reports.privacy import made_public

    return made_public([Code(text, "sh")])[0].text


def test_folders_go_while_the_prompt_stays_and_the_command_works(standin, tmp_path):
    fault = standin.commit("Fault", FAULT)
    (folder := tmp_path / "for my clients").mkdir()
    model = write_model(folder / "a model.gguf")
    standin.path = standin.path.rename(folder / "llama.cpp")
    given = ("--model", model, "--text", PROMPT, "--expect", ",".join(map(str, PROMPT.encode())))
    markdown, page = reports(tmp_path, "run", *standin.ends(), *given)
    for report in (markdown, page):
        assert tmp_path.name not in report and "clients" not in report
        assert "a model.gguf" in report and f'"{PROMPT}"' in report
    command = re.search("```sh\n(.*)\n", markdown)[1]
    assert PROMPT in shlex.split(command)
    again = subprocess.check_output(["sh", "-c", f"{command} --json"], cwd=folder)
    assert json.loads(again)["changes"][0]["revision"] == fault


def test_a_models_url_loses_its_login_and_its_query(standin, tmp_path):
    standin.commit("Fault", FAULT)
    with serve(lambda request: request.reply(standin.model.read_bytes(), "model/gguf")) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/m.gguf?token=hunter3"
        for report in reports(tmp_path, "run", *standin.ends(), "--model", url, "--text", "a"):
            assert "hunter" not in report
            assert f"{server.url}/m.gguf" in report


def test_keys_in_a_command_and_in_its_output_go(standin, tmp_path):
    standin.commit("Fault", FAULT)
    line = "llama-tokenize --api-key hunter2 -H 'Authorization: Bearer hunter3' ab"
    line += "; echo my key is hunter2 or $MY_TOKEN, in $PWD/keys.txt"
    given = ("run", *standin.ends(), "--exec", line)
    for report in reports(tmp_path, *given, cwd=tmp_path, MY_TOKEN="hunter4"):
        assert "hunter" not in report and tmp_path.name not in report
        assert "my key is REDACTED or REDACTED, in ./keys.txt" in report


def test_a_name_in_a_log_is_no_mention(standin, tmp_path):
    standin.commit("Fault", tokenizing('fputs("fatal: ask @ann or @org/team", stderr); abort();'))
    markdown, _ = reports(tmp_path, "run", *standin.ends(), *standin.input)
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert "@org/team" in page
    assert "@" not in re.sub(r"(?s)<code.*?</code>", "", page)


def test_a_rendered_prompt_stays_exact(tiny_llama, tmp_path):
    (tmp_path / "chat.jinja").write_text("see /mnt/data/x and {{ messages[0].content }}")
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": PROMPT}]))
    given = ("--repo", "conda-forge", "--watch", "template", "--model", tiny_llama)
    given += ("--chat-template", tmp_path / "chat.jinja", "--chat", tmp_path / "chat.json")
    for report in reports(tmp_path, "compare", "b9222", *given):
        assert f"see /mnt/data/x and {PROMPT}" in report


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("--repo https://me:pw@git.invalid/a.git", "--repo https://git.invalid/a.git"),
        ("at https://a.invalid/m.gguf?X-Sig=1&b=2, or", "at https://a.invalid/m.gguf, or"),
        ('curl "$URL/props?a=1&token=abc"', 'curl "$URL/props?a=1&token=REDACTED"'),
        (
            "HF_TOKEN=a x --api-key='b c' -hft d",
            "HF_TOKEN=REDACTED x --api-key='REDACTED' -hft REDACTED",
        ),
        ('curl -u a:b -H "X-Api-Key: c"', 'curl -u REDACTED -H "X-Api-Key: REDACTED"'),
        ("Authorization: Basic YQ==", "Authorization: Basic REDACTED"),
        ('{"api_key": "a"} hf_' + "x" * 30, '{"api_key": "REDACTED"} REDACTED'),
        ("/home/ann/src/ggml.c:12: failed", "./ggml.c:12: failed"),
        ("cc -I/home/ann/inc ~/a/b.c $HOME/c/d.c", "cc -I./inc ./b.c ./d.c"),
        ("-/Users/ann/a\n+/Users/ann/b", "-./a\n+./b"),
        ("b1+/tmp/x/fix.diff file:///home/ann/r", "b1+./fix.diff file://./r"),
        (r'-m "C:\Users\ann\m.gguf" \\nas\ann\n.gguf', r'-m ".\m.gguf" .\n.gguf'),
        ("mkdir -p /home/ann/out; curl -d @/home/ann/q.json", "mkdir -p ./out; curl -d @./q.json"),
        ('llama-cli -p "$(cat /home/ann/p.txt)"', 'llama-cli -p "$(cat ./p.txt)"'),
        ("llama-cli -p '/home/a/b' -m /home/a/m", "llama-cli -p '/home/a/b' -m ./m"),
        ('curl -H "Authorization: Bearer $KEY" "$URL"/v1/models >/dev/null', None),
        ("curl 'http://127.0.0.1:1/slots/0?action=save' | sed '/time/d' | /usr/bin/sort", None),
        ("--api-key-file keys --override tokenizer.ggml.add_bos_token=bool:true", None),
        ("BOS token = 1 '</s>', in ./build/bin and user/repo:Q4_K_M", None),
        ("""--text "$(printf 'a\\n/home/a/b "c"')" """, None),
    ],
)
def test_what_goes_and_what_stays(text, meant):
    assert public(text) == (meant or text)


@pytest.mark.quick
def test_a_command_within_a_command():
    def whole(model, key):
        server = shlex.join(["llama-server", "--api-key", key, "-m", model])
        line = shlex.join(["llama-cli", "-p", "see /home/a/b now", "-m", model])
        return shlex.join(["llama-bisect", "run", "--exec", line, "--serve", server])

    assert public(whole("/home/ann/m.gguf", "abc")) == whole("./m.gguf", "REDACTED")
    assert "b!c" not in public(whole("m.gguf", "a b!c"))
