"""`--watch template`, on conda-forge's servers."""

import pytest

from llama_bisect import InputError, Lab, compare
from llama_bisect.aspects import PROMPT
from llama_bisect.inputs.chat import read_template, without_dates
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from support import examples
from support.command import cli

CALL = CONVERSATIONS["a tool call and its result"]
HELLO = [{"role": "user", "content": "hi"}]


@pytest.mark.quick
@pytest.mark.parametrize(
    "date",
    [
        *("26 Jul 2024", "2026-12-26", "December 26, 2026", "Saturday, Dec 6 2026", "26/12/2026"),
        *("2026-12-26 09:15:00", "2026-12-26T09:15", "09:15", "2026年12月26日"),
    ],
)
def test_a_date_is_taken_out_unless_the_request_has_it(date):
    prompt = f"Today Date: {date}\nCutting Knowledge Date: December 2023"
    assert without_dates(prompt, "") == prompt.replace(date, "[date]")
    assert without_dates(prompt, f"It is {date}.") == prompt


@pytest.mark.quick
def test_a_template_as_people_save_it(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(b"\xef\xbb\xbf{{ a }}\r\nb\r")
    assert read_template(path) == "{{ a }}\nb\n"
    for data, said in [
        (b"", "empty"),
        (b"chatml", "not a Jinja"),
        (b'{"t": "{{ a }}"}', "is JSON"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=said):
            read_template(path)


def test_a_server_renders_all_parts_of_a_request_but_for_the_date(tiny_llama, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{{ strftime_now('%d %b %Y, %H:%M:%S') }} {{ mood }} {{ tools | length if tools }}"
        "{% for m in messages %} {{ m.content }}{% endfor %}"
        "{% if messages[0].content == 'no' %}{{ raise_exception('refused') }}{% endif %}"
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    requests = [
        {"messages": parts, "chat_template_kwargs": {"mood": "glad"}, "tools": CALL["tools"]},
        [{"role": "user", "content": "no"}],
    ]
    with Lab(repo="conda-forge", watch="template", model=tiny_llama, chat_template=template) as lab:
        [column] = compare(lab, "b9222", list(map(lab.chat, requests))).columns
        with pytest.raises(InputError, match="from --chat"):
            compare(lab, "b9222", "a text")
        lab.chat_template = None
        with pytest.raises(InputError, match="give --chat-template"):
            compare(lab, "b9222", lab.chat(HELLO))
    rendered, refused = column.probe.results
    assert rendered.get(PROMPT) == b"[date] glad 1 hi"
    assert b"".join(rendered.pieces).endswith(rendered.get(PROMPT))
    assert (refused.outcome, "refused" in refused.detail) == ("error", True)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, tiny_llama):
    template = examples.write_qwens_template(tmp_path_factory.mktemp("qwen"))
    return {"watch": "template", "model": tiny_llama, "chat_template": template}


def test_quoted_arguments_come_in_b7880_and_are_gone_in_b9222(qwen):
    with Lab(repo="conda-forge", **qwen) as lab:
        result = compare(lab, ["b7700", "b7880", "b9222"], lab.chat(CALL))
    prompts = [column.probe.results[0].get(PROMPT) for column in result.columns]
    assert [b'"arguments": "{' in prompt for prompt in prompts] == [False, True, False]


def test_transformers_says_what_is_right(qwen, llama3):
    given = ("--repo", "conda-forge", "--watch", "template", "--model", "vocab:llama-bpe", "--json")
    given += ("--chat-template", qwen["chat_template"], "--reference", llama3, "--no-add-special")
    wrong = [finding["cause"] for finding in cli("audit", "b7880", *given).json["findings"]]
    assert "a tool call and its result" in wrong
    assert "one question" not in wrong
