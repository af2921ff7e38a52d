"""The other quantizers, each with the settings that its documentation advises for the kind of model."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from suite.runtime import Arrays, in_batches

DOT_PRODUCT_FLAGS = {"avx512_vnni", "avx_vnni", "asimddp"}
PERCENTILE_BATCHES = 2  # percentile calibration holds every activation in memory
QNN_BATCHES = 16


def may_saturate() -> bool:
    """Say whether the processor lacks int8 dot products, as far as is known.

    Without them, weights of the full range saturate, and the peers' advice is to give up a bit.
    """
    description = Path("/proc/cpuinfo")
    if not description.exists():
        return True
    return DOT_PRODUCT_FLAGS.isdisjoint(description.read_text("utf-8", "replace").split())


def _read_batches(samples: Path) -> list[Arrays]:
    """From one .npz file of all samples, or a folder with one for each batch."""
    if samples.is_dir():
        return [dict(np.load(file)) for file in sorted(samples.glob("*.npz"))]
    return list(in_batches(dict(np.load(samples))))


def _calibration_reader(batches: list[Arrays]) -> object:
    from onnxruntime import quantization

    unread = iter(batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Arrays | None:
            return next(unread, None)

    return Reader()


def _preprocess(model: Path, folder: str) -> Path:
    """Take the step that ONNX Runtime asks for before it quantizes."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    preprocessed = Path(folder, "float.onnx")
    quant_pre_process(model, preprocessed, skip_symbolic_shape=True)
    return preprocessed


def ort_dynamic(model: Path, out: Path, samples: Path | None) -> None:
    """ONNX Runtime's int8, with each activation's range found at run time."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(_preprocess(model, folder), out, per_channel=True, reduce_range=may_saturate())


def ort_dynamic_products(model: Path, out: Path, samples: Path | None) -> None:
    """The same for matrix products alone, since its integer convolutions are slow."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        preprocessed = _preprocess(model, folder)
        quantize_dynamic(preprocessed, out, ["MatMul", "Gemm"], per_channel=True, reduce_range=may_saturate())


def _ort_static(model: Path, out: Path, batches: list[Arrays], method: str, kinds: list[str] | None) -> None:
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            _preprocess(model, folder),
            out,
            _calibration_reader(batches),
            op_types_to_quantize=kinds,
            per_channel=True,
            reduce_range=may_saturate(),
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )


def ort_static(model: Path, out: Path, samples: Path) -> None:
    """ONNX Runtime's int8, with ranges from percentiles of the samples."""
    _ort_static(model, out, _read_batches(samples)[:PERCENTILE_BATCHES], "Percentile", None)


def ort_static_extremes(model: Path, out: Path, samples: Path) -> None:
    """The same with the samples' extremes, which suits samples of any shape, and for layers with weights."""
    _ort_static(model, out, _read_batches(samples), "MinMax", ["Conv", "MatMul", "Gemm", "Relu"])


def ort_4bit(model: Path, out: Path, samples: Path | None) -> None:
    """ONNX Runtime's 4-bit blocks, for products and tables."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # The quantizer's result declares opset 21, whatever its operators were written for.
    upgraded = onnx.version_converter.convert_version(onnx.load(model), 21)
    quantizer = MatMulNBitsQuantizer(
        upgraded, block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(out))


def nncf_int8(model: Path, out: Path, samples: Path) -> None:
    """NNCF's static int8. A model with more than two convolutions is not taken for a transformer."""
    import nncf

    loaded = onnx.load(model)
    convolutions = [node for node in loaded.graph.node if node.op_type == "Conv"]
    model_type = None
    overflow_fix = None
    if len(convolutions) <= 2:
        model_type = nncf.ModelType.TRANSFORMER
        if may_saturate():
            overflow_fix = nncf.OverflowFix.ENABLE
    batches = _read_batches(samples)
    quantized = nncf.quantize(
        loaded,
        nncf.Dataset(batches),
        model_type=model_type,
        subset_size=len(batches),
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    onnx.save(quantized, out)


def ort_float16(model: Path, out: Path, samples: Path | None) -> None:
    """ONNX Runtime's conversion to float16, with the inputs and outputs left in float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), out)


def ort_qnn(model: Path, out: Path, samples: Path) -> None:
    """ONNX Runtime's recipe for Qualcomm's NPUs, with 16-bit activations."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    reader = _calibration_reader(_read_batches(samples)[:QNN_BATCHES])
    with tempfile.TemporaryDirectory() as folder:
        path = _preprocess(model, folder)
        preprocessed = onnx.load(path)
        preprocessed.ClearField("metadata_props")  # the next step fails on a model that has any
        onnx.save(preprocessed, path)
        qnn.qnn_preprocess_model(path, path, fuse_layernorm=True)
        config = qnn.get_qnn_qdq_config(path, reader, activation_type=quantization.QuantType.QUInt16)
        quantization.quantize(path, out, config)


PEERS = {
    "ort_dynamic": ort_dynamic,
    "ort_dynamic_products": ort_dynamic_products,
    "ort_static": ort_static,
    "ort_static_extremes": ort_static_extremes,
    "ort_4bit": ort_4bit,
    "ort_float16": ort_float16,
    "ort_qnn": ort_qnn,
    "nncf": nncf_int8,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model", type=Path, help="the float ONNX file")
    parser.add_argument("out", type=Path, help="the ONNX file to write")
    parser.add_argument("--samples", type=Path, help=".npz files of inputs, for those that calibrate")
    options = parser.parse_args()
    if options.peer in ("ort_static", "ort_static_extremes", "ort_qnn", "nncf") and options.samples is None:
        parser.error(f"{options.peer} calibrates, so it needs --samples.")
    PEERS[options.peer](options.model, options.out, options.samples)


if __name__ == "__main__":
    main()
