"""The jobs that write a folder: running again, a cache in the way, and the float export."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, run
from typer.testing import CliRunner

import bitwright
from bitwright import InputError, OutputError, Plan
from bitwright.cli import app

pytestmark = pytest.mark.usefixtures("project", "no_benchmark")

DATA = mlp().data(40)
EIGHT = Plan(dict.fromkeys(("up", "middle", "down"), "8bit-static"))
QUANTIZE = "quantize model --data data.npz --metric error --max-drop 50"
OWN_PLAN = Path("out/onnx/model.onnx.plan.json")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    onnx.save(mlp().model(), "model/model.onnx", save_as_external_data=True, location="weights")
    Path("model/config.json").write_text("{}")
    Path("model/README.md").write_text("The float model.")
    np.savez("data.npz", **DATA)
    EIGHT.save("plan.json")


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def keep_in_float(layer):
    Plan({**EIGHT.layers, layer: "float"}).save(OWN_PLAN)


def test_an_edited_plan_is_replaced_only_by_its_replay():
    command(f"{QUANTIZE} --plan plan.json -o out")
    keep_in_float("up")
    with pytest.raises(InputError, match=r"was changed.*--plan"):
        command(f"{QUANTIZE} --plan plan.json -o out")
    command(f"{QUANTIZE} --plan {OWN_PLAN} -o out")
    assert Plan.load(OWN_PLAN).layers["up"] == "float"
    keep_in_float("down")
    bitwright.quantize("model", DATA, 50, metric="error", plan=Plan.load(OWN_PLAN)).save("out")
    Path("out/README.md").write_text("mine")
    with pytest.raises(InputError, match=r"README\.md was changed"):
        command(f"{QUANTIZE} --plan {OWN_PLAN} -o out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o out --cache out/cache", "inside the output"),
        ("-o out --cache out", "inside the output"),
        ("-o out.onnx --cache out.onnx", "inside the output"),
        ("--cache model-quantized/a/b", "inside the output"),
        ("--cache data.npz/cache", "is a file"),
    ],
)
def test_a_cache_in_the_way_is_refused_before_any_work(flags, message):
    before = sorted(Path().rglob("*"))
    with pytest.raises(InputError, match=message):
        command(f"{QUANTIZE} {flags}")
    assert sorted(Path().rglob("*")) == before


def test_an_export_is_the_float_model_as_a_folder_or_as_one_file():
    for _ in range(2):
        assert json.loads(command("export model --json").stdout) == {"graphs": ["model-onnx/onnx/model.onnx"]}
    assert Path("model-onnx/README.md").read_text() == "The float model."
    assert not Path("model-onnx/onnx/model_quantized.onnx").exists()
    assert bitwright.export("model", "float.onnx") == [Path("float.onnx")]
    for path in ("model-onnx/onnx/model.onnx", "float.onnx"):
        alone = onnx.load(path, load_external_data=False)
        np.testing.assert_array_equal(run(alone, DATA), run(mlp().model(), DATA))


def test_an_export_replaces_no_input():
    for out, message in (("model/model.onnx", "is the input"), ("model", "the model itself")):
        with pytest.raises(InputError, match=message):
            bitwright.export("model", out)
    with pytest.raises(OutputError, match="no folder"):
        bitwright.export("model", "no/such")
    with pytest.raises(InputError, match="no option 'prefer'"):
        bitwright.export("model", prefer="size")
