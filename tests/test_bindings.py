"""`llama_bindings` on real libraries."""

import logging
import os
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy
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


@pytest.mark.parametrize(("no", "yes"), [(0, 1), ("", "yes"), ([], 2), (numpy.False_, numpy.True_)])
def test_a_flag_is_taken_by_its_truth(library, spm, no, yes):
    with Tokenizer(spm, library("0.2.12")) as tokenizer:
        assert tokenizer.encode("</s>", add_special=yes, parse_special=yes) == [1, 2]
        plain = tokenizer.encode("</s>", add_special=False, parse_special=False)
        assert tokenizer.encode("</s>", add_special=no, parse_special=no) == plain
        assert tokenizer.encode_batch(["</s>"], add_special=no, parse_special=no) == [plain]


def test_detokenize_takes_flags_by_their_truth(bpe):
    ids = bpe.encode("a<|eot_id|>", add_special=False)
    assert bpe.detokenize(ids, remove_special=None, unparse_special=2) == b"a<|eot_id|>"


def test_a_header_that_is_not_c_gets_one_line(library, spm, tmp_path):
    path = library("0.2.12")
    for data in (path.read_bytes(), b"\xff\xfe;", b"#error \xff\n#error more\n"):
        (tmp_path / "llama.h").write_bytes(data)
        with pytest.raises(llama_bindings.HeaderError, match=r"\A.*llama\.h.*\Z"):
            Tokenizer(spm, path, header=tmp_path / "llama.h")


SMALLEST_HEADER = """
#include <stdbool.h>
typedef int llama_token;
struct llama_model;
struct llama_vocab;
struct llama_model_params { bool vocab_only; };
enum ggml_log_level { GGML_LOG_LEVEL_INFO, GGML_LOG_LEVEL_ERROR };
typedef void (*ggml_log_callback)(enum ggml_log_level level, const char * text, void * user_data);
void llama_log_set(ggml_log_callback log_callback, void * user_data);
struct llama_model_params llama_model_default_params(void);
struct llama_model * llama_model_load_from_file(
    const char * path_model, struct llama_model_params params);
void llama_model_free(struct llama_model * model);
const struct llama_vocab * llama_model_get_vocab(const struct llama_model * model);
int llama_vocab_n_tokens(const struct llama_vocab * vocab);
int llama_tokenize(const struct llama_vocab * vocab, const char * text, int text_len,
    llama_token * tokens, int n_tokens_max, bool add_special, bool parse_special);
int llama_token_to_piece(const struct llama_vocab * vocab, llama_token token, char * buf,
    int length, int lstrip, bool special);
"""
# A token is a byte. Each step logs, which lets a test act in the middle of a call.
SMALLEST_LIBRARY = r"""
#include "llama.h"
static ggml_log_callback say;
void llama_log_set(ggml_log_callback callback, void * data) { say = callback; }
struct llama_model_params llama_model_default_params(void) {
    return (struct llama_model_params) {false};
}
struct llama_model * llama_model_load_from_file(const char * path, struct llama_model_params p) {
    say(0, "load\n", 0);
    return (void *) &say;
}
void llama_model_free(struct llama_model * model) { say(0, "free\n", 0); }
const struct llama_vocab * llama_model_get_vocab(const struct llama_model * model) {
    return (const void *) model;
}
int llama_vocab_n_tokens(const struct llama_vocab * vocab) { return 256; }
int llama_tokenize(const struct llama_vocab * vocab, const char * text, int length,
        llama_token * tokens, int room, bool add, bool parse) {
    say(0, "tokenize\n", 0);
    for (int i = 0; i < length; i++) tokens[i] = (unsigned char) text[i];
    return length;
}
int llama_token_to_piece(const struct llama_vocab * vocab, llama_token token, char * buffer,
        int room, int lstrip, bool special) {
    *buffer = token;
    return 1;
}
"""
PRELUDE = """
import logging, os, signal, sys, threading
from llama_bindings import Tokenizer

steps, once = [], {}  # what the library has logged; what to do when it next logs a step

def on_step(record):
    steps.append(record.getMessage())
    once.pop(steps[-1], lambda: None)()

logging.getLogger("llama_bindings").setLevel(logging.INFO)
logging.getLogger("llama_bindings").addFilter(on_step)
signal.alarm(60)  # a hang must end the test

def opened():
    return Tokenizer(sys.argv[1], sys.argv[1])

def fork_during(step, call, in_child):
    reached, forked = threading.Event(), threading.Event()
    once[step] = lambda: (reached.set(), forked.wait())
    threading.Thread(target=call).start()
    reached.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        in_child()
        os._exit(0)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
"""
SCENES = {
    "the smallest header": """
        with opened() as tokenizer:
            assert tokenizer.decode(tokenizer.encode("ab")) == b"ab"
        tokenizer.close()
        assert steps == ["load", "tokenize", "free"]
    """,
    "a fork during encode": """
        tokenizer = opened()
        def in_child():
            assert tokenizer.encode("a") == [97]
            tokenizer.close()
            assert steps[-1] == "free"
        fork_during("tokenize", lambda: tokenizer.encode("b"), in_child)
        tokenizer.close()
    """,
    "a fork during an open": """
        from llama_bindings import concurrency
        concurrency._FORK_WAIT_SECONDS = 0.1  # this open never ends before the fork
        fork_during("load", opened, opened)
        assert opened().encode("a") == [97]
    """,
    "close in a signal handler": """
        tokenizer = opened()
        signal.signal(signal.SIGUSR1, lambda *_: (tokenizer.close(), steps.append("closed")))
        once["tokenize"] = lambda: signal.raise_signal(signal.SIGUSR1)
        assert tokenizer.encode("a") == [97]
        assert steps == ["load", "tokenize", "closed", "free"]
    """,
    "an open in a signal handler": """
        signal.signal(signal.SIGUSR1, lambda *_: opened().close())
        once["load"] = lambda: signal.raise_signal(signal.SIGUSR1)
        tokenizer = opened()
        assert steps == ["load", "load", "free"]
    """,
}


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smallest")
    (folder / "llama.h").write_text(SMALLEST_HEADER)
    (folder / "llama.c").write_text(SMALLEST_LIBRARY)
    subprocess.run(["cc", "-shared", "-fPIC", "llama.c", "-olibllama.so"], cwd=folder, check=True)
    return folder / "libllama.so"


@pytest.mark.parametrize("scene", SCENES)
def test_nothing_hangs_or_is_freed_early(smallest, scene):
    code = PRELUDE + textwrap.dedent(SCENES[scene])
    subprocess.run([sys.executable, "-c", code, smallest], check=True)
