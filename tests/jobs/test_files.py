"""Plans, calibrations and models on disk: old ones open, and damaged ones raise only our own errors."""

import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, error, mlp, write

import bitwright
from bitwright import InputError, Plan
from bitwright.calibration import archive
from bitwright.graph import save
from bitwright.support.scratch import Scratch

FIXTURES = Path(__file__).with_name("fixtures")
EIGHT = Plan(dict.fromkeys(("up", "middle", "down"), "8bit-static"))


def damaged(raw, count):
    rng = random.Random(0)
    for _ in range(count):
        copy = bytearray(raw)
        for _ in range(rng.choice([1, 1, 3, 10])):
            at = rng.randrange(len(copy))
            copy[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.randbytes(1)
        yield bytes(copy[: rng.randrange(len(copy))] if rng.random() < 0.1 else copy)


def survivors(raw, path, read, count=300):
    opened = 0
    for content in damaged(raw, count):
        path.write_bytes(content)
        try:
            read()
            opened += 1
        except bitwright.BitwrightError:
            pass
    return opened / count


def test_version_1_files_still_open():
    data = {"x": np.random.default_rng(1).standard_normal((64, 16), np.float32)}
    files = {"plan": FIXTURES / "v1.plan.json", "calibration": FIXTURES / "v1.calibration"}
    result = bitwright.quantize(FIXTURES / "tiny.onnx", data, 5, metric="error", **files)
    settings = {"seed": 3, "effort": "normal", "cpu": "any", "target": "onnxruntime", "stress": False}
    assert result.plan == Plan({"dense": "8bit-static"}, settings | {"metric": "error", "max_drop": 5})
    assert result.report["data"]["calibration_samples"] == 32
    assert error(FIXTURES / "tiny.onnx", result.model, data) < 0.03


def test_a_plan_as_editors_save_it(tmp_path):
    text = (
        (FIXTURES / "v1.plan.json").read_text().replace("8bit-static", " 8BIT-Static").replace("\n", "\r\n")
    )
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "plan").write_text(text, encoding)
        assert Plan.load(tmp_path / "plan") == Plan.load(FIXTURES / "v1.plan.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 5}, "Upgrade"),
        ({"layers": {"up": "7bit"}}, "Use one of"),
        ({"layers": {"sideways": "float"}}, "does not have"),
        ({"settings": {"seed": "x"}}, "whole number"),
        ({"settings": {"cpu": ["any"]}}, "Use one of"),
    ],
)
def test_a_bad_plan_names_its_fault(tmp_path, change, words):
    (tmp_path / "plan").write_text(json.dumps(EIGHT.to_dict() | change))
    with pytest.raises(InputError, match=words):
        bitwright.quantize(mlp().model(), mlp().data(), plan=tmp_path / "plan")


def test_a_saved_calibration_gives_the_same_file_and_keeps_its_split(tmp_path):
    model, data = write(tmp_path, mlp())
    bitwright.calibrate(model, data, tmp_path / "saved", seed=7)
    options = {"metric": "error", "plan": EIGHT}
    reused = bitwright.quantize(model, data, calibration=tmp_path / "saved", **options)
    assert reused.model == bitwright.quantize(model, data, seed=7, **options).model
    with pytest.raises(InputError, match="held-out"):
        bitwright.quantize(model, data, calibration=tmp_path / "saved", seed=1, **options)
    with pytest.raises(InputError, match="another model"):
        bitwright.quantize(mlp(seed=1).model(), data, calibration=tmp_path / "saved", **options)


def test_calibrations_merge(tmp_path):
    net = mlp()
    model, small, large = net.model(), net.data(), {"x": 10 * net.data()["x"]}
    files = [tmp_path / "small", tmp_path / "large"]
    counts = [
        bitwright.calibrate(model, data, file)["samples"]
        for data, file in zip((small, large), files, strict=True)
    ]
    assert bitwright.calibrate(model, None, tmp_path / "both", merge=files)["samples"] == sum(counts)
    alone, listed, merged = (
        bitwright.quantize(model, small, 100, metric="error", plan=EIGHT, calibration=given).model
        for given in (files[0], files, tmp_path / "both")
    )
    assert listed == merged
    assert error(model, merged, large) < 0.06 < 0.3 < error(model, alone, large)


def external(folder, location="weights.bin"):
    folder.mkdir()
    onnx.save(mlp().model(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in (
        e for tensor in model.graph.initializer for e in tensor.external_data if e.key == "location"
    ):
        entry.value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("location", ["../other/weights.bin", "{}/other/weights.bin", "link"])
def test_external_data_may_not_leave_the_folder(tmp_path, location):
    external(tmp_path / "other")
    model = external(tmp_path / "mine", location.format(tmp_path))
    (tmp_path / "mine" / "link").symlink_to(tmp_path / "other" / "weights.bin")
    with pytest.raises(InputError, match="outside its own folder"):
        bitwright.quantize(model, mlp().data())


def test_a_hub_cache_works_and_large_models_keep_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_FILE_BYTES", 100_000)
    external(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(Path("..", "..", "blobs", name))
    result = bitwright.quantize(snapshot / "model.onnx", mlp().data(), metric="error", plan=EIGHT)
    out = result.save(tmp_path / "out.onnx")
    assert out.stat().st_size < (tmp_path / "out.onnx_data").stat().st_size / 5
    assert error(mlp().model(), out, mlp().data()) < 0.05


def test_limits_are_refused_before_allocating():
    vast = mlp().model()
    vast.graph.initializer[0].dims[:] = [2**31, 2**31]
    deep, graph = Net(), None
    for level in range(27):
        deep = Net(prefix=str(level))
        flag = deep.weight(np.array(True))
        value = deep.op("If", flag, then_branch=graph, else_branch=Net().graph()) if graph else flag
        graph = deep.output(value, dtype=bool, name=f"out{level}").graph()
    for model, words in ((vast, "over the limit of 16 GiB"), (deep.model(), "24 deep")):
        with pytest.raises(InputError, match=words):
            bitwright.quantize(model, mlp().data())


def test_fuzz_plans(tmp_path):
    path = tmp_path / "plan"
    assert 0 < survivors((FIXTURES / "v1.plan.json").read_bytes(), path, lambda: Plan.load(path)) < 1


def test_fuzz_calibrations(tmp_path):
    path, scratch = tmp_path / "saved", Scratch(tmp_path)

    def read():
        archive.load([path], None, scratch)

    assert 0 < survivors((FIXTURES / "v1.calibration").read_bytes(), path, read, 600) < 1


def test_fuzz_models(tmp_path):
    """Nearly all of this model's bytes are structure, since its weights are in another file."""
    path = external(tmp_path / "model")
    assert 0 < survivors(path.read_bytes(), path, lambda: bitwright.inspect(path)) < 1
