"""The other quantizers, each with the settings that its documentation advises for the kind of model.

python peers.py NAME MODEL.onnx CALIB.npz OUT.onnx
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from bitwright.backends.processor import processor

# Without dot-product instructions, full-range weights saturate, and the advice is to give up a bit.
SATURATES = not processor()["dot_product"]


def batches(path: Path) -> list[dict[str, np.ndarray]]:
    data = dict(np.load(path))
    count = len(next(iter(data.values())))
    return [{name: x[start : start + 8] for name, x in data.items()} for start in range(0, count, 8)]


def is_convolutional(model: Path) -> bool:
    return sum(node.op_type == "Conv" for node in onnx.load(model).graph.node) > 2


def preprocessed(model: Path, folder: str) -> Path:
    from onnxruntime.quantization.shape_inference import quant_pre_process

    quant_pre_process(model, Path(folder, "float.onnx"), skip_symbolic_shape=True)
    return Path(folder, "float.onnx")


def ort_dynamic(model: Path, data: Path, out: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(preprocessed(model, folder), out, per_channel=True, reduce_range=SATURATES)


def ort_static(model: Path, data: Path, out: Path) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        left = iter(batches(data)[:2])  # percentile calibration holds every activation in memory

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            *(preprocessed(model, folder), out, Reader()),
            per_channel=True,
            reduce_range=SATURATES,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod.Percentile,
        )


def ort_4bit(model: Path, data: Path, out: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    raised = onnx.version_converter.convert_version(onnx.load(model), 21)
    operators = ("MatMul", "Gather")
    quantizer = MatMulNBitsQuantizer(raised, block_size=32, accuracy_level=4, op_types_to_quantize=operators)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out))


def nncf(model: Path, data: Path, out: Path) -> None:
    import nncf

    kind = None if is_convolutional(model) else nncf.ModelType.TRANSFORMER
    fix = nncf.OverflowFix.ENABLE if SATURATES and kind else None
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=fix)
    samples = batches(data)
    made = nncf.quantize(
        onnx.load(model),
        nncf.Dataset(samples),
        model_type=kind,
        subset_size=len(samples),
        advanced_parameters=advanced,
    )
    onnx.save(made, out)


PEERS = {peer.__name__: peer for peer in (ort_dynamic, ort_static, ort_4bit, nncf)}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*map(Path, sys.argv[2:]))
