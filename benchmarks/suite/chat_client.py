"""Runs a chat model's folder in onnxruntime-genai. As a script, it prints that folder's speed and memory.

    python chat_client.py FOLDER

It reads its memory from /proc, so it needs Linux. It imports only what any program that chats would.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

SHORT_PROMPT = 128
LONG_PROMPT = 1024
TIMED_REPLY = 48
ROOM_FOR_REPLY = 80
FIRST_WORD = 1000  # token ids from here on are ordinary words


def open_model(folder: Path, threads: int = 0) -> genai.Model:
    """Load a folder. With 0 threads, the runtime takes all cores."""
    config = genai.Config(str(folder))
    session = {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


def after_prompt(model: genai.Model, prompt: Sequence[int]) -> genai.Generator:
    """Read a prompt."""
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + ROOM_FOR_REPLY)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array(prompt, np.int32))
    return generator


def tokens_a_second(model: genai.Model, prompt_length: int) -> tuple[float, float]:
    """Time the reading of a prompt, and then the writing of a reply."""
    start = time.perf_counter()
    generator = after_prompt(model, range(FIRST_WORD, FIRST_WORD + prompt_length))
    reading = time.perf_counter() - start
    for token in range(FIRST_WORD, FIRST_WORD + TIMED_REPLY):
        generator.append_tokens(np.array([token], np.int32))
    writing = time.perf_counter() - start - reading
    return prompt_length / reading, TIMED_REPLY / writing


def megabytes(field: str) -> float:
    """Read a figure of this process: VmRSS for its resident memory, or VmHWM for the peak of that."""
    kibibytes = Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]
    return int(kibibytes) * 1024 / 1e6


def main(folder: str) -> None:
    idle = megabytes("VmRSS")
    start = time.perf_counter()
    model = open_model(Path(folder), threads=1)
    load_seconds = time.perf_counter() - start
    reads, writes = tokens_a_second(model, SHORT_PROMPT)
    _, writes_late = tokens_a_second(model, LONG_PROMPT)
    rates = {"reads": reads, "writes": writes, "writes_late": writes_late}
    print(json.dumps(rates | {"peak_mb": megabytes("VmHWM") - idle, "load_seconds": load_seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
