"""Exports, against the PyTorch models themselves. These need the torch extra.

Those marked `torch` also run in `make test`.
"""

import json
import logging
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
from data.samples import bert_folder, ids_of, in_order, read, sentences, spec, takes
from models.tiny import SIZES, TEXT, edit, outputs

from bitwright import BitwrightWarning, InputError
from bitwright.records.data_options import DataOptions
from bitwright.sources.resolve import resolve_model

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:There are only", "ignore:The longest")]

TEXTS = sentences(12)


@pytest.mark.parametrize("form", ["loader", pytest.param("generator", marks=pytest.mark.torch)])
def test_a_module_is_exported_from_its_data_and_left_as_it_was(form, torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))
    x = torch.randn(40, 6, dtype=torch.float64)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(40)), batch_size=7)
    with resolve_model(
        model, loader if form == "loader" else (each for each in loader), DataOptions()
    ) as source:
        found = onnxruntime.InferenceSession(source.graphs[0]).run(None, {"input": x.float().numpy()})[0]
        assert in_order(read(source.data, takes(spec("input", "N", 6)))) == list(range(40))
    assert all(module.training for module in model.modules())
    np.testing.assert_allclose(found, model.eval()(x.float()).detach(), atol=1e-5)


@pytest.mark.torch
def test_an_export_is_quiet_and_silences_nobody_else(torch, capfd, caplog):
    streams, level = (sys.stdout, sys.stderr), logging.getLogger("torch").level

    class Model(torch.nn.Linear):
        def forward(self, x):
            assert (sys.stdout, sys.stderr) == streams
            logging.getLogger("someone").warning("logged")
            warnings.warn("warned", BitwrightWarning, stacklevel=1)
            return super().forward(x)

    with (
        pytest.warns(BitwrightWarning),
        resolve_model(Model(4, 2), np.ones((8, 4), np.float32), DataOptions()),
    ):
        assert set(caplog.messages) == {"logged"}
    assert (capfd.readouterr(), logging.getLogger("torch").level) == (("", ""), level)


@pytest.mark.torch
def test_a_decoder_generates_from_its_cache(torch, transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    )
    model.save_pretrained(tmp_path)
    with resolve_model(tmp_path, None, DataOptions()) as source:
        session = onnxruntime.InferenceSession(source.graphs[0])
        assert str(tmp_path.parent.parent).encode() not in source.graphs[0].read_bytes()
        assert b"site-packages" not in source.graphs[0].read_bytes()
    ids, names = np.arange(10, 16)[None], [each.name for each in session.get_inputs()[3:]]
    cache, steps = [np.zeros((1, 2, 0, 8), np.float32)] * 4, []
    for start, stop in ((0, 4), (4, 5), (5, 6)):
        fed = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        fed["position_ids"] = np.arange(start, stop)[None]
        logits, *cache = session.run(None, fed | dict(zip(names, cache, strict=True)))
        steps.append(logits)
    np.testing.assert_allclose(np.hstack(steps), model.eval()(torch.tensor(ids)).logits.detach(), atol=1e-4)


def test_a_folders_own_code_is_never_run(transformers, tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="its own code"), resolve_model(tmp_path, None, DataOptions()):
        pass
    assert not (tmp_path / "ran").exists()


def assert_rows(found, name, wanted):
    for row, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(row[name][: len(theirs)], theirs.detach(), atol=1e-3)


def alone(torch, model, name):
    """Each text's output, with no padding."""
    return [model.eval()(torch.tensor([[2, *ids_of(text), 3]]))[name][0] for text in TEXTS]


@pytest.mark.torch
def test_weights_that_would_be_random_are_refused(transformers, tmp_path):
    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path)
    for changes, named in (
        ({"architectures": ["BertForSequenceClassification"]}, "classifier.weight"),
        ({"architectures": ["BertModel"], "num_hidden_layers": 2}, "encoder.layer.1"),
        ({"num_hidden_layers": 1, "intermediate_size": 8}, "intermediate.dense"),
        ({"architectures": ["BertForMyTask"]}, "BertForMyTask"),
    ):
        edit(tmp_path / "config.json", **changes)
        with pytest.raises(InputError, match=named), resolve_model(tmp_path, None, DataOptions()):
            pass


@pytest.mark.torch
def test_a_head_is_not_dropped_for_want_of_its_name(transformers, tmp_path):
    transformers.BertForTokenClassification(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", architectures=None)
    with pytest.raises(InputError, match=r"classifier\.weight"), resolve_model(tmp_path, None, DataOptions()):
        pass


@pytest.mark.parametrize(
    ("kind", "config", "names"),
    [
        ("CLIPTextModelWithProjection", {"eos_token_id": 3, "pad_token_id": 0}, ["text_embeds"]),
        ("BertForPreTraining", {}, ["prediction_logits", "seq_relationship_logits"]),
        ("DPRQuestionEncoder", {}, ["pooler_output"]),
        ("GPT2ForSequenceClassification", {"pad_token_id": 4}, ["logits"]),
        ("GPT2ForSequenceClassification", {}, ["logits"]),
    ],
)
def test_the_named_class_gives_its_own_outputs(kind, config, names, torch, transformers, tmp_path):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**TEXT, **config))
    model.save_pretrained(bert_folder(tmp_path, tokenizer_class="BertTokenizer"), max_shard_size="5KB")
    found, _ = outputs(tmp_path, TEXTS)
    assert list(found[0]) == names
    for name in names:
        assert_rows(found, name, alone(torch, model, name))


def test_a_text_tower_that_reads_its_padding(torch, transformers, tmp_path):
    model = transformers.SiglipTextModel(transformers.SiglipTextConfig(**TEXT, max_position_embeddings=20))
    model.save_pretrained(bert_folder(tmp_path, tokenizer_class="BertTokenizer"))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(tmp_path)
    ids = tokenizer(TEXTS, padding="max_length", max_length=20, return_tensors="pt")["input_ids"]
    assert_rows(outputs(tmp_path, TEXTS)[0], "pooler_output", model.eval()(ids).pooler_output)


def test_a_subclass_gives_what_its_forward_returns(torch, transformers, tmp_path):
    class Reranker(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask=None):
            logits = super().forward(input_ids, attention_mask=attention_mask, use_cache=False).logits
            return {"score": logits[:, 1, 7:8] - logits[:, 1, 8:9]}

    model = Reranker(transformers.GPT2Config(**TEXT))
    found, data_options = outputs(model, TEXTS, tokenizer=bert_folder(tmp_path))
    assert_rows(found, "score", alone(torch, model, "score"))
    assert data_options.model_config["architectures"] == ["GPT2LMHeadModel"]


def test_a_model_with_two_towers_takes_its_inputs_from_the_data(torch, transformers, tmp_path):
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=vision)).eval()
    model.save_pretrained(tmp_path)
    data = {"input_ids": torch.randint(3, 60, (4, 6)), "pixel_values": torch.randn(4, 3, 16, 16)}
    with resolve_model(tmp_path, data, DataOptions()) as source:
        session = onnxruntime.InferenceSession(source.graphs[0])
    names = [output.name for output in session.get_outputs()]
    assert names == ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]
    for name, found in zip(
        names, session.run(None, {key: x.numpy() for key, x in data.items()}), strict=True
    ):
        np.testing.assert_allclose(found, model(**data)[name].detach(), atol=1e-3)
