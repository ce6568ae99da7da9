"""Offsets, streams, look-ups and pickles, on real libraries and upstream's vocabularies."""

import copy
import multiprocessing
import os
import pickle
import random
import shutil
import unicodedata
from itertools import pairwise

import numpy
import pytest

import llama_bisect
from llama_bindings import ClosedError, LibraryError, LoadError, Tokenizer, UnsupportedError
from llama_bisect.inputs.cases import read_cases
from llama_bisect.oracles.tokens import samples
from support.command import FOX_IDS
from support.standins import IDS, TEXT, loading

FOX = "The quick brown fox"
RELEASE = "0.3.38"
ONE_OF_EACH_KIND = ["llama-spm", "phi-3", "gpt-neox", "bert-bge", "nomic-bert-moe"]
OTHERS = "aquila baichuan command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe mpt"
EVERY_VOCABULARY = [
    *ONE_OF_EACH_KIND,
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (*OTHERS.split(), "qwen2", "qwen35", "refact", "starcoder")
    ),
]
ORDINARY = [*samples.ENGLISH, *samples.SCRIPTS, *samples.CODE, *samples.NUMBERS, *samples.EMOJI]
ODD = [*samples.MARKS_AND_FORMS, *samples.SPACES_AND_CONTROLS, *samples.NEAR_MISSES]


@pytest.fixture(scope="module")
def opened(library, vocabularies):
    folder, tokenizers = vocabularies(RELEASE), {}

    def of(name):
        if name not in tokenizers:
            model = folder / f"ggml-vocab-{name}.gguf"
            # Each architecture needs a lean build, and only nomic's changes how it tokenizes.
            tokenizers[name] = (
                llama_bisect.tokenizer(model, "b9222", repo="conda-forge")
                if name == "nomic-bert-moe"
                else Tokenizer(model, library(RELEASE), overrides={"general.architecture": "llama"})
            )
        return tokenizers[name]

    return of


def mixtures(tokenizer, count):
    rng = random.Random(1)
    specials = [tokenizer.token_text(token).decode() for token in tokenizer.special_ids.values()]
    parts = [*(word for text in ORDINARY for word in text.split()), *ODD, *specials * 10]
    for _ in range(count):
        yield "".join(rng.choice(parts) + rng.choice(["", " ", "  ", "\n"]) for _ in range(5))


def cut(tokenizer, text, **options):
    return [text[start:end] for start, end in tokenizer.offsets(text, **options)]


def test_the_list_has_every_vocabulary(vocabularies):
    names = {path.stem.removeprefix("ggml-vocab-") for path in vocabularies(RELEASE).glob("*.gguf")}
    assert names == {getattr(item, "values", [item])[0] for item in EVERY_VOCABULARY}


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("llama-spm", "Hi there", ["", "Hi", " there"]),
        ("llama-spm", " a", ["", "", " a"]),
        ("llama-spm", "a\u2581b</s>c", ["", "a", "\u2581b", "</s>", "c"]),
        ("llama-spm", "a🙂", ["", "a", "🙂", "🙂", "🙂", "🙂"]),
        ("llama-spm", "a🙂".encode(), [b"", b"a", b"\xf0", b"\x9f", b"\x99", b"\x82"]),
        ("phi-3", "<|user|>\n  Hi", ["", "<|user|>", "Hi"]),
        ("gpt-neox", "Hi    there", ["Hi", "    ", "there"]),
        ("bert-bge", "CAFE\u0301,  Über\0all", ["", "CAFE\u0301", ",", " Über", "all", ""]),
        ("bert-bge", "a🙂b [UNK] c", ["", "a🙂b", "[UNK]", " c", ""]),
        ("nomic-bert-moe", "ﬁne  cafe\u0301", ["", "ﬁne", " cafe\u0301", ""]),
        ("nomic-bert-moe", "a 𓀀𓀀 b", ["", "a", " ", "𓀀𓀀", " b", ""]),
    ],
)
def test_offsets_by_example(opened, name, text, parts):
    assert cut(opened(name), text) == parts


def folded(text):
    letters = unicodedata.normalize("NFKD", text).lower()
    return [character for character in letters if character.isascii() and character.isalnum()]


def check_offsets(tokenizer, text, **options):
    ids, spans = tokenizer.encode(text, **options), tokenizer.offsets(text, **options)
    assert len(spans) == len(ids) == tokenizer.count(text, **options)
    assert all(0 <= start <= end <= len(text) for start, end in spans)
    assert all(one[0] <= other[0] and one[1] <= other[1] for one, other in pairwise(spans))
    covered = {at for span in spans for at in range(*span)}
    assert all(at in covered for at, one in enumerate(text) if one.isascii() and one.isalnum())

    data = text.encode()
    normalises = tokenizer.vocab_type in ("wpm", "ugm")
    in_bytes = tokenizer.offsets(data, **options)
    for token, (start, end), (first, last) in zip(ids, spans, in_bytes, strict=True):
        assert len(text[:start].encode()) <= first <= last <= len(text[:end].encode())
        piece, part = tokenizer.piece(token), text[start:end]
        if "normal" not in tokenizer.token_attributes(token):
            assert normalises or data[first:last] in (piece, b"") or piece.isspace()
        elif not normalises:
            assert data[first:last].replace("▁".encode(), b" ") in (
                piece.replace("▁".encode(), b" "),
                piece.removeprefix(b" "),
            )
        elif part.isascii():  # any other character may have become several tokens
            assert folded(part) == folded(piece.decode())


@pytest.mark.parametrize("name", EVERY_VOCABULARY)
def test_offsets_hold_or_are_refused(opened, name, vocabularies):
    tokenizer = opened(name)
    upstreams = read_cases(vocabularies(RELEASE) / "ggml-vocab-llama-spm.gguf.inp")
    for text in (*ORDINARY, *(case.text.decode() for case in upstreams)):
        check_offsets(tokenizer, text)
    refused = []
    for number, text in enumerate(mixtures(tokenizer, 120)):
        try:
            check_offsets(tokenizer, text, add_special=number % 2, parse_special=number % 3)
        except UnsupportedError:
            refused.append(text)
    if tokenizer.vocab_type == "bpe":  # Falcon's lacks the bytes of some control characters
        for text in refused:
            assert len(tokenizer.decode(tokenizer.encode(text, add_special=False))) < len(
                text.encode()
            )
    elif tokenizer.vocab_type == "wpm":  # U+2581 is a space within a word, and unknown alone
        assert all("▁" in text.split() for text in refused), refused
    else:
        assert refused == []


@pytest.mark.parametrize(("name", "place"), [("gpt-neox", "position 2"), ("bert-bge", "byte 2")])
def test_a_text_that_the_tokens_do_not_spell_has_no_offsets(opened, name, place):
    with pytest.raises(UnsupportedError, match=place):
        opened(name).offsets(b"ab\xffc")


@pytest.mark.parametrize("version", ["0.2.0", "0.2.11", "0.2.12"])
def test_offsets_in_old_eras(library, spm, version):
    with Tokenizer(spm, library(version)) as tokenizer:
        assert "".join(cut(tokenizer, " Hi</s> there")) == " Hi</s> there"
        assert cut(tokenizer, "Hi there", add_special=False) == ["Hi", " there"]


@pytest.mark.parametrize("name", EVERY_VOCABULARY)
def test_a_stream_gives_each_character_as_soon_as_it_is_whole(opened, name):
    tokenizer, rng = opened(name), random.Random(1)
    for text in mixtures(tokenizer, 40):
        ids, stream, told = tokenizer.encode(text), tokenizer.decoder(errors="strict"), ""
        for count, token in enumerate(ids, 1):
            told += stream.add(token)
            assert told == tokenizer.decode(ids[:count]).decode(errors="ignore")
        assert (told, stream.finish()) == (tokenizer.decode_text(ids), "")
    for skip in (False, True) * 20:
        ids = [rng.randrange(rng.choice([300, tokenizer.vocab_size])) for _ in range(20)]
        stream = tokenizer.decoder(skip_special=skip)
        told = "".join(map(stream.add, ids)) + stream.finish()
        assert told == tokenizer.decode_text(ids, skip_special=skip)


def test_text_arrays_and_look_ups(opened):
    tokenizer = opened("llama-spm")
    array = tokenizer.encode_to_numpy(FOX)
    assert (array.tolist(), array.dtype) == (FOX_IDS, numpy.int32)
    assert tokenizer.encode_to_numpy("", add_special=False).shape == (0,)
    assert tokenizer.decode_text(array) == f"<s> {FOX}"
    assert tokenizer.decode_text(array, skip_special=True) == f" {FOX}"
    assert tokenizer.decoder().add(array[1]) == " The"
    with pytest.raises(TypeError, match="integer"):
        tokenizer.decoder().add([1, 2])
    half = tokenizer.encode("🙂", add_special=False)[1:3]
    assert tokenizer.decode_text(half) == "\ufffd"
    with pytest.raises(UnicodeDecodeError):
        tokenizer.decode_text(half, errors="strict")
    assert list(map(tokenizer.token_id, ["▁The", b"</s>", " The"])) == [450, 2, None]
    assert list(map(tokenizer.piece_id, [" The", "a", b"\xf0", "▁The"])) == [450, 29874, 243, None]


@pytest.mark.parametrize(
    ("method", "given", "cause"),
    [
        ("encode", None, "not NoneType"),
        ("count", ["a"], "use encode_batch"),
        ("encode_batch", ["a", 1.5], "text 1 .* float"),
        ("decode", "ab", "integer"),
        ("decode", numpy.array([[1, 2]]), "one dimension"),
        ("decode_text", b"ab", "takes ids"),
    ],
)
def test_a_wrong_type_is_named(opened, method, given, cause):
    with pytest.raises(TypeError, match=cause):
        getattr(opened("llama-spm"), method)(given)


def test_a_pickle_works_in_a_pool_and_each_copy_closes_alone(library, spm, monkeypatch):
    monkeypatch.chdir(spm.parent)
    tokenizer = Tokenizer(spm.name, library(RELEASE), overrides={"tokenizer.ggml.bos_token_id": 2})
    monkeypatch.chdir("/")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(tokenizer.encode, [FOX] * 50, 1) == [[2, *FOX_IDS[1:]]] * 50
    one, other = copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))
    tokenizer.close()
    one.close()
    assert other.offsets("Hi") == [(0, 0), (0, 2)]
    for use in (lambda: one.count("a"), lambda: pickle.dumps(one)):
        with pytest.raises(ClosedError):
            use()


def test_a_pickle_of_a_model_that_has_changed_is_refused(library, spm, tmp_path):
    model = shutil.copy(spm, tmp_path)
    pickled = pickle.dumps(Tokenizer(model, library("0.2.12")))
    os.utime(model, (0, 0))
    with pytest.raises(LoadError, match="has changed"):
        pickle.loads(pickled)


def test_a_folder_as_the_library(library, spm, tmp_path):
    prefix = library("0.2.12").parent.parent
    shutil.copytree(prefix / "lib", tmp_path / "build/lib")
    shutil.copytree(prefix / "include", tmp_path / "include")
    for folder in (prefix, prefix / "lib", tmp_path, tmp_path / "build"):
        assert Tokenizer(spm, folder).count(FOX) == len(FOX_IDS)
    with pytest.raises(LibraryError, match="has no libllama"):
        Tokenizer(spm, tmp_path / "include")


def test_a_tokenizer_of_a_revision(standin):
    with llama_bisect.tokenizer(standin.model, "master", repo=standin.path) as tokenizer:
        assert tokenizer.encode(TEXT) == IDS
    with pytest.raises(llama_bisect.InputError, match="cannot read the model"):
        llama_bisect.tokenizer("missing.gguf", "master", repo=standin.path)
    assert "tokenizer" in dir(llama_bisect)
    with pytest.raises(TypeError, match="such as 'b9222'"):
        llama_bisect.tokenizer(standin.model, 9222, repo=standin.path)
    standin.commit("Crash", loading("abort();"))
    with pytest.raises(llama_bisect.Untestable, match=r"cannot open .*crash"):
        llama_bisect.tokenizer(standin.model, "master", repo=standin.path)
