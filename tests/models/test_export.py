"""Exports, against the PyTorch models themselves. These need the torch extra."""

import json
import logging
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
from data.samples import in_order, read, spec, takes
from PIL import Image

from bitwright import BitwrightWarning, InputError
from bitwright.models.folder import fill_reading
from bitwright.models.sources import resolve_model
from bitwright.records.reading import Reading

pytestmark = pytest.mark.heavy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("form", ["loader", "generator"])
def test_a_module_is_exported_from_its_data_and_left_as_it_was(form, torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))
    x = torch.randn(40, 6, dtype=torch.float64)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(40)), batch_size=7)
    with resolve_model(model, loader if form == "loader" else (each for each in loader), Reading()) as source:
        found = onnxruntime.InferenceSession(source.onnx).run(None, {"input": x.float().numpy()})[0]
        assert in_order(read(source.data, takes(spec("input", "N", 6)))) == list(range(40))
    assert all(module.training for module in model.modules())
    np.testing.assert_allclose(found, model.eval()(x.float()).detach(), atol=1e-5)


def test_an_export_is_quiet_and_silences_nobody_else(torch, capfd, caplog):
    streams, level = (sys.stdout, sys.stderr), logging.getLogger("torch").level

    class Model(torch.nn.Linear):
        def forward(self, x):
            assert (sys.stdout, sys.stderr) == streams
            logging.getLogger("someone").warning("logged")
            warnings.warn("warned", BitwrightWarning, stacklevel=1)
            return super().forward(x)

    with pytest.warns(BitwrightWarning), resolve_model(Model(4, 2), np.ones((8, 4), np.float32), Reading()):
        assert set(caplog.messages) == {"logged"}
    assert (capfd.readouterr(), logging.getLogger("torch").level) == (("", ""), level)


def test_a_decoder_generates_from_its_cache(torch, transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    )
    model.save_pretrained(tmp_path)
    with resolve_model(tmp_path, None, Reading()) as source:
        session = onnxruntime.InferenceSession(source.onnx)
        assert str(tmp_path.parent.parent).encode() not in source.onnx.read_bytes()
        assert b"site-packages" not in source.onnx.read_bytes()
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
    with pytest.raises(InputError, match="its own code"), resolve_model(tmp_path, None, Reading()):
        pass
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:There are only")
@pytest.mark.parametrize("kind", ["ConvNext", "ViT", "CLIP"])
def test_pixels_match_those_of_transformers(kind, transformers, tmp_path):
    name = f"{kind}ImageProcessor"
    options = {"size": {"shortest_edge": 224}} if kind == "ConvNext" else {}
    processor = (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**options)
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 457, 3), np.uint8))
    batch = read([image] * 4, takes(spec("x", "N", 3, 224, 224)), **vars(fill_reading(Reading(), tmp_path)))[
        0
    ]
    np.testing.assert_allclose(batch.inputs["x"][0], processor(image)["pixel_values"][0], atol=1e-5)
