"""Checks a fused graph against transformers, since its builder reads only a part of a model's config."""

import gc
from pathlib import Path

import numpy as np

from bitwright.backends import REFERENCE, Mode, RunError
from bitwright.data.libraries import quietly
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.load import parse
from bitwright.model.writing.replies import Replier
from bitwright.records import Array
from bitwright.records.data_options import Config
from bitwright.sources.chat.builder import BuildError
from bitwright.sources.export.check import WAY_OUT
from bitwright.sources.export.comparison import excess_error
from bitwright.sources.export.torch_types import TorchObject
from bitwright.sources.pretrained import load_as_stored
from bitwright.support.events import assume

_SHORT_TOKENS = 12
_LONG_TOKENS = 256
_MOST_TOKENS = 1200  # a window or a change of rotary scale that lies further on is not reached
_PAST_A_CHANGE = 1.125  # times its position, so that it bears on more than a token or two
_STEPS = 3  # the last tokens of a text, which are read one at a time with the cache


def _lengths(config: Config) -> list[int]:
    changes = [config.get("sliding_window"), config.get("original_max_position_embeddings")]
    past_changes = [int(_PAST_A_CHANGE * change) for change in changes if isinstance(change, int)]
    longest = max([_LONG_TOKENS, *(length for length in past_changes if length <= _MOST_TOKENS)])
    limit = position_limit(config) or longest
    return [min(_SHORT_TOKENS, limit), min(longest, limit)]


def _compute_in_float32(module: TorchObject) -> None:
    """Have a module widen its own weights for each call, so that only one layer's are ever in memory."""
    stored = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: object) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def narrow(*_: object) -> None:
        for weight, data in stored:
            weight.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(narrow)


def _logits_by_transformers(folder: Path, name: str, texts: list[Array]) -> list[Array]:
    """For each text, [1, _STEPS + 1, vocabulary]. Weights that the checkpoint lacks make them NaN."""
    import torch

    model, _ = load_as_stored(folder, name, is_pooled=False)
    for module in model.modules():
        _compute_in_float32(module)
    logits = []
    with quietly(f"Cannot run {name}", WAY_OUT), torch.no_grad():
        for text in texts:
            outputs = model.eval()(
                input_ids=torch.from_numpy(text), use_cache=False, logits_to_keep=_STEPS + 1
            )
            logits.append(outputs.logits.numpy())
    return logits


def check_fused_graph(graph: Path, folder: Path, name: str, config: Config) -> None:
    """Compare a graph with its checkpoint, on a short text and a long one, with and without the cache.

    Args:
        graph: The ONNX file.
        folder: Holds the checkpoint.
        name: What messages call the model.
        config: Its config.json.

    Raises:
        BuildError: If they differ.
        InputError: If transformers cannot run the checkpoint.
    """
    rng = np.random.default_rng(0)
    lengths = _lengths(config)
    texts = [rng.integers(config["vocab_size"], size=(1, length)) for length in lengths]
    all_expected = _logits_by_transformers(folder, name, texts)
    gc.collect()  # only one of the two models is in memory at a time

    try:
        replier = Replier(REFERENCE.open(graph, Mode.BRIEF), signature_of(parse(graph), graph))
        all_found = [replier.follow(replier.read(text[:, :-_STEPS]), text[:, -_STEPS:]) for text in texts]
    except RunError as refusal:
        raise BuildError(f"its fused graph does not run ({refusal})") from refusal
    for length, expected, found in zip(lengths, all_expected, all_found, strict=True):
        error = excess_error(found, expected)
        if error is not None:
            raise BuildError(f"its fused graph is {error:.1%} off transformers at {length:,} tokens")
    assume("export check", f"it agrees with PyTorch on texts of up to {lengths[-1]:,} tokens")
