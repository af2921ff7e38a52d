"""Decides whether a model is run as a chat model, and whether it gets onnxruntime-genai's graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bitwright.data.chat.rows import Chats
from bitwright.data.chat.template import has_chat_template
from bitwright.data.libraries import installed
from bitwright.data.sources.chats import is_plain_text, open_chats
from bitwright.records import DataOptions
from bitwright.sources.folder import has_checkpoint
from bitwright.support.errors import InputError

FUSED_ARCHITECTURES = (
    *("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"),
    *("GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM"),
    *("PhiForCausalLM", "Phi3ForCausalLM"),
)
"""Those whose fused graphs the tests compare with transformers."""
FUSED_SINCE = (1, 21)
"""The first release of ONNX Runtime that has the fused graph's opset."""
_BUILDER = ("onnxruntime_genai", "torch", "transformers")


@dataclass(frozen=True, eq=False)
class ChatUse:
    """What a job has and allows, if its model turns out to have a chat template."""

    data: object
    """As the user gave it."""
    data_options: DataOptions
    """The user's."""
    takes_plain_text: bool
    """Whether plain text makes it a chat job too, and not only chats."""
    takes_fused_graph: bool
    """Whether its target has ONNX Runtime's own operators."""

    @cached_property
    def chats(self) -> Chats | None:
        """The data, if it is chats. Reading it may raise an `InputError`."""
        return open_chats(self.data, self.data_options)


def _architecture(data_options: DataOptions) -> str:
    names = (data_options.model_config or {}).get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _writes_text(data_options: DataOptions, files: Sequence[str]) -> bool:
    """A language model that is given a pooling, or that sentence-transformers runs, embeds or reranks."""
    is_language_model = _architecture(data_options).endswith(("ForCausalLM", "LMHeadModel"))
    return is_language_model and not data_options.pooling and "modules.json" not in files


def is_given_chats(use: ChatUse, data_options: DataOptions, files: Sequence[str]) -> bool:
    """Tell whether the model is a chat model, and the data chats.

    Args:
        use: Has the data.
        data_options: The user's, filled in from the model's configs.
        files: Those of the model's folder, if it has one.

    Raises:
        InputError: If the data cannot be read, or holds messages for a language model without a template.
    """
    chats = use.chats if _writes_text(data_options, files) else None
    if chats is None:
        return False
    if has_chat_template(data_options.tokenizer):
        return True
    if chats.has_turns:
        raise InputError(
            "The data holds chats, and the model's tokenizer has no chat template to lay them out with. "
            "Name the model that was tuned for chat, or its tokenizer with --tokenizer, or give plain text."
        )
    return False


def check_chats(use: ChatUse) -> None:
    """Read every row of data that holds chats, before the long work.

    Raises:
        InputError: If one is malformed.
    """
    for _ in use.chats or ():
        pass


def why_not_fused(data_options: DataOptions, files: Sequence[str], use: ChatUse) -> str | None:
    """Give the reason, as a clause, why a chat model with these files cannot have the fused graph."""
    if not has_checkpoint(files):
        return "it was not named by a folder or a hub id that has its safetensors weights"
    architecture = _architecture(data_options)
    if architecture not in FUSED_ARCHITECTURES:
        return f"there is no fused graph for {architecture}"
    if "quantization_config" in (data_options.model_config or {}):
        return "its checkpoint is quantized"
    if not use.takes_fused_graph:
        return "the target lacks the fused graph's operators"
    if not installed(*_BUILDER):
        return "onnxruntime-genai is not installed (pip install 'bitwright[chat]')"
    return None


def gets_fused_graph(data_options: DataOptions, files: Sequence[str], use: ChatUse | None) -> bool:
    """Tell whether the float graph is built for onnxruntime-genai, from the checkpoint among these files.

    Raises:
        InputError: As `is_given_chats` does.
    """
    if use is None or why_not_fused(data_options, files, use):
        return False
    if is_given_chats(use, data_options, files):
        return True
    takes_text = use.takes_plain_text and _writes_text(data_options, files) and is_plain_text(use.data)
    return takes_text and has_chat_template(data_options.tokenizer)
