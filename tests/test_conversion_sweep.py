"""GPT-2 and two Llamas, converted by every release. docs/converters.md has the same list."""

from datetime import UTC, datetime, timedelta

import pytest
from packaging.version import Version

from llama_bisect.inputs.gguf_metadata import read_metadata
from llama_build import Host, open_source
from llama_build.convert.converter import Converter
from llama_build.convert.environment import Environment
from llama_build.convert.folders import open_folder
from support.models import llama2_folder, llama3_folder

pytestmark = pytest.mark.slow

# By upstream's name for the vocabulary: the first and last release that cannot, and their words.
CANNOT = {
    "gpt-2": [
        ("0.2.11", "0.2.12", "KeyError: 'hidden_size'"),
        ("0.2.13", "0.2.15", "failed to guess 'n_ctx'"),
        ("0.2.16", "0.2.26", 'Architecture "GPT2LMHeadModel" not supported'),
    ],
    "llama-spm": [],
    "llama-bpe": [
        ("0.2.11", "0.2.23", "Could not find vocab.json"),
        ("0.2.28", "0.2.29", "vocab.json not found"),
        ("0.2.55", "0.2.57", "Could not find any of ['vocab.json']"),
    ],
}
COMPARED = {
    "gpt-2": ("model", "tokens", "merges"),
    "llama-spm": ("model", "tokens", "scores", "token_type"),
    "llama-bpe": ("model", "tokens", "merges"),
}


def releases(source):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    newest = source.resolve(tomorrow.date().isoformat())
    return ["0.2.11", *source.history("0.2.11", newest).parents]


def refusal_of(name, version):
    for first, last, words in CANNOT[name]:
        if Version(first) <= Version(version) <= Version(last):
            return words
    return None


def outcome_of(conversion, name, right):
    if not conversion.path:
        return conversion.error
    found = read_metadata(conversion.path)
    keys = [f"tokenizer.ggml.{key}" for key in COMPARED[name]]
    wrong = [key for key in keys if found.get(key) != right[key]]
    return f"wrong {wrong}" if wrong else "right"


@pytest.mark.parametrize("name", CANNOT)
def test_every_release_converts_what_it_can(name, vocabularies, tmp_path):
    upstreams = vocabularies() / f"ggml-vocab-{name}.gguf"
    right = read_metadata(upstreams)
    if name == "gpt-2":
        model = "openai-community/gpt2"
    else:
        make = llama2_folder if name == "llama-spm" else llama3_folder
        model = make(tmp_path / "models" / name, upstreams)

    surprises = {}
    with Host() as host:
        source = open_source(host, "pypi")
        converter = Converter(host, Environment(host), open_folder(host, model))
        versions = releases(source)
        for version in versions:
            outcome = outcome_of(converter.convert(source.tree(version)), name, right)
            print(name, version, outcome)
            refusal = refusal_of(name, version)
            as_listed = refusal in outcome if refusal else outcome == "right"
            if not as_listed:
                surprises[version] = outcome
    assert "0.3.38" in versions
    assert surprises == {}
