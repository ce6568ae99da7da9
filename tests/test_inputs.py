"""Users' files and arguments."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_bisect import Case, InputError, parse_ids, read_cases, read_prompt, write_cases
from llama_bisect.inputs.chat import ChatTemplate, read_messages
from llama_bisect.inputs.gguf_metadata import read_metadata
from llama_bisect.inputs.settings import parse_value
from llama_bisect.tasks.vocabulary_diff import summarise
from support.models import write_gguf

pytestmark = pytest.mark.quick

AWKWARD = b"\xef\xbb\xbf a\r\nb\0\xff\n\n"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.mark.parametrize(
    "text",
    [
        "1,450,13",
        " 1 450\r\n13\n",
        "[1, 450, 13]\nTotal number of tokens: 3",
        "```\n[1, 450, 13,]\n```",
        "loading...\n     1 -> '<s>'\n   450 -> ' 7|'\n    13 -> '\n'\nTotal number of tokens: 3\n",
        "Before:\n\n| Index | Token ID | Token Text |\n| --- | --: | --- |\n| 0 | 1 | `<\\|s\\|>`"
        " |\n| 1 | 450 | `7` |\n| 2 | 13 | `\\n` |",
        "text | id\n---|---\n`\\|` | 1\na | `450`\nb | 13",
    ],
)
def test_ids_as_people_copy_them(text):
    assert parse_ids(text) == (1, 450, 13)


@pytest.mark.parametrize(
    "text", ["", "1, two", "-1", "1.5", "[1, 2", "1 ... 5", "| 0 | 1 |", "|id|\n|1|\n|id|\n|2|"]
)
def test_unclear_ids_are_refused(text):
    with pytest.raises(InputError):
        parse_ids(text)


def test_a_file_keeps_every_byte_and_a_huge_one_is_refused(tmp_path):
    (tmp_path / "prompt").write_bytes(AWKWARD)
    assert read_prompt(tmp_path / "prompt").text == AWKWARD
    with (tmp_path / "huge").open("wb") as file:
        file.truncate((64 << 20) + 1)
    with pytest.raises(InputError, match="64 MiB"):
        read_prompt(tmp_path / "huge")


@pytest.mark.parametrize("name", ["cases.jsonl", "cases.inp"])
@given(
    st.lists(
        st.tuples(st.binary() | st.text().map(str.encode), st.lists(st.integers(0, 10**6))),
        min_size=1,
    )
)
def test_case_files_carry_any_bytes(scratch, name, items):
    cases = [
        Case(text, ids, False, False) for text, ids in [(b"first", []), (AWKWARD, [1]), *items]
    ]
    write_cases(scratch / name, cases)
    assert [(c.text, c.ids, c.add_special) for c in read_cases(scratch / name)] == [
        (c.text, c.ids, False) for c in cases
    ]


@pytest.mark.parametrize(
    "saved",
    [
        '{"text": " a\u2028"}\n{"text": "b", "ids": [1]}',
        '\ufeff{"text": " a\u2028"}\r\n\r\n{"text": "b", "ids": [1], "note": "mine"}\r\n',
        json.dumps([{"text": " a\u2028"}, {"text": "b", "ids": [1]}], indent=2),
    ],
)
def test_case_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "cases").write_bytes(saved.encode())
    assert [(c.text, c.ids) for c in read_cases(tmp_path / "cases")] == [
        (" a\u2028".encode(), None),
        (b"b", (1,)),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2"),
        ("a.jsonl", b'{"text": "a", "IDs": [1]}', '"ids"'),
        ("a.jsonl", b'{"text": "a", "ids": [true]}', "whole numbers"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "twice"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogates"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "UTF-8"),
        ("a.jsonl", b"\n", "no cases"),
        ("a.inp", b"a\r\n__ggml_vocab_test__\r\n", "CRLF"),
    ],
)
def test_a_wrong_case_file_gets_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_cases(tmp_path / name)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(
            st.sampled_from(["text", "text_hex", "ids", "role", "content", "messages"]), inner
        )
    ),
    max_leaves=6,
)


@given(
    st.binary()
    | JSON.map(json.dumps).map(str.encode)
    | st.text("|id-> '0123[],\n`").map(str.encode)
)
def test_fuzzed_files_are_read_or_refused(scratch, data):
    (scratch / "fuzz").write_bytes(data)
    for read in (read_cases, read_messages):
        with contextlib.suppress(InputError):
            assert read(scratch / "fuzz")
    with contextlib.suppress(InputError):
        assert all(token >= 0 for token in parse_ids(data.decode("latin-1")))


@given(st.data())
def test_a_fuzzed_gguf_is_read_or_refused(scratch, data):
    whole = write_gguf(
        scratch / "a.gguf", {"words": ["a", "b"], "n": 1}, np.zeros(8, np.float32)
    ).read_bytes()
    at = data.draw(st.integers(4, len(whole) - 33))
    (scratch / "a.gguf").write_bytes(whole[:at])
    with pytest.raises(InputError, match="truncated"):
        read_metadata(scratch / "a.gguf")
    (scratch / "a.gguf").write_bytes(
        whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :]
    )
    with contextlib.suppress(InputError):
        read_metadata(scratch / "a.gguf")


def test_override_values():
    values = [parse_value(text) for text in ("True", "-3", "1e-5", "plamo3", "str:7", "a:b")]
    assert values == [True, -3, 1e-5, "plamo3", "7", "a:b"]
    with pytest.raises(InputError):
        parse_value("int:x")


def test_a_chat_template_is_sandboxed_and_keeps_one_bos():
    messages, tokens = [{"role": "user", "content": " {{ 1 }}\r\n"}], {"bos_token": "<s>"}
    case = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", tokens).render(messages)
    assert (case.text, case.add_special) == (b"<s> {{ 1 }}\r\n", False)
    assert ChatTemplate("{{ messages[0].role }}", tokens).render(messages).add_special is None
    for source in ("{{ ''.__class__.__mro__ }}", "{{ raise_exception('no') }}"):
        with pytest.raises(InputError):
            ChatTemplate(source, tokens).render(messages)


def test_vocabulary_differences_are_summarised():
    def metadata(tokens, types, merges, **more):
        return {
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": types,
            "tokenizer.ggml.merges": merges,
            **more,
        }

    old = metadata([b"a", b"<x>", b"<y>"], [1, 3, 3], [b"a b"], gone=1)
    new = metadata([b"a", b"!<x>", b"!<y>"], [4, 3, 3], [b"a b", b"b c"])
    assert summarise(old, new) == [
        "merges: 1 added, 0 removed",
        '1 token went from type normal to user_defined (first: 0 "a")',
        '2 added tokens gained the prefix "!" (first: 1 "<x>")',
        "gone was removed (it was 1)",
    ]
