"""How a chat is laid out in a batch, and where a reply ends.

A batch holds one chat: its tokens, which are the prompt and then the reply without its last token, and
`REPLY_LENGTH`. So the last `REPLY_LENGTH` positions are those that predict the reply.
"""

from typing import NamedTuple

import numpy as np

from bitwright.records.data_options import DataOptions
from bitwright.records.signature import TensorSpec
from bitwright.support.errors import InputError

REPLY_LENGTH = "reply_length"
"""[1]: the tokens in the reply. It is 0 for a prompt that has none yet."""
REPLY_LENGTH_SPEC = TensorSpec(REPLY_LENGTH, np.dtype(np.int64), (None,))
FLOAT_REPLY = "float_reply"
"""[1, tokens]: what the float model writes after the prompt, with any end token. Not all batches have it."""
REPLY_LOGITS = "reply_logits"
"""[1, reply length, vocabulary]: the output that is scored."""
MOST_REPLY_TOKENS = 96
"""Replies are cut to this length, whether they are given or written, since a check takes a step for each."""


class Replies(NamedTuple):
    """What the float model and the result write for one prompt."""

    prompt: str
    in_float: str
    quantized: str


def end_tokens(options: DataOptions) -> tuple[int, ...]:
    """Return the tokens at which a client stops writing: the generation config's, or else the model's.

    Raises:
        InputError: If a config gives something else than token ids.
    """
    for config in (options.generation_config, options.model_config):
        stated = (config or {}).get("eos_token_id")
        if stated is None:
            continue
        tokens = stated if isinstance(stated, list) else [stated]
        if not all(isinstance(token, int) for token in tokens):
            raise InputError(f"The model's eos_token_id is {stated!r}. Give a token's id, or a list of ids.")
        return tuple(tokens)
    return ()
