"""Users' files and arguments."""

import contextlib
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, strategies as st

from llama_bisect import Case, InputError, parse_ids, read_cases, read_prompt, write_cases
from llama_bisect.inputs.chat import ChatTemplate, messages_of, read_request
from llama_bisect.inputs.gguf_metadata import read_metadata
from llama_bisect.inputs.metadata_diff import summarise
from llama_bisect.inputs.settings import parse_value
from llama_bisect.oracles.tokens.corpus import make_corpus
from llama_build.convert.folders import ModelFolder
from support.command import cli
from support.models import write_gguf, write_json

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


ROWS = ["     1 -> '<s>'", "   450 -> ' The'", "    13 -> '\n'"]
LISTING = "\n".join(ROWS) + "\n"
TABLE = "| Index | ID |\n|---|---|\n| 0 | 1 |\n| 1 | 450 |\n| 2 | 13 |\n"


@pytest.mark.parametrize(
    "text",
    [
        "1      -> '<s>'\n450    -> ' The'\n13 -> '\n'",
        "1\t->\t'<s>'\n450->' The'\n13 -> 'x'",
        "".join(f"0.00.035.06{n} I {row}\n" for n, row in enumerate(ROWS)),
        "".join(f"[170000000{n}] {row}\n" for n, row in enumerate(ROWS)),
        "".join(f"\x1b[32m{row}\x1b[0m\n" for row in ROWS),
        *("> " + text.replace("\n", "\n> ") for text in (LISTING, TABLE, "1 450\n13")),
        LISTING.replace("\n", "\r"),
        LISTING.replace("\n", "\n\n"),
        LISTING.replace(" The'", "ff' (utf-8 decode failure)"),
        LISTING.replace(" The'", " The'   <-- wrong"),
        f"{'.' * 80}\nmain: prompt: 'a'\nmain: number of tokens in prompt = 3\n{LISTING}\nIt's so",
        f"2026-01-02 loading\n...\n{LISTING}Total number of tokens: 3",
    ],
)
def test_no_id_of_a_paste_is_lost(text):
    assert parse_ids(text) == (1, 450, 13)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LISTING + "Total number of tokens: 4", "total says 4"),
        ("[1, 450]\nTotal number of tokens: 3", "total says 3"),
        (f"main: number of tokens in prompt = 9\n{LISTING}", "total says 9"),
        ("1\nTotal number of tokens: 1\n2\nTotal number of tokens: 1", "two totals"),
        (f"Before:\n{LISTING}After:\n{LISTING}", "line 6 .* interrupts"),
        (f"{LISTING}main: prompt: 'a'\n{LISTING}", "interrupts"),
        (f"{LISTING}\n{LISTING}", "second list"),
        (f"{LISTING}[1, 1576, 13]", "second list"),
        (f"{TABLE}\n{LISTING}", "second list"),
        (f"{TABLE}\n[1, 1576, 13]", "second list"),
        ("```\n1 450\n```\n```\n1 1576\n```", "two lists"),
        (f" {ROWS[0]}\n-{ROWS[1]}\n+  1576 -> 'The'", "does not start as"),
        (f"{ROWS[0]}\n...\n{ROWS[1]}", "interrupts"),
        (f"{LISTING}[...]", "left out"),
        (f"…\n{LISTING}", "left out"),
        (f"{ROWS[0]} ...", "left out"),
        (f"{LISTING}(20 more lines)", "left out"),
        (f"{ROWS[0]} {ROWS[1]}", "several ids"),
        (f"{ROWS[0]}\n   450 -> ' Th", "cut off"),
        (f"{ROWS[0]}\n   450 ->", "not of the form"),
        (f'{ROWS[0]}\n   450 -> " The"', "not of the form"),
        (f"    -1 -> ''\n{ROWS[1]}", "not of the form"),
        (f"{ROWS[0]}\n128,000 -> 'a'", "not of the form"),
        ("|id|\n|1|\n...\n|13|", "interrupts"),
        (f"{TABLE}...", "left out"),
        (TABLE.replace("| 1 | 450 |\n", ""), "rows are missing"),
        ("|id|\n|-|\n|1|\n|-|\n|13|", "not a token id"),
        ("|id|\n|-|", "no ids"),
        ("| text | n | id |\n| | | 3 | 91 |", "does not fit"),
        ("0\t1\n1\t450\n2\t13", "counts the rows"),
        ("128,000", "not a token id"),
        ("```1 450\n13\n```", "not a token id"),
    ],
)
def test_part_of_a_paste_is_never_taken_for_all(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_ids(text)


PIECES = st.lists(st.sampled_from([*"'\n\r\f\u2028 |>.`", "->", "...", "[", ","]), max_size=4)


@given(
    st.lists(st.tuples(st.integers(0, 10**6), PIECES.map("".join) | st.just(" 7 a")), min_size=1),
    st.sampled_from(["{:6} -> '{}'\n", "{:<6} -> '{}'\r\n", "12:00:01 I {:6} -> '{}'\n"]),
)
def test_any_listing_gives_all_its_ids(tokens, row):
    listing = "".join(row.format(*token) for token in tokens)
    total = f"Total number of tokens: {len(tokens)}\n"
    assert parse_ids(listing + total) == tuple(token for token, _ in tokens)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf16_file_of_ids_gets_its_cause(tmp_path, encoding):
    (tmp_path / "ids").write_text(LISTING, encoding)
    done = cli("check", "--text", "a", "--expect", tmp_path / "ids", cwd=tmp_path)
    assert done.refused(129, "UTF-16")


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce RLIMIT_AS")
def test_a_small_file_needs_little_memory(tmp_path):
    (tmp_path / "cases").write_text('{"text":"a"}')
    code = "import llama_bisect; print(llama_bisect.read_cases('cases')[0].text)"
    limited = ["sh", "-c", 'ulimit -v 400000; exec "$@"', "sh", sys.executable, "-c", code]
    assert subprocess.check_output(limited, cwd=tmp_path) == b"b'a'\n"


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
        ("a.inp", b"a\n__ggml_vocab_test__ \nb\n__ggml_vocab_test__\n", "spaces after"),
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
    for read in (read_cases, read_request):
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


def test_a_big_endian_gguf_gets_its_cause(tmp_path):
    (tmp_path / "a.gguf").write_bytes(struct.pack(">4sIQQ", b"GGUF", 3, 0, 0))
    with pytest.raises(InputError, match="big-endian"):
        read_metadata(tmp_path / "a.gguf")


VOCABULARY = {
    "tokenizer.ggml.tokens": ["<s>", "a"],
    "tokenizer.ggml.token_type": [3, 1],
    "tokenizer.ggml.merges": ["a a"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.padding_token_id": 1,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
}
HELLO = [{"role": "user", "content": "Hello"}]


def shape(value):
    return [shape(value[0])] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("key", VOCABULARY)
def test_a_key_of_the_wrong_type_stops_only_a_chat_that_needs_it(tmp_path, key):
    usual = read_metadata(write_gguf(tmp_path / "usual.gguf", VOCABULARY))
    for value in (1, 0.5, "1", [1, 2], ["a", "b"], [[1], [2]]):
        if shape(value) == shape(VOCABULARY[key]):
            continue
        odd = read_metadata(write_gguf(tmp_path / "odd.gguf", VOCABULARY | {key: value}))
        assert make_corpus(odd, 0)
        assert key in "".join(summarise(usual, odd))
        if key.endswith(("template", ".tokens", "bos_token_id")):
            with pytest.raises(InputError, match=f"{key} has the wrong type"):
                ChatTemplate.from_metadata(odd)
        else:
            assert ChatTemplate.from_metadata(odd).render(HELLO).text == b"<s>Hello"


@pytest.mark.parametrize(
    "config",
    [
        {"chat_template": 5},
        {"chat_template": ["a"]},
        {"chat_template": "{{ bos_token }}", "bos_token": {"id": 1}},
        {"chat_template": "{{ bos_token }}", "bos_token": 1},
    ],
)
def test_a_folders_chat_settings_of_the_wrong_type_get_their_cause(tmp_path, config):
    folder = ModelFolder("mine", write_json(tmp_path, tokenizer_config=config), False)
    with pytest.raises(InputError, match="wrong type"):
        ChatTemplate.from_folder(folder)


@pytest.mark.parametrize("key", ["tools", "system", "chat_template_kwargs"])
def test_no_part_of_a_requests_prompt_is_dropped(tmp_path, key):
    write_json(tmp_path, chat={"messages": HELLO, key: "something"})
    with pytest.raises(InputError, match=key):
        messages_of(read_request(tmp_path / "chat.json"))


def test_content_in_parts_is_never_rendered_as_a_python_list():
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert ChatTemplate("{{ messages[0].content[0].text }}", {}).render(messages).text == b"Hello"
    with pytest.raises(InputError, match="as one string"):
        ChatTemplate("{{ messages[0].content }}", {}).render(messages)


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


def test_our_own_line_of_ids_is_read_whole_or_refused():
    assert parse_ids('  input  "a"\n  b100   2 tokens: 1 450\n\n   450 " a"\n') == (1, 450)
    for text in ("3 tokens: 1 450 …", "3 tokens: 1 450", "before 1 token: 1\nafter 1 token: 2"):
        with pytest.raises(InputError, match=r"--json has|two lists"):
            parse_ids(text)
