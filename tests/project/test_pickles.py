"""Users' pickles of public objects keep loading, wherever the classes move."""

import inspect
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import pairs

import bitwright
from bitwright import boost

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((FIXTURES / "objects-v1.pickle").read_bytes())


def test_release_1_pickles_load_in_a_process_that_imported_nothing():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['plan'].layers)"
    done = subprocess.run([sys.executable, "-c", script, FIXTURES / "objects-v1.pickle"], capture_output=True)
    assert done.stdout.strip() == b"{'dense': '8bit-static'}", done.stderr


def test_release_1_pickles_hold_their_values(objects, tmp_path):
    wanted, tensor = objects["wanted"], objects["tensor"]
    np.testing.assert_array_equal(tensor.dequantize(), wanted["tensor"])
    np.testing.assert_array_equal(objects["transposed"].dequantize(), wanted["tensor"].T)
    np.testing.assert_array_equal(objects["strategy"].dequantize(tensor.qtensor), wanted["tensor"])
    np.testing.assert_array_equal(objects["model"].predict(wanted["x"]), wanted["prediction"])
    assert objects["qparams"][0] == objects["qparam"] == tensor.qparams[0]
    assert objects["observer"].stats().p99 == wanted["p99"]
    assert objects["config"] == bitwright.AnalysisConfig.conservative()
    assert objects["gradients"] == bitwright.GradientStats(2, 1)
    assert objects["functions"][:2] == [bitwright.quantize, bitwright.analyze]
    result = objects["result"]
    assert "8bit-static" in str(result)
    assert result.save(tmp_path / "out.onnx").read_bytes() == result.model.SerializeToString()


def test_release_1_estimators_predict(objects):
    estimators = pickle.loads((FIXTURES / "estimators-v1.pickle").read_bytes())
    wanted = objects["wanted"]
    np.testing.assert_array_equal(estimators["reg"].predict(wanted["x"]), wanted["prediction"])


def test_release_1_estimators_train_again_with_the_parameters_added_since(objects):
    estimator = pickle.loads((FIXTURES / "estimators-v1.pickle").read_bytes())["reg"]
    assert estimator.get_params()["max_delta_step"] is None
    x = objects["wanted"]["x"]
    assert estimator.fit(x, x[:, 0], init_model=estimator.booster_).predict(x).shape == (len(x),)


@pytest.mark.parametrize("has_folder", [True, False])
def test_an_earlier_result_of_an_encoder_and_a_decoder_saves(has_folder, tmp_path, monkeypatch):
    """Commit 8fee7e5 made it from the folder `pair`. It holds `_encoder`, and a tuple for `_source`."""
    monkeypatch.chdir(tmp_path)
    if has_folder:
        pairs.folder(Path("pair"))
    earlier = pickle.loads((FIXTURES / "encoder-decoder-v2.pickle").read_bytes())
    assert "8bit-static" in str(earlier)
    for result in (earlier, pickle.loads(pickle.dumps(earlier))):
        assert list(result.graphs) == ["encoder_model.onnx", "decoder_model_merged.onnx"]
        assert result.graphs["encoder_model.onnx"].graph.output[0].name == "last_hidden_state"
        assert result.save("out") == Path("out/onnx/decoder_model_merged.onnx")
        assert {name: onnx.load(Path("out/onnx", name)) for name in result.graphs} == earlier.graphs
        assert json.loads(Path("out/generation_config.json").read_text())["max_length"] == 9
        assert Path("out/tokenizer.json").exists() == has_folder
    with pytest.raises(bitwright.InputError, match="several graphs"):
        earlier.save("out.onnx")


@pytest.mark.parametrize("module", [bitwright, boost])
def test_public_classes_carry_their_public_path(module):
    classes = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
    assert {kind.__module__ for kind in classes} == {module.__name__}


def test_new_pickles_name_only_public_paths(objects):
    private = ("functions", "strategy", "qparams")  # functions pickle by reference, and hold no data
    objects = objects | pickle.loads((FIXTURES / "estimators-v1.pickle").read_bytes())
    raw = pickle.dumps({name: value for name, value in objects.items() if name not in private})
    words = {word for _, word, _ in pickletools.genops(raw) if isinstance(word, str)}
    assert {word for word in words if word.startswith("bitwright.")} <= {"bitwright.boost"}
    again, x = pickle.loads(raw), objects["wanted"]["x"]
    assert all(again[name] == objects[name] for name in ("observer", "tensor", "transposed", "model"))
    np.testing.assert_array_equal(again["reg"].predict(x), objects["reg"].predict(x))
