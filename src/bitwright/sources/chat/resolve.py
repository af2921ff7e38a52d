"""Gives a chat model its driver, and the fused graph where it can have that."""

from dataclasses import replace
from pathlib import Path

from bitwright.model.drivers.chat import Chat
from bitwright.sources import configs
from bitwright.sources.chat.builder import BuildError, build
from bitwright.sources.chat.check import check_fused_graph
from bitwright.sources.chat_use import is_given_chats, why_not_fused
from bitwright.sources.early_checks import check_texts
from bitwright.sources.folder import folder_files
from bitwright.sources.pretrained import refuse_own_code
from bitwright.sources.source import Source
from bitwright.support.events import assume, step, warn


def _warn_of_plain_graph(reason: str) -> None:
    warn(
        f"The model keeps its plain graph, since {reason}. That writes more slowly than the fused one, and "
        "the result has no genai_config.json for onnxruntime-genai."
    )


def with_fused_graph(source: Source, folder: Path, given_name: str, scratch_folder: Path) -> Source:
    """Build and check the fused graph of a checkpoint.

    Args:
        source: The model, without graphs.
        folder: Holds its checkpoint.
        given_name: What messages call it.
        scratch_folder: Takes the graph.

    Returns:
        The source with that graph; or as it was, after a warning, if none can be trusted.

    Raises:
        InputError: If the model needs its own code, or the data is plainly wrong.
    """
    refuse_own_code(folder, given_name)
    check_texts(source.data, source.data_options, source.chat)
    try:
        with step("Exporting to ONNX"):
            fused = build(folder, scratch_folder)
            check_fused_graph(fused.path, folder, given_name, source.data_options.model_config or {})
    except BuildError as error:
        _warn_of_plain_graph(str(error))
        return source
    assume("export", "by onnxruntime-genai's builder, with logits for the last token alone")
    return replace(
        source,
        graphs=(fused.path,),
        driver=Chat,
        data_options=configs.with_generation_config(source.data_options, folder),
        genai_config=fused.genai_config,
    )


def as_chat_model(source: Source) -> Source:
    """Give a model with a plain graph the chat driver, if it is given chats. Any other stays as it is.

    Raises:
        InputError: If the data holds chats for a language model that has no chat template.
    """
    if source.chat is None or source.driver is Chat:
        return source
    files = folder_files(source.folder) if source.folder else []
    if not is_given_chats(source.chat, source.data_options, files):
        return source
    reason = why_not_fused(source.data_options, files, source.chat)
    if reason:
        _warn_of_plain_graph(reason)
    data_options = source.data_options
    folder = source.folder or configs.config_folder(source.graphs[0].absolute())
    if folder:
        data_options = configs.with_generation_config(data_options, folder)
    return replace(source, driver=Chat, data_options=data_options)
