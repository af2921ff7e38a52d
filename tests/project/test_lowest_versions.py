"""Every command works with the lowest version that is declared of each dependency."""

import csv
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from data.samples import VOCABULARY, bert_folder, sentences
from graphs import Net, error, mlp, resnet, write
from PIL import Image

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def run(*command, code=0, cwd=None):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=clean, cwd=cwd)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def install(home, extra, declared):
    """What these depend on in turn is as new as they allow, as a user would get it."""
    assert all(">=" in each for each in declared), "each dependency declares its lowest version"
    lowest = [each.replace(">=", "==") for each in declared]
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "python",
        "install",
        "--no-compile",
        f"{ROOT}{extra}",
        *lowest,
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    run(sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("lowest"))
    install(folder / "bin", "", PROJECT["dependencies"])
    return folder / "bin"


@pytest.fixture
def bitwright(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line, code=0: run(home / "bitwright", *line.split(), code=code)


def test_help_and_refusals(bitwright):
    for command in (
        "quantize",
        "analyze",
        "calibrate",
        "compare",
        "inspect",
        "pack",
        "unpack",
        "boost train",
    ):
        assert "--help" in bitwright(f"{command} --help")
    assert bitwright("--version").startswith("bitwright")
    for line in ("quantize", "quantize nowhere.onnx --data d.npz", "pack --colour", "pack w.npz"):
        bitwright(line, code=2)


@pytest.mark.parametrize("make", [mlp, resnet])
def test_the_jobs_on_a_model(bitwright, tmp_path, make):
    model, _ = write(tmp_path, net := make())
    job = "model.onnx --data data.npz --metric error"
    bitwright("calibrate model.onnx --data data.npz -o saved")
    assert json.loads(bitwright(f"analyze {job} --calibration saved --json"))["layers"]
    report = json.loads(bitwright(f"quantize {job} --max-drop 15 --prefer size -o small.onnx --json"))
    assert report["size"]["smaller"] > 3
    assert error(model, tmp_path / "small.onnx", net.data()) < 0.2
    assert "smaller" in bitwright("compare model.onnx small.onnx --data data.npz --metric error")
    assert json.loads(bitwright("inspect small.onnx --json"))["model"]["by_bitwright"]
    bitwright(f"quantize {job} --plan small.onnx.plan.json --max-drop 1e-6", code=1)


def test_text_into_a_drop_in_folder(bitwright, tmp_path):
    net = Net()
    x = net.op("Gather", net.random(len(VOCABULARY), 128), net.input("input_ids", "N", "T", dtype=np.int64))
    net.output(net.linear(x, 128, 128), "N", "T", 128, name="last_hidden_state")
    onnx.save(net.model(), bert_folder(tmp_path / "tiny") / "model.onnx")
    Path("lines.txt").write_text("\n".join(sentences(80)), "cp1252")
    bitwright("quantize tiny --data lines.txt --max-drop 20")
    assert Path("tiny-quantized/tokenizer.json").exists()


def test_images(bitwright):
    net = Net()
    x = net.conv(net.op("Relu", net.conv(net.input("x", "N", 3, 8, 8), 64, 3, 3, 3)), 64, 64, 3, 3)
    onnx.save(net.output(x, "N", 64, 4, 4).model(), "model.onnx")
    Path("photos").mkdir()
    for number in range(40):
        Image.fromarray(net.rng.integers(0, 256, (12, 10, 3), np.uint8)).save(f"photos/{number}.jpg")
    assert "smaller" in bitwright("quantize model.onnx --data photos --mean 0 --metric error --max-drop 20")


@pytest.mark.parametrize(
    ("scheme", "name"),
    [("q8f", "p.safetensors"), ("e4m3", "p.safetensors"), ("mxfp4", "p.gguf"), ("q4_0", "p.gguf")],
)
def test_pack_and_unpack(bitwright, scheme, name):
    np.savez("w.npz", w=(weights := np.random.default_rng(0).standard_normal((16, 64), np.float32)))
    bitwright(f"pack w.npz -o {name} --scheme {scheme}")
    bitwright(f"unpack {name} -o back.npz")
    assert 0 < np.abs(np.load("back.npz")["w"] - weights).mean() < 0.15


BUILDING_BLOCKS = """
import numpy as np, bitwright as b
x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
tensor = b.NdArrayQTensor.quantize(w, "q8s")
assert np.abs(x @ tensor - x @ w).mean() < 0.3
(observer := b.Observer()).update(x)
observer.save("observer")
assert b.Observer.load("observer").range("mse")[1] > 2
"""
ESTIMATOR = """
import numpy as np, pyarrow.csv, pyarrow.parquet
from sklearn.model_selection import cross_val_score
from bitwright.boost import Classifier
x = np.random.default_rng(0).standard_normal((300, 2))
assert cross_val_score(Classifier(n_estimators=10), x, x[:, 0] > 0, cv=2).min() > 0.9
pyarrow.parquet.write_table(pyarrow.csv.read_csv("rows.csv"), "rows.parquet")
"""


def test_the_building_blocks_and_boosting_with_and_without_its_extra(bitwright, home):
    run(home / "python", "-c", BUILDING_BLOCKS)
    values = np.random.default_rng(0).standard_normal(300)
    Path("rows.csv").write_text("x,y\n" + "".join(f"{x},{int(x > 0)}\n" for x in values))
    bitwright("boost train rows.csv --label y -o trees.txt --onnx trees.onnx --n-estimators 10")
    install(home, "[boost]", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["boost"])
    run(home / "python", "-c", ESTIMATOR)
    rows = csv.DictReader(bitwright("boost predict trees.txt rows.parquet").splitlines())
    assert np.mean([float(row["prediction"]) for row in rows] == (values > 0)) > 0.95
