"""Each runtime's guide runs on the commands and code that its page shows, with a small model."""

import sys

import pytest
from graphs import write
from guides import stand_ins
from guides.pages import ROOT, examples, run
from targets.encoders import TOKENS, WIDTH, encoder

pytestmark = pytest.mark.heavy


def follow(guide, home):
    printed = []
    for example in examples(ROOT / "docs/guides" / guide):
        start = ["bash", "-ec"] if example.language == "sh" else [sys.executable, "-c"]
        printed.append(run([*start, example.code], home))
    return printed


@pytest.mark.parametrize(("target", "runtime"), [("openvino", "OpenVINO"), ("qnn", "QNN")])
def test_a_file_is_quantized_run_and_compared(needs, target, runtime, tmp_path):
    needs(target)
    _, data = write(tmp_path, encoder())
    data.rename(tmp_path / "samples.npz")
    summary, shape, comparison = follow(f"{target}.md", tmp_path)
    assert str((1, TOKENS, WIDTH)) in shape
    assert runtime in summary
    assert runtime in comparison


def test_a_folder_is_quantized_for_webgpu(needs, tmp_path):
    needs("webgpu")
    stand_ins.search(tmp_path)
    (summary,) = follow("webgpu.md", tmp_path)
    assert "Device   WebGPU" in summary
    assert (tmp_path / "minilm/onnx/model.onnx").exists()
