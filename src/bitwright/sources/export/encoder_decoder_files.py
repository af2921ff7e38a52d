"""The files that Optimum exports an encoder-decoder model as, and how to tell that a folder has only some."""

import re
from collections.abc import Sequence
from pathlib import Path

from bitwright.records.data_options import Config
from bitwright.records.generation import DECODER, ENCODER
from bitwright.support.errors import InputError

EXPORTED = (f"{ENCODER}.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")
"""The encoder, the decoder's first step and its cached step."""
_PART = re.compile(r"(^|/)(en|de)coder_\w*model")


def is_part(file: str) -> bool:
    """Tell whether a file is named like one graph of such an export."""
    return _PART.search(file) is not None


def decoder_without_encoder(graphs: Sequence[str]) -> str | None:
    """Pick the merged decoder of a language model, which Optimum names as it names an encoder's."""
    if any("encoder" in file for file in graphs):
        return None
    return next((file for file in graphs if file.endswith(f"{DECODER}.onnx")), None)


def incomplete(name: str) -> InputError:
    """Make the error for a folder that has only some of the graphs."""
    return InputError(
        f"{name} is an encoder-decoder model, and lacks its encoder or a decoder with a cache. It needs "
        f"{ENCODER}.onnx and {DECODER}.onnx, from `optimum-cli export onnx`; or name one file, to "
        "quantize it alone."
    )


def refuse_lone_part(name: str, graph: Path, model_config: Config | None) -> None:
    """Check that a folder's only graph is the whole model.

    Raises:
        InputError: If it is an encoder or a decoder, and the config says that the model has both.
    """
    if graph.stem in (ENCODER, DECODER) and model_config and model_config.get("is_encoder_decoder"):
        raise incomplete(name)
