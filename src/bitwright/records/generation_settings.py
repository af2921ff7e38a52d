"""The settings of transformers' `generation_config.json`, by what they do to the text that is written."""

from collections.abc import Mapping

from bitwright.support.errors import InputError

_FOLLOWED = (
    "decoder_start_token_id",
    "bos_token_id",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "exponential_decay_length_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "renormalize_logits",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "repetition_penalty",
    "encoder_repetition_penalty",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "forced_decoder_ids",
    "lang_to_id",
    "task_to_id",
    "is_multilingual",
    "language",
    "task",
    "no_timestamps_token_id",
    "return_timestamps",
    "max_initial_timestamp_index",
    "alignment_heads",
)
"""These decide the texts that bitwright writes, as they do in transformers."""
_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
"""These act only with `do_sample`."""
_NO_EFFECT = (
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "low_memory",
    "compile_config",
    "disable_compile",
    "prefill_chunk_size",
    "continuous_batching_config",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "prev_sot_token_id",
    "return_dict_in_generate",
    "num_return_sequences",
    "remove_invalid_values",
    "diversity_penalty",
    "is_assistant",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_early_exit",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
)
"""These do not change which text is the best."""
_NOT_FOLLOWED = ("do_sample", "stop_strings", "max_time")
"""These are ignored. A text is then the likeliest one, or only longer, so the check is no more lenient."""
_OTHER_METHODS: dict[str, object] = {
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "watermarking_config": None,
}
"""Other ways to choose tokens, each with the value that turns it off."""

SETTINGS = (*_FOLLOWED, *_SAMPLING, *_NO_EFFECT, *_NOT_FOLLOWED, *_OTHER_METHODS)
"""Every known setting. An older model keeps these in its config.json."""


def refuse_other_methods(config: Mapping[str, object]) -> None:
    """Check that a generation config writes by greedy search, beam search or sampling.

    Raises:
        InputError: It turns on another method.
    """
    for name, value_when_off in _OTHER_METHODS.items():
        if config.get(name) and config[name] != value_when_off:
            raise InputError(
                f"The model's generation config sets {name} to {config[name]!r:.80}, a way of writing that "
                "bitwright cannot check. Quantize a copy of the model without that setting."
            )


def not_followed(config: Mapping[str, object]) -> tuple[str, ...]:
    """Name the settings that a generation config turns on and bitwright ignores, unknown ones included."""
    accounted_for = {*_FOLLOWED, *_NO_EFFECT, *_OTHER_METHODS, "transformers_version"}
    if not config.get("do_sample"):
        accounted_for.update(_SAMPLING)
    turned_on = [name for name, value in config.items() if value is not None and value is not False]
    return tuple(name for name in turned_on if name not in accounted_for and not name.startswith("_"))
