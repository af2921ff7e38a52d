"""Times the tensor's kernels beside their peers, and prints Markdown: `python benchmarks/tensors.py`.

Each thread count runs in a process of its own, held to that many cores. Contenders take turns, and each
one's best time counts. Every contender allocates a fresh output on each call. Needs the `bench` extra.
"""

import argparse
import json
import math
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
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from reading import reading_jobs

from bitwright import NdArrayQTensor, Observer

SIZE = 4096  # the rows, and the columns, of the matrix
BLOCK = 32
FOUR_BITS = "q4f,block=32,store=u32"
EIGHT_BITS = "q8f,block=32"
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
PAUSE_SECONDS = 0.12  # before each turn, so that the last contender's threads stop spinning
TURN_SECONDS = 0.1
# A vector after the first finds the codes in the core's own cache, so it costs the arithmetic alone.
FURTHER_VECTORS = 3
Job = Callable[[], object]
quantize = NdArrayQTensor.quantize


class Case(NamedTuple):
    """One row of the table."""

    title: str
    ours: Job
    peers: dict[str, Job]
    shows_memory: bool = False


def best_times(jobs: dict[str, Job], rounds: int, pause: float = PAUSE_SECONDS) -> dict[str, float]:
    """Give each job a turn in each round, and return its fastest call, in milliseconds."""
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(pause)
            deadline = time.perf_counter() + TURN_SECONDS
            while True:
                start = time.perf_counter()
                job()
                end = time.perf_counter()
                best[name] = min(best[name], 1e3 * (end - start))
                if end >= deadline:
                    break
    return best


def value_info(name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def runtime_job(
    node: onnx.NodeProto,
    constants: dict[str, np.ndarray],
    x: np.ndarray,
    output_shape: tuple[int, ...],
    output_type: DTypeLike,
    threads: int,
) -> Callable[[], np.ndarray]:
    """Run one operator from `x` to `y` in ONNX Runtime.

    It writes to a fresh NumPy array, as bitwright does, rather than to the runtime's own arena.
    """
    inputs = [value_info("x", x.dtype, x.shape)]
    outputs = [value_info("y", output_type, output_shape)]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([node], "g", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)

    def job() -> np.ndarray:
        y = np.empty(output_shape, output_type)
        binding.bind_output("y", "cpu", 0, output_type, output_shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        return y

    return job


def int8_conversions(weights: np.ndarray, threads: int) -> Iterator[Case]:
    import torch

    tensor = quantize(weights)
    strategy = tensor.strategy()
    scale = tensor.qparams[0].scale
    constants = {"s": np.array(scale, np.float32), "z": np.array(0, np.int8)}

    def operator_job(operator: str, x: np.ndarray, output_type: DTypeLike) -> Callable[[], np.ndarray]:
        node = helper.make_node(operator, ["x", "s", "z"], ["y"])
        return runtime_job(node, constants, x, weights.shape, output_type, threads)

    runtime_quantize = operator_job("QuantizeLinear", weights, np.int8)
    runtime_dequantize = operator_job("DequantizeLinear", tensor.qtensor.copy(), np.float32)
    assert np.array_equal(runtime_quantize(), strategy.quantize(weights))
    assert np.array_equal(runtime_dequantize(), tensor.dequantize())
    torch_quantize = partial(torch.quantize_per_tensor, torch.from_numpy(weights), scale, 0, torch.qint8)

    peers = {"ONNX Runtime": runtime_quantize, "torch": torch_quantize}
    yield Case("quantize to int8, given the scale", partial(strategy.quantize, weights), peers)
    peers = {"ONNX Runtime": runtime_dequantize, "torch": torch_quantize().dequantize}
    yield Case("dequantize int8", tensor.dequantize, peers)


def four_bit_conversion(weights: np.ndarray) -> Case:
    import gguf

    def by_runtime() -> None:
        blocks = weights.size // BLOCK
        codes = np.empty((SIZE, SIZE // BLOCK, BLOCK // 2), np.uint8)
        scales = np.empty(blocks, np.float32)
        zero_points = np.empty(blocks // 2, np.uint8)
        quantize_matmul_4bits(codes, weights, scales, zero_points, BLOCK, SIZE, SIZE, True)

    by_gguf = partial(gguf.quantize, weights, gguf.GGMLQuantizationType.Q4_0)
    peers = {"ONNX Runtime": by_runtime, "gguf": by_gguf}
    return Case("quantize to 4-bit blocks of 32", partial(quantize, weights, FOUR_BITS), peers)


def calibration(weights: np.ndarray) -> Case:
    import torch
    from torch.ao.quantization.observer import HistogramObserver

    batches = weights.reshape(16, -1)
    observer = Observer()
    torch_observer = HistogramObserver()

    def by_bitwright() -> None:
        for batch in batches:
            observer.update(batch)

    def by_torch() -> None:
        for batch in batches:
            torch_observer(torch.from_numpy(batch))

    return Case("streaming calibration, 16 batches", by_bitwright, {"torch": by_torch})


def conversions(weights: np.ndarray, threads: int) -> Iterator[Case]:
    import torch

    torch.set_num_threads(threads)
    yield from int8_conversions(weights, threads)
    yield four_bit_conversion(weights)
    yield calibration(weights)


def matmul_n_bits(tensor: NdArrayQTensor, vector: np.ndarray, threads: int) -> Job:
    """Run ONNX Runtime's kernel on the same codes, with int8 activations."""
    bits = tensor.scheme.value.bits
    sign_bits = 0x88 if bits == 4 else 0x80  # flipping them gives the runtime's unsigned codes
    codes = (tensor.qtensor.view(np.uint8) ^ sign_bits).reshape(SIZE, SIZE // BLOCK, -1)
    attributes = {"K": SIZE, "N": SIZE, "bits": bits, "block_size": BLOCK, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **attributes)
    constants = {"w": codes, "s": tensor.qparams.scales.ravel()}
    job = runtime_job(node, constants, vector[None], (1, SIZE), np.float32, threads)
    expected = tensor @ vector
    assert np.linalg.norm(job()[0] - expected) < 0.02 * np.linalg.norm(expected)
    return job


def dequantize_and_multiply(rows: np.ndarray, tensor: NdArrayQTensor) -> np.ndarray:
    return rows @ tensor.dequantize().T


def products(weights: np.ndarray, threads: int) -> Iterator[Case]:
    vector = weights[0].copy()
    rows = weights[:256].copy()
    tensors = {"8-bit": quantize(weights, EIGHT_BITS), "4-bit": quantize(weights, FOUR_BITS)}
    for name, scheme in FORMATS.items():
        peers = {"NumPy float32": partial(np.matmul, weights, vector)}
        yield Case(f"matrix-vector, {name}", partial(quantize(weights, scheme).matmul, vector), peers)
    for name, tensor in tensors.items():
        peers = {"MatMulNBits": matmul_n_bits(tensor, vector, threads)}
        yield Case(f"matrix-vector, {name}, int8 activations", partial(tensor.matmul, vector, "int8"), peers)
    for name, tensor in tensors.items():
        peers = {"dequantize, NumPy": partial(dequantize_and_multiply, rows, tensor)}
        yield Case(f"256 rows, {name}", partial(tensor.T.rmatmul, rows), peers, shows_memory=True)


GROUPS = {"conversions": conversions, "products": products}


def extra_megabytes(job: Job) -> float:
    """Return the job's peak memory beyond its result."""
    tracemalloc.start()
    result = np.asarray(job())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (peak - result.nbytes) / 1e6


def print_case(case: Case, threads: int, rounds: int) -> None:
    case.ours()  # which compiles it
    times = best_times({"bitwright": case.ours, **case.peers}, rounds)
    our_time = times.pop("bitwright")
    peer_times = "; ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in times.items())
    speedup = min(times.values()) / our_time
    title = case.title
    if case.shows_memory:
        (peer,) = case.peers.values()
        title += f" (extra memory {extra_megabytes(case.ours):.1f} MB against {extra_megabytes(peer):.1f})"
    print(f"| {title} | {threads} | {our_time:.2f} | {peer_times} | {speedup:.2f} |", flush=True)


def print_memory_limits(weights: np.ndarray, rounds: int) -> None:
    target = np.zeros_like(weights)
    jobs = {
        "to new memory": weights.copy,
        "to used memory": partial(np.copyto, target, weights),
        "reading only": weights.max,
    }
    times = "; ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in best_times(jobs, rounds).items())
    print(f"| the limit: a copy of the floats | 1 | | {times} | |", flush=True)


def measure(threads: int, rounds: int, only: str | None) -> None:
    """Print the table's rows for one thread count. This runs in a child process."""
    weights = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    for name, make_cases in GROUPS.items():
        if only in (None, name):
            for case in make_cases(weights, threads):
                print_case(case, threads, rounds)
    if threads == 1:
        print_memory_limits(weights, rounds)


def measure_limits(rounds: int) -> None:
    """Print each matrix-vector product beside what its reading, and its arithmetic, take alone.

    This runs in a child process, on one thread.
    """
    weights = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    vectors = weights[: 1 + FURTHER_VECTORS].T.copy()
    cases = [(name, scheme, ()) for name, scheme in FORMATS.items()]
    cases.append(("8-bit, int8 activations", EIGHT_BITS, ("int8",)))
    cases.append(("4-bit, int8 activations", FOUR_BITS, ("int8",)))
    for name, scheme, activations in cases:
        tensor = quantize(weights, scheme)
        arrays = [tensor.qtensor, *tensor.qparams.widened]
        readers = {f"reader {number}": job for number, job in enumerate(reading_jobs(arrays))}
        one = partial(tensor.matmul, vectors[:, 0].copy(), *activations)
        several = partial(tensor.matmul, vectors, *activations)
        one()  # which compiles it
        times = best_times({"one": one, "several": several, **readers}, rounds, pause=0)
        reading = min(times[reader] for reader in readers)
        arithmetic = (times["several"] - times["one"]) / FURTHER_VECTORS
        megabytes = sum(array.nbytes for array in arrays) / 1e6
        cells = [f"{megabytes:.1f}", *(f"{each:.2f}" for each in (times["one"], reading, arithmetic))]
        print(f"| {name} | {' | '.join(cells)} | {times['one'] / reading:.1f} |", flush=True)


def measure_first_calls() -> None:
    """Print, as JSON, how long the first call of each kernel takes. This runs in a child process."""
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


def processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        for line in cpu_info.read_text().splitlines():
            if "model name" in line:
                return line.split(": ")[1]
    return platform.processor()


def child_command(task: str) -> list[str]:
    return [sys.executable, "-W", "ignore", __file__, *sys.argv[1:], "--child", task]


def run_on_threads(task: str, threads: int) -> None:
    limits = {f"{library}_NUM_THREADS": str(threads) for library in ("NUMBA", "OMP", "OPENBLAS", "MKL")}
    pin_to_cores = None
    if hasattr(os, "sched_setaffinity"):  # quantize_matmul_4bits has no setting for its threads
        cores = sorted(os.sched_getaffinity(0))[-threads:]
        pin_to_cores = partial(os.sched_setaffinity, 0, cores)
    command = [*child_command(task), "--threads", str(threads)]
    subprocess.run(command, env=os.environ | limits, preexec_fn=pin_to_cores, check=True)


def print_speed_table(thread_counts: list[int]) -> None:
    heading = f"{SIZE} x {SIZE} float32 values on {processor_name()}."
    print(f"{heading} Times are in ms; the ratio is to the fastest peer.\n")
    print("| what | threads | bitwright | peers | times faster |\n|---|---|---|---|---|", flush=True)
    for threads in thread_counts:
        run_on_threads("measure", threads)


def print_limits_table() -> None:
    header = "| matrix-vector | MB | bitwright | reading only | arithmetic only | times the reading |"
    print(f"\n{header}\n|---|---|---|---|---|---|", flush=True)
    run_on_threads("limits", 1)


def print_first_call_table() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        cold = json.loads(subprocess.check_output(child_command("first"), env=environment))
        warm = json.loads(subprocess.check_output(child_command("first"), env=environment))
    print("\n| first call, in this order | compiling (s) | from the cache (s) |\n|---|---|---|")
    for name in cold:
        print(f"| {name} | {cold[name]:.2f} | {warm[name]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*GROUPS, "limits"])
    parser.add_argument("--child", choices=["measure", "limits", "first"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child == "first":
        measure_first_calls()
    elif args.child == "measure":
        measure(args.threads[0], args.rounds, args.only)
    elif args.child == "limits":
        measure_limits(args.rounds)
    else:
        if args.only != "limits":
            print_speed_table(args.threads)
        if args.only in (None, "limits"):
            print_limits_table()
        if not args.only:
            print_first_call_table()


if __name__ == "__main__":
    main()
