"""`llama_bindings` on real libraries."""

import logging
import os
import shutil
import subprocess
import sys
import threading

import pytest

import llama_bindings
from llama_bindings import Tokenizer
from llama_bindings.declarations import translate
from support.command import FOX_IDS

FOX = "The quick brown fox"


@pytest.fixture(scope="module")
def newest(library):
    return library("0.3.38")


@pytest.fixture(scope="module")
def bpe(newest, vocabularies):
    with Tokenizer(vocabularies() / "ggml-vocab-llama-bpe.gguf", newest) as tokenizer:
        yield tokenizer


def test_encode_and_vocabulary_facts(newest, spm):
    with Tokenizer(spm, newest) as tokenizer:
        assert tokenizer.encode(FOX) == FOX_IDS
        assert tokenizer.encode(FOX.encode(), add_special=False) == FOX_IDS[1:]
        assert tokenizer.encode("</s>", add_special=False) == [2]
        assert len(tokenizer.encode("</s>", add_special=False, parse_special=False)) > 1
        assert (tokenizer.vocab_size, tokenizer.vocab_type, tokenizer.adds_bos) == (
            32000,
            "spm",
            True,
        )
        assert tokenizer.special_ids.items() >= {"bos": 1, "eos": 2, "nl": 13}.items()
        assert tokenizer.token_attributes(1) == {"control"}
        assert tokenizer.token_text(450) == "▁The".encode()
        assert tokenizer.token_score(450) < 0
        assert tokenizer.decode(FOX_IDS[1:]) == b" " + FOX.encode()
        assert tokenizer.detokenize(FOX_IDS[1:]) == FOX.encode()


@pytest.mark.parametrize("text", [" " * 200 + "a", "🙂\0é\r\n", "", "<|eot_id|>", "=" * 300])
def test_decode_drops_no_byte(bpe, text):
    ids = bpe.encode(text, add_special=False)
    assert bpe.decode(ids) == bpe.detokenize(ids) == text.encode()


def test_a_batch_equals_single_calls(bpe):
    texts = [f"Line {n}: " + "é" * (n % 9) for n in range(200)]
    assert bpe.encode_batch(texts, threads=3) == list(map(bpe.encode, texts))
    assert bpe.encode_batch([]) == []
    first, second = bpe.encode_batch(["same", "same"])
    assert first == second
    assert first is not second


@pytest.mark.parametrize("token", [-1, 128256, 2**40])
def test_an_id_out_of_range_is_an_error(bpe, token):
    for call in (bpe.piece, bpe.token_text, bpe.token_attributes, lambda t: bpe.detokenize([t])):
        with pytest.raises(llama_bindings.TokenRangeError):
            call(token)


def test_close_waits_for_calls_in_flight_and_refuses_later_ones(newest, spm):
    tokenizer, started, counts = Tokenizer(spm, newest), threading.Event(), []

    def work():
        with pytest.raises(llama_bindings.ClosedError):
            while True:
                counts.append(len(tokenizer.encode("word " * 5000)))
                started.set()

    thread = threading.Thread(target=work)
    thread.start()
    started.wait()
    tokenizer.close()
    thread.join()
    assert set(counts) == {5002}
    with pytest.raises(llama_bindings.ClosedError):
        tokenizer.decode([1])


def test_overrides(newest, spm):
    with Tokenizer(spm, newest, overrides={"tokenizer.ggml.bos_token_id": 2}) as tokenizer:
        assert tokenizer.encode("") == [2]
    for wrong in ({"tokenizer.ggml.bos_token_id": "two"}, {"k" * 200: 1}):
        with pytest.raises(llama_bindings.UnsupportedError):
            Tokenizer(spm, newest, overrides=wrong)


def test_load_errors_name_the_cause_and_logs_reach_logging(newest, spm, caplog):
    with (
        caplog.at_level(logging.INFO, "llama_bindings"),
        pytest.raises(llama_bindings.LoadError, match="unknown tokenizer"),
    ):
        Tokenizer(spm, newest, overrides={"tokenizer.ggml.model": "nonsense"})
    assert {"INFO", "ERROR"} <= {record.levelname for record in caplog.records}


def test_a_model_without_a_vocabulary_is_an_error_and_no_abort(newest, spm):
    with pytest.raises(llama_bindings.LoadError, match="no vocabulary"):
        Tokenizer(spm, newest, overrides={"tokenizer.ggml.model": "none"})


def test_an_old_era_refuses_what_it_cannot_do(library, spm):
    old = library("0.2.11")
    with Tokenizer(spm, old) as tokenizer:
        assert tokenizer.encode(FOX) == FOX_IDS
        assert tokenizer.token_attributes(1) == {"control"}
        with pytest.raises(llama_bindings.UnsupportedError):
            tokenizer.encode(FOX, parse_special=True)
        with pytest.raises(llama_bindings.UnsupportedError):
            tokenizer.detokenize([1])
    with pytest.raises(llama_bindings.UnsupportedError):
        Tokenizer(spm, old, overrides={"a": 1})


def test_a_header_that_does_not_match_is_refused(library, newest, spm, tmp_path):
    old = library("0.2.11")
    for lib, other in ((old, newest), (newest, old)):
        with pytest.raises(llama_bindings.HeaderError, match="does not belong"):
            Tokenizer(spm, lib, header=other.parent.parent / "include/llama.h")
    lonely = tmp_path / "a/b/c/libllama.so"
    lonely.parent.mkdir(parents=True)
    shutil.copy(newest, lonely)
    with pytest.raises(llama_bindings.HeaderError, match=r"no llama\.h"):
        Tokenizer(spm, lonely)


def test_an_unknown_argument_is_never_guessed(newest, spm, tmp_path):
    header = shutil.copytree(newest.parent.parent / "include", tmp_path / "include") / "llama.h"
    header.write_text(header.read_text().replace("parse_special);", "parse_special, int mode);"))
    with pytest.raises(llama_bindings.HeaderError, match="mode"):
        Tokenizer(spm, newest, header=header)


def test_declarations_that_are_not_needed_may_be_broken():
    header = b"""
        typedef void (*broken)(no_such_type);
        static inline int twice(int x) { if (x) { return 2 * x; } return 0; }
        enum { WIDTH = 4 };
        struct params { char name[WIDTH]; struct elsewhere * other; };
        int wanted(struct params given, const struct llama_vocab * v);
    """
    assert translate({"llama.h": header}, ["wanted"])[1] == {"wanted": ["given", "<vocab>"]}


@pytest.mark.slow
def test_an_installed_library(spm):
    """LLAMA_TEST_LIBRARY names a libllama that someone else built, such as conda-forge's."""
    if not (path := os.environ.get("LLAMA_TEST_LIBRARY")):
        pytest.skip("LLAMA_TEST_LIBRARY is not set")
    code = "import sys, llama_bindings as b; print(b.Tokenizer(*sys.argv[1:3]).encode(sys.argv[3]))"
    output = subprocess.check_output([sys.executable, "-c", code, spm, path, FOX], text=True)
    assert output.strip() == str(FOX_IDS)


@pytest.mark.parametrize(
    "version",
    [
        "0.2.0",
        "0.2.11",
        "0.2.12",
        *(pytest.param(v, marks=pytest.mark.slow) for v in ("0.2.56", "0.2.82", "0.3.7")),
    ],
)
def test_vocabulary_facts_in_each_era(library, spm, version):
    with Tokenizer(spm, library(version)) as tokenizer:
        assert (tokenizer.vocab_size, tokenizer.vocab_type) == (32000, "spm")
        assert tokenizer.special_ids.items() >= {"bos": 1, "eos": 2}.items()
        assert (tokenizer.token_attributes(13), tokenizer.token_text(13)) == ({"byte"}, b"<0x0A>")
