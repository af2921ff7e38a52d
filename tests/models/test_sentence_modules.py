"""sentence-transformers' modules and prompts, against NumPy and against the library itself."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from data.samples import VOCABULARY, bert_folder, ids_of, sentences
from models.tiny import TEXT, edit, outputs, put, write_folder
from onnx import numpy_helper, parser

import bitwright
from bitwright import InputError
from bitwright.data.text.messages import Prompt
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records import DataOptions
from bitwright.sources.resolve import resolve_model

pytestmark = pytest.mark.filterwarnings("ignore:There are only", "ignore:The longest text")
heavy = pytest.mark.heavy

TEXTS = sentences(12)
RNG = np.random.default_rng(0)
TABLE, MIX, DENSE = (
    RNG.standard_normal(x, np.float32) / 4 for x in ((len(VOCABULARY), 64), (64, 64), (32, 64))
)


def list_modules(folder, *kinds):
    paths = ["", *(f"{at}_{kind}" for at, kind in enumerate(kinds, 1))]
    named = zip(paths, ("Transformer", *kinds), strict=True)
    put(folder / "modules.json", [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in named])


def dense_folder(path, opset=17, **saving):
    folder = bert_folder(path)
    model = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}]> g (int64[N, T] input_ids, int64[N, T] attention_mask)
        => (float[N, T, 64] last_hidden_state)
        {{ x = Gather(table, input_ids) last_hidden_state = MatMul(x, mix) }}"""
    )
    model.graph.initializer.extend(map(numpy_helper.from_array, (TABLE, MIX), ("table", "mix")))
    onnx.save(model, folder / "model.onnx", **saving)
    list_modules(folder, "Pooling", "Dense")
    put(folder / "1_Pooling/config.json", {"pooling_mode_max_tokens": True})
    put(folder / "2_Dense/config.json", {"bias": False})
    safetensors.numpy.save_file({"linear.weight": DENSE}, folder / "2_Dense/model.safetensors")
    return folder


def embeddings(*arguments, **options):
    return [row["sentence_embedding"] for row in outputs(*arguments, **options)[0]]


def reference(prompt=""):
    return [np.tanh(DENSE @ (TABLE[[2, *ids_of(prompt + text), 3]] @ MIX).max(0)) for text in TEXTS]


@pytest.mark.parametrize(("opset", "external"), [(10, False), (13, True), (18, False)])
def test_dense_modules_become_an_output(opset, external, tmp_path):
    folder = dense_folder(tmp_path / "m", opset, save_as_external_data=external)
    for given in (folder, folder / "model.onnx"):
        np.testing.assert_allclose(embeddings(given, TEXTS), reference(), atol=1e-5)


def test_the_default_prompt_is_used_unless_another_is_asked_for(tmp_path):
    folder, prompts = dense_folder(tmp_path / "m"), {"query": "w1 w2 ", "document": "w3 "}
    put(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "query"})
    for asked, text in ((None, "w1 w2 "), ("document", "w3 "), ("w9 ", "w9 "), ("", "")):
        np.testing.assert_allclose(embeddings(folder, TEXTS, prompt=asked), reference(text), atol=1e-5)


def test_the_result_is_measured_as_its_loader_runs_it(tmp_path):
    folder = dense_folder(tmp_path / "m")
    result = bitwright.quantize(folder, sentences(96), effort="quick")
    assert result.report["metric"]["name"] == "embedding"
    assert result.report["assumed"]["pooling"].startswith("max, then Dense")
    ids = np.array([[2, *ids_of(TEXTS[0]), 3]])
    session = onnxruntime.InferenceSession(result.save(tmp_path / "out"))
    tokens, vector = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    dense = safetensors.numpy.load_file(tmp_path / "out/2_Dense/model.safetensors")["linear.weight"]
    assert not np.allclose(tokens[0], TABLE[ids[0]] @ MIX, atol=1e-5)
    np.testing.assert_allclose(vector[0], np.tanh(dense @ tokens[0].max(0)), atol=1e-5)
    card = (tmp_path / "out/README.md").read_text()
    assert f"{result.report['accuracy']['drop']:.2f}% " in card
    assert "| Pooling | max, then Dense" in card


def test_the_folder_pools_as_the_user_said(tmp_path):
    with resolve_model(dense_folder(tmp_path / "m"), None, DataOptions(pooling="weighted")) as source:
        write_folder(source, tmp_path / "out", lambda path: path.touch())
    config = json.loads((tmp_path / "out/1_Pooling/config.json").read_text())
    assert [key for key in config if config[key]] == ["pooling_mode_weightedmean_tokens"]


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda x: list_modules(x, "Pooling", "WeightedLayerPooling"), "WeightedLayerPooling"),
        (lambda x: put(x / "1_Pooling/config.json", {"pooling_mode": "median"}), "median"),
        (lambda x: (x / "1_Pooling/config.json").unlink(), "1_Pooling"),
        (
            lambda x: put(x / "2_Dense/config.json", {"bias": False, "activation_function": "my.Tanh"}),
            "my.Tanh",
        ),
        (lambda x: put(x / "2_Dense/config.json", {"module_input_name": "token_embeddings"}), "Dense"),
        (
            lambda x: (x / "2_Dense/model.safetensors").rename(x / "2_Dense/pytorch_model.bin"),
            "2_Dense.*pickle",
        ),
        (lambda x: (x / "2_Dense/model.safetensors").write_text("cut"), "Cannot reproduce"),
        (lambda x: put(x / "modules.json", [{"path": "../up", "type": "Pooling"}]), "modules.json"),
        (
            lambda x: put(
                x / "sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}
            ),
            "processing_kwargs",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(damage, named, tmp_path):
    damage(folder := dense_folder(tmp_path / "m"))
    with pytest.raises(InputError, match=named):
        outputs(folder, TEXTS)


def test_a_lone_graph_is_not_measured_without_a_module_that_follows_it(tmp_path):
    folder = dense_folder(tmp_path / "m")
    (whole,) = bitwright.export(folder, tmp_path / "whole.onnx")
    list_modules(folder, "Pooling", "WeightedLayerPooling")
    with pytest.raises(InputError, match="WeightedLayerPooling"):
        outputs(folder / "model.onnx", TEXTS)
    np.testing.assert_allclose(embeddings(whole.rename(folder / "whole.onnx"), TEXTS), reference(), atol=1e-5)


@pytest.fixture
def library(transformers):
    return pytest.importorskip("sentence_transformers")


def saved(model, folder):
    model.save_pretrained(bert_folder(folder, tokenizer_class="BertTokenizer"))
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A checkpoint that names its pretraining head, and its export, which is made only once."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("encoder")
    transformers.set_seed(0)
    saved(transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)), folder)
    with resolve_model(folder, None, DataOptions(pooling="mean")) as source:
        return str(folder), source.graphs[0].read_bytes()


@pytest.mark.torch
@pytest.mark.parametrize("with_prompt", [True, False])
@pytest.mark.parametrize(
    ("mode", "activation"),
    [
        ("mean", "Tanh"),
        ("cls", "Identity"),
        ("max", "GELU"),
        ("weightedmean", "ReLU"),
        ("lasttoken", "SiLU"),
        ("mean_sqrt_len_tokens", "Sigmoid"),
        (("max", "cls"), "Tanh"),
    ],
)
def test_each_module_against_the_library(mode, activation, with_prompt, encoder, library, torch, tmp_path):
    kinds = library.sentence_transformer.modules
    pooling = kinds.Pooling(16, mode, include_prompt=with_prompt)
    modules = [
        kinds.Transformer(encoder[0], max_seq_length=10),
        pooling,
        kinds.Dense(
            pooling.get_embedding_dimension(), 12, True, getattr(torch.nn, activation)(), use_residual=True
        ),
        kinds.LayerNorm(12),
        kinds.Normalize(),
    ]
    torch.nn.init.normal_(modules[3].norm.bias)
    settings = {"prompts": {"query": "w1 w2 "}, "default_prompt_name": "query", "truncate_dim": 9}
    model = library.SentenceTransformer(modules=modules, **settings)
    model.save_pretrained(str(tmp_path), create_model_card=False)
    (tmp_path / "model.onnx").write_bytes(encoder[1])
    np.testing.assert_allclose(embeddings(tmp_path, TEXTS), model.encode(TEXTS), atol=1e-4)


TEMPLATES = {
    "flat": "{% for m in messages %}w{{ m.role | length }} {{ m.content }} {% endfor %}",
    "structured": "{% for m in messages %}w{{ m.role | length }} {{ m.content[0].text }} {% endfor %}",
}


@pytest.mark.torch
@pytest.mark.parametrize("layout", TEMPLATES)
def test_a_chat_template_against_the_library(layout, encoder, library, tmp_path):
    kinds = library.sentence_transformer.modules
    ending = "{% if task == 'query' %}w20 {% endif %}w21 {% if add_generation_prompt %}w22{% endif %}"
    first = kinds.Transformer(
        encoder[0],
        max_seq_length=14,
        processor_kwargs={"chat_template": TEMPLATES[layout] + ending},
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    modules = [first, kinds.Pooling(16, include_prompt=False), kinds.Dense(16, 12)]
    model = library.SentenceTransformer(
        modules=modules, prompts={"query": "w1 "}, default_prompt_name="query"
    )
    model.save_pretrained(str(tmp_path), create_model_card=False)
    (tmp_path / "model.onnx").write_bytes(encoder[1])
    assert first.modality_config["message"]["format"] == layout
    np.testing.assert_allclose(embeddings(tmp_path, TEXTS), model.encode(TEXTS), atol=1e-4)

    tokenizer = Tokenizer(tmp_path)
    for text in ("w2", "w2 " * 30, ("w2 w3", "w5"), ("w2", "w5 " * 30)):
        expected = first.preprocess([text], prompt="w1 ", task="query")["input_ids"][0].tolist()
        assert tokenizer.encode_sample(text, Prompt("w1 ", "query"), 14)[0] == expected


@heavy
def test_a_loaded_model_whose_transformer_is_half_of_a_t5(library, transformers, tmp_path):
    config = transformers.T5Config(vocab_size=len(VOCABULARY), d_model=16, d_kv=8, d_ff=32, num_layers=1)
    kinds = library.sentence_transformer.modules
    first = kinds.Transformer(saved(transformers.T5ForConditionalGeneration(config), tmp_path))
    model = library.SentenceTransformer(modules=[first, kinds.Pooling(16), kinds.Dense(16, 8)])
    np.testing.assert_allclose(embeddings(model, TEXTS), model.encode(TEXTS), atol=1e-4)


@pytest.mark.torch
def test_a_loaded_model_is_not_exported_as_the_class_that_it_extends(encoder, library, transformers):
    model = library.SentenceTransformer(encoder[0])
    model[0].auto_model.__class__ = type("BertModel", (transformers.BertModel,), {"__module__": "mine"})
    with pytest.raises(InputError, match="not one of transformers' classes"):
        outputs(model, TEXTS)


@heavy
def test_splade_keeps_its_head(encoder, library, tmp_path):
    model = library.SparseEncoder(encoder[0])
    model.save_pretrained(str(tmp_path), create_model_card=False)
    with resolve_model(encoder[0], None, DataOptions()) as source:
        logits = source.graphs[0].read_bytes()
    for strategy, activation in (("max", "relu"), ("sum", "log1p_relu")):
        edit(
            tmp_path / "1_SpladePooling/config.json",
            pooling_strategy=strategy,
            activation_function=activation,
        )
        wanted = library.SparseEncoder(str(tmp_path)).encode(TEXTS).to_dense()
        np.testing.assert_allclose(embeddings(tmp_path, TEXTS), wanted, atol=1e-4)
        (tmp_path / "model.onnx").write_bytes(logits)


@heavy
def test_a_language_model_that_reranks_keeps_its_head(library, torch, transformers, tmp_path):
    config = transformers.LlamaConfig(**TEXT, pad_token_id=0)
    first = library.base.modules.Transformer(
        saved(transformers.LlamaForCausalLM(config), tmp_path / "lm"), transformer_task="text-generation"
    )
    model = library.CrossEncoder(modules=[first, library.cross_encoder.modules.LogitScore(7, 8)])
    model.save_pretrained(str(tmp_path / "m"), create_model_card=False)
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    found = [row["pair_score"][0] for row in outputs(tmp_path / "m", pairs)[0]]
    np.testing.assert_allclose(found, model.predict(pairs, activation_fn=torch.nn.Identity()), atol=1e-3)
