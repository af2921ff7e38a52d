"""Puts token ids into a model's inputs, padded only in ways that leave each text's result as it is alone."""

from collections.abc import Sequence

import numpy as np

from bitwright.data.arrays.casts import cast
from bitwright.data.roles import fixed, is_derived, is_named_mask, is_segments, token_input
from bitwright.data.samples import Unit
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.events import assume


def _stated_limit(tokenizer: Tokenizer, config: Config, data_options: DataOptions) -> int | None:
    if data_options.length_limit:
        return data_options.length_limit
    limits = [limit for limit in (tokenizer.limit, position_limit(config)) if limit]
    return min(limits, default=None)


class TokenInputs:
    """A model's inputs for text, each of the shape [samples, tokens], and the tokenizer that fills them.

    Attributes:
        tokenizer: The model's.
        limit: The most tokens that the model takes, if anything says.
        fixed_length: The length that every text is padded to, if the model needs one.
        fixed_batch: The number of texts in a batch, if the model fixes it.
    """

    def __init__(self, name: str, signature: Signature, data_options: DataOptions) -> None:
        """Find the inputs, and load the tokenizer. Messages call the data `name`.

        Raises:
            InputError: If text cannot fill the model's inputs, or there is no tokenizer.
        """
        self._find_inputs(name, signature)
        if data_options.tokenizer is None:
            raise InputError(
                f"{name} is text. Name the model's tokenizer with --tokenizer (a file, folder or hub id)."
            )
        self.tokenizer = Tokenizer(data_options.tokenizer)
        config = data_options.model_config or self.tokenizer.model_config
        self.fixed_batch = fixed(self._tokens, 0)
        self.fixed_length = fixed(self._tokens, 1)
        self.limit = self.fixed_length or _stated_limit(self.tokenizer, config, data_options)
        self._choose_padding(config)

    def _find_inputs(self, name: str, signature: Signature) -> None:
        tokens = token_input(signature)
        if tokens is None:
            raise InputError(
                f"{name} is read as text, but the model takes no token ids. Give it arrays, in a .npz."
            )
        self._tokens = tokens
        self._mask = next((spec for spec in signature.inputs if is_named_mask(spec.name)), None)
        self._segments = next((spec for spec in signature.inputs if is_segments(spec.name)), None)
        for spec in signature.inputs:
            if spec not in (tokens, self._mask) and not is_derived(spec.name):
                raise InputError(
                    f"Text cannot fill the model's input {spec.name!r}. Give all its inputs in a .npz. "
                    "If it is a Piper voice, put its .onnx.json beside it."
                )

    def _choose_padding(self, config: Config) -> None:
        model_type = str(config.get("model_type"))
        # A decoder's classifier finds its last token by the config's pad id, or else takes the last place.
        config_pad = config.get("pad_token_id")
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
        takes_last_place = is_classifier and config_pad is None
        self._pad = self.tokenizer.pad
        if isinstance(config_pad, int) and 0 <= config_pad < self.tokenizer.size:
            self._pad = config_pad
        self._pads_left = self.tokenizer.pads_left or model_type == "xlnet"
        # Only padding on the right, that the model can tell, leaves each text's result as it is alone.
        can_tell_padding = self._mask is not None and self._pad is not None and not takes_last_place
        self._can_mix_lengths = can_tell_padding and not self._pads_left
        # SigLIP was trained on texts that were padded to its limit, with no mask.
        self._attends_to_padding = model_type.startswith("siglip")
        if self._attends_to_padding:
            self.fixed_length = self.limit
            self._pad = self.tokenizer.pad
        if self.fixed_length:
            side = "left" if self._pads_left else "right"
            assume("padding", f"to {self.fixed_length} tokens, on the {side}, with id {self._pad or 0}")

    def unit(self, ids: list[int] | Array, segments: list[int] | None, label: Array | None) -> Unit:
        """Make one text's inputs, each [1, tokens], from its [tokens] ids and segments and its [1] label."""
        inputs = {self._tokens.name: cast(np.array([ids], np.int64), self._tokens, "the text")}
        if self._mask:
            inputs[self._mask.name] = np.ones((1, len(ids)), self._mask.dtype)
        if self._segments and segments is not None:
            inputs[self._segments.name] = np.array([segments], self._segments.dtype)
        if self._can_mix_lengths or self.fixed_length:
            return Unit(inputs, label, bucket="padded")
        return Unit(inputs, label, bucket=len(ids))

    def collate(self, units: Sequence[Tensors]) -> Tensors:
        """Pad the inputs of some units to one length, and join them as [samples, tokens]."""
        length = self.fixed_length or max(unit[self._tokens.name].shape[1] for unit in units)
        batch = {name: np.zeros((len(units), length), array.dtype) for name, array in units[0].items()}
        batch[self._tokens.name].fill(self._pad or 0)
        if self._mask and self._attends_to_padding:
            batch[self._mask.name].fill(1)
        for row, unit in enumerate(units):
            for name, array in unit.items():
                start = length - array.shape[1] if self._pads_left else 0
                batch[name][row, start : start + array.shape[1]] = array[0]
        return batch
