"""YOLO graphs as Ultralytics exports them, which say in their metadata how to prepare an image."""

import numpy as np
import onnx
import pytest
from graphs import Net
from PIL import Image

import bitwright
from bitwright import InputError
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

METADATA = {"author": "Ultralytics", "task": "detect", "imgsz": "[32, 48]", "names": "{0: 'cat', 1: 'dog'}"}
_NOISE = np.random.default_rng(0).integers(0, 256, (8, 16, 48, 3), np.uint8)
FULL_RED = [Image.fromarray(pixels) for pixels in _NOISE | np.uint8([255, 0, 0])]


def read(options=None, **metadata):
    net = Net()
    model = net.output(net.conv(net.input("images", "N", 3, "H", "W"), 8, 3, 3, 3), "N", 8, "h", "w").model()
    onnx.helper.set_model_props(model, METADATA | metadata)
    with open_inputs(model, FULL_RED, request_of(options or {}), None) as inputs:
        return inputs.split.calibration[0].inputs["images"][0, 0], inputs.split.data_options


def test_a_detector_gets_a_letterbox_from_zero_to_one_and_the_names_of_its_classes():
    red, options = read()
    assert red.shape == (32, 48)
    np.testing.assert_allclose(red[[0, 16, 31], 0], [114 / 255, 1, 114 / 255], rtol=1e-6)
    assert list(options.class_names) == ["cat", "dog"]


@pytest.mark.parametrize("metadata", [{"task": "classify"}, {"head": "RTDETRDecoder"}])
def test_other_heads_fill_the_frame(metadata):
    red, _ = read(**metadata, imgsz="[32, 32]")
    np.testing.assert_array_equal(red, np.ones((32, 32)))


def test_the_users_options_come_first():
    red, _ = read({"resize": (8, 8), "pixel_scale": 1})
    np.testing.assert_array_equal(red, np.full((8, 8), 255))


@pytest.mark.parametrize("metadata", [{"imgsz": "large"}, {"names": "print('run')"}, {"names": "{3: 'cat'}"}])
def test_broken_metadata_is_refused_and_never_run(metadata):
    with pytest.raises(InputError, match="not as Ultralytics writes it"):
        read(**metadata)


def blobs(count, seed):
    rng = np.random.default_rng(seed)
    small = rng.integers(0, 256, (count, 6, 8, 3), np.uint8)
    return [Image.fromarray(each).resize((128, 96), Image.Resampling.BICUBIC) for each in small]


def finding_things(yolo, torch, images):
    """Untrained, it finds nothing. So fit its norms to the images, and raise its scores."""
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    for module in yolo.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.fill_(0.3)  # a random network with gains of 1 is chaotic
    with torch.no_grad():
        yolo.model.train()(pixels)
        for branch in yolo.model.model[-1].cv3:
            branch[-1].bias.fill_(-4)
            branch[-1].weight.mul_(12)
    yolo.model.eval()
    return yolo


@pytest.mark.heavy
def test_ultralytics_loads_the_result_and_finds_the_same_objects(tmp_path, monkeypatch):
    for name, value in (("YOLO_OFFLINE", "1"), ("YOLO_AUTOINSTALL", "false"), ("YOLO_CONFIG_DIR", tmp_path)):
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    ultralytics, torch = pytest.importorskip("ultralytics"), pytest.importorskip("torch")
    torch.manual_seed(0)
    images = blobs(400, 0)
    yolo = finding_things(ultralytics.YOLO("yolo11n.yaml"), torch, images[:64])
    original = yolo.export(format="onnx", imgsz=128, simplify=False)

    result = bitwright.quantize(original, images, 5)
    assert result.report["metric"]["name"] == "detection"
    assert result.report["size"]["smaller"] > 2.5
    in_float, quantized = ultralytics.YOLO(original), ultralytics.YOLO(result.save("small.onnx"))
    assert (quantized.task, quantized.names) == (in_float.task, in_float.names)

    found = []
    for image in blobs(20, 1):
        wanted = in_float(image, rect=False, verbose=False)[0].boxes
        boxes = quantized(image, rect=False, verbose=False, conf=0.05)[0].boxes
        overlaps = ultralytics.utils.metrics.box_iou(wanted.xyxy, boxes.xyxy) * (
            wanted.cls[:, None] == boxes.cls
        )
        found += (overlaps > 0.5).any(1).tolist()
    assert len(found) > 40
    assert np.mean(found) > 0.92
