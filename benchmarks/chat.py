"""A chat model beside the builds of onnxruntime-genai's own quantizer, all run in that client.

The case `large` quantizes a random model of 1.5 billion weights, to show the job's memory. It needs 35 GB of
free disk.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import Options, Usage, make_parser, parse, print_table, quantize, usage_cells, watch
from safetensors import safe_open
from scipy.special import log_softmax
from suite import chat_client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The builder's precision, and its options.
BUILDS = {"float": ["fp32"], "int8": ["int8"], "int4_mixed": ["int4", "algo_config=k_quant_mixed"]}
OUR_FLAGS = {"bitwright": [], "bitwright --max-drop 6": ["--max-drop", 6]}
PROMPTS = 32
MOST_PROMPT_TOKENS = 160
REPLY_TOKENS = 48
LONG_CONTEXT = 1500
LATE_TOKENS = 64
LATE_STARTS = (0, 3000)  # in WikiText's test text
TIMINGS = 6  # a shared host often slows a whole process by a third
# Qwen2.5-1.5B's sizes.
LARGE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}

Texts = Sequence[tuple[list[int], list[int]]]
"""Prompts, each with the tokens that follow it."""


def build_peer(name: str, folder: Path) -> Usage:
    precision, *options = BUILDS[name]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--model_name", MODEL]
    command += ["--output", folder / "model", "--cache_dir", folder / "downloads", "--precision", precision]
    command += ["--execution_provider", "cpu", "--extra_options", "hf_token=false", *options]
    return watch(command, folder / "log.txt")


def build_ours(flags: Sequence[object], data: Path, folder: Path) -> Usage:
    return quantize(MODEL, data / "instructions/dev.jsonl", folder / "model", *flags)


def greedy_reply(model: object, prompt: list[int], end: int) -> list[int]:
    generator = chat_client.after_prompt(model, prompt)
    reply: list[int] = []
    while len(reply) < REPLY_TOKENS and end not in reply:
        reply.append(int(generator.get_logits().argmax()))
        generator.append_tokens(np.array(reply[-1:], np.int32))
    return reply


def test_texts(float_model: object, data: Path) -> tuple[Texts, Texts]:
    """Give the float model's replies to prompts that no quantizer saw, and long stretches of Wikipedia."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = []
    for line in (data / "instructions/test.jsonl").read_text("utf-8").splitlines():
        request = json.loads(line)["messages"][:-1]
        prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True)["input_ids"]
        if len(prompt) < MOST_PROMPT_TOKENS:
            prompts.append(prompt)
    spread = prompts[:: len(prompts) // PROMPTS][:PROMPTS]
    replies = [(prompt, greedy_reply(float_model, prompt, tokenizer.eos_token_id)) for prompt in spread]

    articles = (data / "wikitext2/test.txt").read_text("utf-8")
    tokens = tokenizer(articles[:40_000], verbose=False)["input_ids"]
    late = []
    for start in LATE_STARTS:
        cut = start + LONG_CONTEXT
        late.append((tokens[start:cut], tokens[cut : cut + LATE_TOKENS]))
    return replies, late


def log_probabilities(model: object, texts: Texts) -> Iterator[np.ndarray]:
    """Yield the model's distribution before each token that follows a prompt."""
    for prompt, following in texts:
        generator = chat_client.after_prompt(model, prompt)
        for token in following:
            yield log_softmax(generator.get_logits().ravel())
            generator.append_tokens(np.array([token], np.int32))


def rise_in_perplexity(expected: Sequence[np.ndarray], model: object, texts: Texts) -> float:
    """exp(KL) - 1, in percent."""
    pairs = zip(expected, log_probabilities(model, texts), strict=True)
    divergences = [np.exp(wanted) @ (wanted - found).astype(np.float64) for wanted, found in pairs]
    return 100 * float(np.expm1(np.mean(divergences)))


def float_bytes() -> int:
    with safe_open(transformers.utils.cached_file(MODEL, "model.safetensors"), "pt") as checkpoint:
        shapes = [checkpoint.get_slice(name).get_shape() for name in checkpoint.keys()]  # noqa: SIM118
    return 4 * sum(int(np.prod(shape)) for shape in shapes)


def graph_bytes(folder: Path) -> int:
    config = json.loads((folder / "genai_config.json").read_text("utf-8"))
    graph = folder / config["model"]["decoder"]["filename"]
    files = [graph, *graph.parent.glob(f"{graph.name}?data")]
    return sum(file.stat().st_size for file in files)


def in_use(folder: Path) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, chat_client.__file__, folder]))


def small(options: Options) -> None:
    builds = {name: partial(build_peer, name) for name in BUILDS}
    builds |= {name: partial(build_ours, flags, options.data) for name, flags in OUR_FLAGS.items()}
    usages = {name: options.results.keep(name, build) for name, build in builds.items()}
    folders = {name: options.results.root / name / "model" for name in builds}

    rounds = [{name: in_use(folder) for name, folder in folders.items()} for _ in range(TIMINGS)]
    float_model = chat_client.open_model(folders["float"])
    all_texts = test_texts(float_model, options.data)
    all_expected = [list(log_probabilities(float_model, texts)) for texts in all_texts]

    rows = []
    for name, folder in folders.items():
        row = [name]
        model = chat_client.open_model(folder)
        for expected, texts in zip(all_expected, all_texts, strict=True):
            row.append("" if name == "float" else f"{rise_in_perplexity(expected, model, texts):.2f}")
        row.append(f"{float_bytes() / graph_bytes(folder):.2f}")
        timed = [of_round[name] for of_round in rounds]
        row += [f"{max(each[rate] for each in timed):.0f}" for rate in ("reads", "writes", "writes_late")]
        row.append(f"{min(each['peak_mb'] for each in timed):.0f}")
        row.append(f"{min(each['load_seconds'] for each in timed):.2f}")
        rows.append([*row, *usage_cells(usages[name])])
    accuracy = ("drop on replies %", "late in a context %")
    speed = ("reads", "writes", "writes late")
    print_table(("build", *accuracy, "smaller", *speed, "peak MB", "loads, s", "seconds", "GiB"), rows)


def save_random_model(folder: Path) -> None:
    """A Llama in bfloat16, with the small model's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.LlamaConfig(**LARGE, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure_large(data: Path, folder: Path) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as checkpoint:
        save_random_model(Path(checkpoint))
        usage = quantize(checkpoint, data / "instructions/dev.jsonl", folder / "model", "--effort", "quick")
    generator = chat_client.after_prompt(chat_client.open_model(folder / "model"), [chat_client.FIRST_WORD])
    assert np.isfinite(generator.get_logits()).all(), "the result does not run in onnxruntime-genai"
    report = json.loads((folder / "model/onnx/model.onnx.report.json").read_text("utf-8"))
    return {**usage, **report["size"]}


def large(options: Options) -> None:
    found = options.results.keep("large", partial(measure_large, options.data))
    sizes = [f"{found[key] / 2**30:.1f}" for key in ("float_bytes", "bytes", "private_peak")]
    header = ("float GiB", "result GiB", "private GiB", "seconds", "GiB")
    print_table(header, [[*sizes, *usage_cells(found)]])


def main() -> None:
    cases = {"small": small, "large": large}
    options = parse(make_parser(__doc__, cases), "chat")
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
