"""Times the tensor's kernels beside their peers, and prints Markdown: `python benchmarks/tensors.py`.

Each thread count runs in a process of its own, held to that many cores. Contenders take turns, and each
one's best time counts. Every contender allocates a fresh output on each call. Needs the `bench` extra.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi._pybind_state import quantize_matmul_4bits

from bitwright import NdArrayQTensor, Observer

N = 4096
FOUR_BITS, EIGHT_BITS = "q4f,block=32,store=u32", "q8f,block=32"
FORMATS = {
    "8-bit, a scale a row": "q8f,block=row",
    "8-bit blocks of 32": EIGHT_BITS,
    "8-bit affine blocks of 32": "q8f,block=32,mode=affine",
    "FP8 (E4M3), a scale a row": "e4m3,block=row",
    "MXFP8": "mxfp8",
    "4-bit blocks of 32": FOUR_BITS,
    "MXFP4": "mxfp4",
    "NF4": "nf4,block=64,store=u32",
    "2-bit blocks of 32": "q2f,block=32,store=u32",
}
Job = Callable[[], Any]
Case = tuple[str, Job, dict[str, Job]]
"""What is timed, bitwright's job, and the peers' jobs."""
quantize = NdArrayQTensor.quantize


def race(jobs: dict[str, Job], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(0.12)  # the last contender's threads stop spinning
            deadline, calls = time.perf_counter() + 0.1, 0
            while calls < 1 or time.perf_counter() < deadline:
                start = time.perf_counter()
                job()
                best[name], calls = min(best[name], 1e3 * (time.perf_counter() - start)), calls + 1
    return best


def runtime_job(node: Any, constants: dict[str, Any], x: Any, shape: Any, dtype: Any, threads: int) -> Job:
    """One operator, writing to a fresh NumPy array as bitwright does, rather than to its own arena."""
    ends = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), size)]
        for name, kind, size in (("x", x.dtype, x.shape), ("y", dtype, shape))
    ]
    graph = helper.make_graph(
        [node], "g", *ends, [numpy_helper.from_array(v, k) for k, v in constants.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)

    def job() -> Any:
        y = np.empty(shape, dtype)
        binding.bind_output("y", "cpu", 0, dtype, shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        return y

    return job


def conversions(w: Any, threads: int) -> Iterator[Case]:
    import gguf
    import torch
    from torch.ao.quantization.observer import HistogramObserver

    torch.set_num_threads(threads)
    q, floats = quantize(w), torch.from_numpy(w)
    strategy, scale = q.strategy(), q.qparams[0].scale
    constants = {"s": np.array(scale, np.float32), "z": np.array(0, np.int8)}
    there, back = (
        runtime_job(helper.make_node(op, ["x", "s", "z"], ["y"]), constants, x, w.shape, dtype, threads)
        for op, x, dtype in (
            ("QuantizeLinear", w, np.int8),
            ("DequantizeLinear", q.qtensor.copy(), np.float32),
        )
    )
    assert np.array_equal(there(), strategy.quantize(w)) and np.array_equal(back(), q.dequantize())
    by_torch = partial(torch.quantize_per_tensor, floats, scale, 0, torch.qint8)
    yield (
        "quantize to int8, given the scale",
        lambda: strategy.quantize(w),
        {"ONNX Runtime": there, "torch": by_torch},
    )
    yield "dequantize int8", q.dequantize, {"ONNX Runtime": back, "torch": by_torch().dequantize}

    def by_runtime() -> None:
        codes, scales = np.empty((N, N // 32, 16), np.uint8), np.empty(N * N // 32, np.float32)
        quantize_matmul_4bits(codes, w, scales, np.empty(N * N // 64, np.uint8), 32, N, N, True)

    peers = {"ONNX Runtime": by_runtime, "gguf": lambda: gguf.quantize(w, gguf.GGMLQuantizationType.Q4_0)}
    yield "quantize to 4-bit blocks of 32", lambda: quantize(w, FOUR_BITS), peers
    ours, theirs = Observer(), HistogramObserver()
    batches = w.reshape(16, -1)
    peers = {"torch": lambda: [theirs(torch.from_numpy(batch)) for batch in batches]}
    yield "streaming calibration, 16 batches", lambda: [ours.update(batch) for batch in batches], peers


def matmul_n_bits(q: NdArrayQTensor, x: Any, threads: int) -> Job:
    """ONNX Runtime's kernel on the same codes, with int8 activations."""
    bits = q.scheme.value.bits
    codes = (q.qtensor.view(np.uint8) ^ (0x88 if bits == 4 else 0x80)).reshape(N, N // 32, -1)
    sizes = {"K": N, "N": N, "bits": bits, "block_size": 32, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    job = runtime_job(node, {"w": codes, "s": q.qparams.scales.ravel()}, x[None], (1, N), np.float32, threads)
    assert np.linalg.norm(job()[0] - q @ x) < 0.02 * np.linalg.norm(q @ x)
    return job


def products(w: Any, threads: int) -> Iterator[Case]:
    x, rows = w[0].copy(), w[:256].copy()
    eight, four = quantize(w, EIGHT_BITS), quantize(w, FOUR_BITS)
    numpy = {"NumPy float32": lambda: w @ x}
    for name, scheme in FORMATS.items():
        yield f"matrix-vector, {name}", partial(quantize(w, scheme).matmul, x), numpy
    for name, q in (("8-bit", eight), ("4-bit", four)):
        peers = {"MatMulNBits": matmul_n_bits(q, x, threads)}
        yield f"matrix-vector, {name}, int8 activations", partial(q.matmul, x, "int8"), peers
    for name, q in (("8-bit", eight), ("4-bit", four)):
        peers = {"dequantize, NumPy": lambda q=q: rows @ q.dequantize().T}
        yield f"256 rows, {name}", partial(q.T.rmatmul, rows), peers


def extra_megabytes(job: Job) -> float:
    tracemalloc.start()
    result = job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return float(peak - result.nbytes) / 1e6


def measure(threads: int, rounds: int, only: str) -> None:
    w = np.random.default_rng(0).standard_normal((N, N), np.float32)
    for group in (conversions, products):
        for what, ours, peers in group(w, threads) if only in ("", group.__name__) else ():
            ours()
            times = race({"bitwright": ours, **peers}, rounds)
            own = times.pop("bitwright")
            others = "; ".join(f"{name} {ms:.2f}" for name, ms in times.items())
            ratio = min(times.values()) / own
            if what.startswith("256"):
                sizes = [extra_megabytes(job) for job in (ours, *peers.values())]
                what += " (extra memory {:.1f} MB against {:.1f})".format(*sizes)
            print(f"| {what} | {threads} | {own:.2f} | {others} | {ratio:.2f} |", flush=True)
    if threads == 1:
        target = np.zeros_like(w)
        limits = race({"fresh": w.copy, "reused": lambda: np.copyto(target, w), "read": w.max}, rounds)
        shown = "to new memory {fresh:.2f}; to used memory {reused:.2f}; reading only {read:.2f}"
        print(f"| the limit: a copy of the floats | 1 | | {shown.format(**limits)} | |", flush=True)


def first_calls() -> None:
    x = np.ones((64, 256), np.float32)
    jobs = {
        "quantize": lambda: quantize(x, FOUR_BITS),
        "dequantize": lambda: quantize(x, FOUR_BITS).dequantize(),
        "matrix-vector": lambda: quantize(x, FOUR_BITS) @ x[0],
        "matrix-matrix": lambda: quantize(x, FOUR_BITS) @ x.T,
        "calibration": lambda: Observer().update(x),
    }
    seconds = {}
    for name, job in jobs.items():
        start = time.perf_counter()
        job()
        seconds[name] = time.perf_counter() - start
    print(json.dumps(seconds))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return names[0].split(": ")[1] if names else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["conversions", "products"], default="")
    parser.add_argument("--child", choices=["measure", "first"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child == "first":
        return first_calls()
    if args.child:
        return measure(args.threads[0], args.rounds, args.only)
    print(f"{N} x {N} float32 values on {processor()}. Times are in ms; the ratio is to the fastest peer.\n")
    print(
        "| what | threads | bitwright | peers | times faster |\n|---|---|---|---|---|",
        flush=True,
    )
    command = [sys.executable, "-W", "ignore", __file__, *sys.argv[1:], "--child"]
    for threads in args.threads:
        limits = {f"{name}_NUM_THREADS": str(threads) for name in ("NUMBA", "OMP", "OPENBLAS", "MKL")}
        pin = None
        if hasattr(os, "sched_setaffinity"):  # quantize_matmul_4bits has no setting for its threads
            pin = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[-threads:])
        subprocess.run(
            [*command, "measure", "--threads", str(threads)],
            env=os.environ | limits,
            preexec_fn=pin,
            check=True,
        )
    if not args.only:
        with tempfile.TemporaryDirectory() as cache:
            settings = os.environ | {"NUMBA_CACHE_DIR": cache}
            cold, warm = (
                json.loads(subprocess.check_output([*command, "first"], env=settings)) for _ in range(2)
            )
        print("\n| first call, in this order | compiling (s) | from the cache (s) |\n|---|---|---|")
        for name in cold:
            print(f"| {name} | {cold[name]:.2f} | {warm[name]:.2f} |")
    return None


if __name__ == "__main__":
    main()
