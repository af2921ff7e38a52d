"""No output replaces an input, or anything that is not a plain file, and large results stay loadable."""

import json
import os
import pickle
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from data.samples import bert_folder
from graphs import mlp, run, write
from typer.testing import CliRunner

import bitwright
from bitwright import InputError, OutputError, Plan
from bitwright.boost import Regressor
from bitwright.cli import app
from bitwright.graph import save as saving

EIGHT = Plan(dict.fromkeys(("up", "middle", "down"), "8bit-static"))
DATA = mlp().data(40)
METRIC = "def drop(wanted, found):\n    return 0.0\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "model/onnx", "model/1_Pooling", "data", "elsewhere"):
        Path(name).mkdir()
    onnx.save(mlp().model(), "model/onnx/model.onnx", save_as_external_data=True, location="out.onnx_data")
    for name in ("model/config.json", "model/model.safetensors"):
        Path(name).write_text("{}")
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    bert_folder(Path("model"))
    bert_folder(Path("words"))
    np.savez("data/a.npz", x=DATA["x"][:20])
    np.savez("elsewhere/b.npz", x=DATA["x"][20:])
    Path("data/b.npz").symlink_to("../elsewhere/b.npz")
    Path("alias").hardlink_to("data/a.npz")
    Path("metric.py").write_text(METRIC)
    EIGHT.save("plan.json")
    EIGHT.save("old.onnx.report.json")
    return tmp_path


@pytest.mark.parametrize(
    "flags",
    [
        "-o data/a.npz",
        "-o elsewhere/b.npz",
        "-o alias",
        "-o model/vocab.txt",
        "-o model/config.json",
        "-o model/1_Pooling/config.json",
        "-o model/model.safetensors",
        "-o model/onnx/out.onnx_data",
        "-o words/vocab.txt --tokenizer words",
        "-o words/tokenizer_config.json --tokenizer words/vocab.txt",
    ],
)
@pytest.mark.parametrize("job", ["quantize", "calibrate"])
def test_no_output_replaces_the_data_or_a_file_of_the_model(project, job, flags):
    before = contents(project)
    with pytest.raises(InputError, match="is the input"):
        command(f"{job} model/onnx/model.onnx --data data {flags}")
    assert contents(project) == before


@pytest.mark.parametrize(
    "flags",
    [
        "-o plan.json --plan plan.json",
        "-o old.onnx --plan old.onnx.report.json",
        "-o metric.py --metric metric.py:drop",
        "-o metric.py --evaluate metric.py:drop",
        "-o model/onnx/out.onnx",
    ],
)
def test_nor_the_plan_the_metric_or_a_data_file(project, flags):
    with pytest.raises(InputError, match="is the input"):
        command(f"quantize model/onnx/model.onnx --data data {flags}")


def test_a_result_knows_its_inputs_from_anywhere(project, monkeypatch):
    result = bitwright.quantize(
        "model/onnx/model.onnx", "data", max_drop=50, metric="error", plan="plan.json"
    )
    result = pickle.loads(pickle.dumps(result))
    monkeypatch.chdir("data")
    for name in ("a.npz", "../plan.json", "../model/vocab.txt"):
        with pytest.raises(InputError, match="is the input"):
            result.save(name)
    for _ in range(2):  # an earlier result is no sample, though it lies among them
        result.save("out.onnx")


def test_a_folder_is_replaced_only_with_its_own_plan_as_an_input(project):
    line = "quantize model --data data --metric error --max-drop 50 -o out"
    command(f"{line} --plan plan.json")
    Path("out").chmod(0o750)
    Path("out/onnx/model.onnx").chmod(0o640)
    assert command(f"{line} --plan out/onnx/model.onnx.plan.json").exit_code == 0
    assert [stat.S_IMODE(Path(name).stat().st_mode) for name in ("out", "out/onnx/model.onnx")] == [
        0o750,
        0o640,
    ]
    for flags in ("--plan out/onnx/model.onnx.report.json", "--tokenizer out"):
        with pytest.raises(InputError, match="is the input"):
            command(f"{line} {flags}")
    Path("out/config.json").unlink()
    Path("out/config.json").symlink_to("../plan.json")
    with pytest.raises(InputError, match="is a link"):
        command(line)


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    """Each way to write a file."""
    home = tmp_path_factory.mktemp("inputs")
    model, data = write(home, mlp(), DATA)
    x, observer = DATA["x"], bitwright.Observer()
    observer.update(x)
    trees, tensor = (
        Regressor(n_estimators=2).fit(x, x[:, 0]).booster_,
        bitwright.NdArrayQTensor.quantize(x, "q8s"),
    )
    tensor.save(home / "packed")
    np.savetxt(home / "table.csv", x[:, :3], delimiter=",")
    train = f"boost train {home}/table.csv --label 0 --n-estimators 2 -o"
    command(f"{train} {home}/trees.txt")
    return {
        "result": bitwright.quantize(model, data, max_drop=50, metric="error", plan=EIGHT).save,
        "plan": EIGHT.save,
        "calibrate": lambda path: bitwright.calibrate(model, data, path),
        "observer": observer.save,
        "tensor": tensor.save,
        "tensors": lambda path: bitwright.save_tensors(path, {"x": tensor}),
        "pack": lambda path: bitwright.pack(data, path),
        "unpack": lambda path: bitwright.unpack(home / "packed", path),
        "trees": trees.save_model,
        "trees as ONNX": trees.save_onnx,
        "train": lambda path: command(f"{train} {path}"),
        "predict": lambda path: command(f"boost predict {home}/trees.txt {home}/table.csv -o {path}"),
    }


def test_a_link_is_written_through_and_the_mode_kept(writers, tmp_path):
    link, target = tmp_path / "link", tmp_path / "far" / "target"
    target.parent.mkdir()
    link.symlink_to("far/target")
    for name, writer in writers.items():
        target.write_bytes(b"earlier")
        target.chmod(0o604)
        writer(link)
        assert link.is_symlink(), name
        assert target.read_bytes() != b"earlier", name
        assert stat.S_IMODE(target.stat().st_mode) == 0o604, name
    target.unlink()
    EIGHT.save(link)
    assert json.loads(target.read_text())["layers"] == EIGHT.layers
    assert not list(tmp_path.rglob("*.partial"))


def test_a_pipe_or_a_device_is_refused(writers, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    ends = os.openpty()
    (tmp_path / "terminal").symlink_to(os.ttyname(ends[1]))
    (tmp_path / "loop").symlink_to("loop")
    for writer in writers.values():
        for name in ("pipe", "terminal"):
            with pytest.raises(InputError, match="pipe or a device"):
                writer(tmp_path / name)
        with pytest.raises(OutputError, match="symbolic links"):
            writer(tmp_path / "loop")
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "terminal").is_char_device()
    list(map(os.close, ends))


def test_two_outputs_are_never_one_file(writers, tmp_path):
    (tmp_path / "out.plan.json").symlink_to("out")
    (tmp_path / "out.checkpoint").symlink_to("out")
    for name in ("result", "train"):
        with pytest.raises(InputError, match="Two outputs"):
            writers[name](tmp_path / "out")


def test_a_small_result_of_a_large_model_is_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", mlp().model().ByteSize() // 2)
    result = bitwright.quantize(mlp().model(), DATA, max_drop=50, metric="error", plan=EIGHT)
    vars(result)["_external"] = True  # as in the pickles of earlier releases
    assert result.save(tmp_path / "out.onnx").stat().st_size == result.report["size"]["bytes"]
    assert not list(tmp_path.glob("*data"))


def test_each_name_in_a_folder_finds_the_data_file_named_after_it(project, monkeypatch):
    result = bitwright.quantize("model", "data", max_drop=50, metric="error", plan=EIGHT)
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 100_000)
    for _ in range(2):
        result.save("out")
    for name in ("model.onnx", "model_quantized.onnx"):
        (alone := project / name).mkdir()
        for file in (name, f"{name}_data"):
            Path("out/onnx", file).rename(alone / file)
        np.testing.assert_array_equal(run(onnx.load(alone / name), DATA), run(result.model, DATA))


def test_an_interrupt_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 100_000)
    models, path, move = [mlp(seed).model() for seed in (0, 1)], tmp_path / "model.onnx", Path.replace
    outputs, found = [run(model, DATA).tobytes() for model in models], []
    for allowed in range(5):
        saving.save(models[0], path, {})
        assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx_data"]
        steps = iter(range(allowed))
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", lambda old, new, steps=steps: (next(steps), move(old, new)))
            try:
                saving.save(models[1], path, {})
            except (StopIteration, RuntimeError):
                assert allowed < 4
        found.append(outputs.index(run(path, DATA).tobytes()))
    assert found == [0, 0, 1, 1, 1]
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(InputError, match="is a link"):
        saving.save(models[0], tmp_path / "link", {})
