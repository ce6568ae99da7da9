"""A conversion is the one that the revision's user would have made by hand."""

import json
import shutil
import subprocess

import pytest

from llama_bisect.inputs.gguf_metadata import read_metadata
from llama_build import Host, HostError, Tree, open_source
from llama_build.convert.converter import Converter, launch
from llama_build.convert.environment import Environment
from llama_build.convert.folders import open_folder
from llama_build.tree import File
from llama_build.workspace import Workspace
from support.command import cli
from support.models import SHAPE, llama2_folder, write_json

slow = pytest.mark.slow
GPT2 = "openai-community/gpt2"
QWEN_CODE = """
from transformers import PreTrainedTokenizerFast

class QWenTokenizer(PreTrainedTokenizerFast):
    mergeable_ranks = {b"a": 0, b" ": 1, b" a": 2}
    special_tokens = {"<|endoftext|>": 50256}
"""


class Conversions:
    def __init__(self, host):
        self.host, self.environment = host, Environment(host)
        self.source = open_source(host, "pypi")

    def of_tree(self, tree, model, trusted=False, environment=None):
        folder = open_folder(self.host, model, trusted)
        return Converter(self.host, environment or self.environment, folder).convert(tree)

    def metadata(self, version, model, trusted=False):
        conversion = self.of_tree(self.source.tree(version), model, trusted)
        assert conversion.error == ""
        return read_metadata(conversion.path)


@pytest.fixture(scope="module")
def conversions():
    with Host() as host:
        yield Conversions(host)


@pytest.fixture(scope="module")
def made_up(conversions, standin_python):
    """For converters that use nothing of transformers."""
    made_up = Conversions(conversions.host)
    vars(made_up.environment)["_managed"] = standin_python
    return made_up


@pytest.fixture
def llama2(spm, tmp_path):
    return llama2_folder(tmp_path / "downloads" / "phi3-finetune", spm)


@pytest.fixture
def gpt2(conversions, tmp_path):
    return shutil.copytree(open_folder(conversions.host, GPT2).path, tmp_path / "gpt2")


def tree_of(**scripts):
    return Tree({f"{name}.py": File.of(code.encode()) for name, code in scripts.items()})


def test_a_phi3_finetune_strips_the_spaces_after_its_special_tokens(llama2):
    config = json.loads((llama2 / "config.json").read_text())
    write_json(llama2, config=config | {"vocab_size": 32001}, added_tokens={"<|endoftext|>": 32000})
    text = "Hi</s>\n\n\nthere</s>"
    given = ("--repo", "pypi", "--convert", llama2, "--text", text, "--json", "--lean")
    done = cli("tokenize", "0.3.38", *given)
    assert done.json["results"][0]["ids"] == [1, 6324, 2, 727, 2]


@pytest.mark.parametrize(
    "version",
    ["0.3.6", *(pytest.param(v, marks=slow) for v in ("0.2.20", "0.3.38"))],
)
def test_the_metadata_is_that_of_the_users_own_folder(conversions, llama2, tmp_path, version):
    (llama2 / "README.md").write_text("---\nmodel_name: Kettle\nlicense: mit\n---\n")
    workspace, target = Workspace(tmp_path), tmp_path / "by hand.gguf"
    tree = conversions.source.tree(version)
    workspace.sync(tree.only(lambda path: path.endswith(".py")))
    script = "convert.py" if version == "0.2.20" else "convert_hf_to_gguf.py"
    folder = open_folder(conversions.host, llama2)
    command = launch(conversions.environment, folder, workspace.source / script)
    subprocess.run([*command, llama2, "--vocab-only", "--outfile", target], check=True)
    ours = conversions.metadata(version, llama2)
    assert ours["general.name"] == (b"downloads" if version == "0.2.20" else b"Kettle")
    assert ours == read_metadata(target)


def test_a_new_name_or_model_card_is_a_new_conversion(made_up, tmp_path):
    tree = tree_of(
        convert_hf_to_gguf="import pathlib, sys\n"
        "model, target = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[-1])\n"
        "target.write_text(model.name + (model / 'README.md').read_text())"
    )
    folder = write_json(tmp_path / "one", config={})
    (tmp_path / "link").symlink_to(folder)
    for model, card in ((folder, "A"), (folder, "B"), (tmp_path / "link", "B")):
        (folder / "README.md").write_text(card)
        assert made_up.of_tree(tree, model).path.read_text() == model.name + card


@pytest.mark.parametrize("version", ["0.3.6", pytest.param("0.3.16", marks=slow)])
def test_a_hub_model_is_named_as_its_clone_would_be(conversions, version):
    metadata = conversions.metadata(version, GPT2)
    assert metadata["general.name"] == b"Gpt2"
    assert metadata["general.license"] == b"mit"  # from the model card
    assert metadata["tokenizer.ggml.tokens"][15496] == b"Hello"


def test_llama_converts_where_the_general_script_lacks_it(conversions, llama2, spm):
    conversion = conversions.of_tree(conversions.source.tree("0.2.18"), llama2)
    assert (conversion.error, conversion.note) == ("", "converted with convert.py")
    key = "tokenizer.ggml.tokens"
    assert read_metadata(conversion.path)[key] == read_metadata(spm)[key]


def test_an_architecture_converts_with_its_own_script(conversions, gpt2):
    config = json.loads((gpt2 / "config.json").read_text())
    write_json(gpt2, config=config | {"architectures": ["GPTBigCodeForCausalLM"]})
    metadata = conversions.metadata("0.2.12", gpt2)
    assert metadata["general.architecture"] == b"starcoder"
    assert metadata["tokenizer.ggml.tokens"][15496] == b"Hello"


def test_qwen_1_converts(conversions, gpt2):
    own = {"architectures": ["QWenLMHeadModel"], "vocab_size": 50257, "rotary_emb_base": 1}
    write_json(
        gpt2,
        config={**own, "layer_norm_epsilon": 1e-5, **SHAPE},
        tokenizer_config={"auto_map": {"AutoTokenizer": [None, "own.QWenTokenizer"]}},
    )
    (gpt2 / "own.py").write_text(QWEN_CODE)
    tokens = conversions.metadata("0.3.6", gpt2, trusted=True)["tokenizer.ggml.tokens"]
    assert [token.decode() for token in tokens[:3]] == ["a", "Ġ", "Ġa"]


def test_packages_that_are_only_imported_are_not_needed(conversions, tmp_path):
    tree = tree_of(
        convert_hf_to_gguf="import sys, torch\n"
        "from mistral_common.tokens.tokenizers.tekken import Tekkenizer\n"
        "open(sys.argv[-1], 'w').write('done')"
    )
    assert conversions.of_tree(tree, write_json(tmp_path, config={})).path.read_text() == "done"


def test_a_converter_gets_its_own_gguf_py(conversions, llama2, monkeypatch):
    monkeypatch.setenv("NO_LOCAL_GGUF", "1")
    assert len(conversions.metadata("0.2.11", llama2)["tokenizer.ggml.tokens"]) == 32000


def case(code, words, name):
    return pytest.param(code, words, id=name)


CALL_TRANSFORMERS = "from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(model)"
OUR_FAILURES = [
    case("from transformers import moved", "moved", "moved name"),
    case("import numpy; numpy.float_", "float_", "moved attribute"),
    case("import numpy; numpy.zeros(1).ptp()", "ptp", "moved method"),
    case("import yaml; yaml.safe_load('', old=1)", "'old'", "changed signature"),
    case("import absent", "package absent", "absent package"),
    case("try: import absent\nexcept ImportError: sys.exit('No')", "package absent", "reworded"),
    case("raise ImportError('Please install it')", "Please install", "asked for"),
    case("import torch; torch.zeros(1)", "package torch", "torch"),
    case("from mistral_common.a import B; B()", "package mistral_common", "mistral"),
    case(CALL_TRANSFORMERS, "may not fit", "inside transformers"),
    case("open(model + '/model.safetensors')", "model.safetensors", "weights"),
    case("open(sys.path[0] + '/models/ggml-vocab-a.gguf')", "ggml-vocab-a", "borrowed"),
    case("import os; os.kill(os.getpid(), 15)", "SIGTERM", "signal"),
]
ITS_FAILURES = [
    case("import convert; convert.typo", "no attribute 'typo'", "own attribute"),
    case("from convert import typo", "cannot import name 'typo'", "own name"),
    case("import conversion", "No module named 'conversion'", "own module"),
    case("import convert; convert.helper(old=1)", "'old'", "own signature"),
    case("raise ValueError('The cause.\\nA hint.')", "ValueError: The cause.", "two lines"),
    case("None.vocab", "no attribute 'vocab'", "None"),
    case("open(model + '/tokenizer.json')", "tokenizer.json", "file that the model lacks"),
]


def failing_tree(code):
    script = f"import sys\nmodel = sys.argv[1]\n{code}"
    return tree_of(convert_hf_to_gguf=script, convert="def helper(): pass")


@pytest.mark.parametrize(("code", "words"), OUR_FAILURES)
def test_a_failure_of_our_making_is_no_verdict(
    conversions, made_up, tmp_path, monkeypatch, code, words
):
    conversions = conversions if "transformers" in code else made_up
    cache, kept = conversions.host.cache, []  # its listing would show other workers' entries too
    put = cache.put

    def recording(kind, *arguments, **options):
        kept.append(kind)
        return put(kind, *arguments, **options)

    monkeypatch.setattr(cache, "put", recording)
    with pytest.raises(HostError, match=words):
        conversions.of_tree(failing_tree(code), write_json(tmp_path, config={}))
    assert "conversions" not in kept


@pytest.mark.parametrize(("code", "words"), ITS_FAILURES)
def test_a_converters_own_failure_is_the_revisions(made_up, tmp_path, code, words):
    assert words in made_up.of_tree(failing_tree(code), write_json(tmp_path, config={})).error


def test_a_failure_inside_the_users_own_transformers_is_the_revisions(conversions, tmp_path):
    own = Environment(conversions.host, conversions.environment.python)
    tree, folder = failing_tree(CALL_TRANSFORMERS), write_json(tmp_path, config={})
    assert "Error" in conversions.of_tree(tree, folder, environment=own).error
