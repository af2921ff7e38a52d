"""Every bundle. Of those that suit a model and a name, the first is taken."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.bundles.base import Bundle
from bitwright.bundles.chat_folder import ChatFolder
from bitwright.bundles.hub_folder import HubFolder
from bitwright.bundles.lone_file import LoneFile
from bitwright.bundles.sherpa_folder import SherpaFolder
from bitwright.bundles.voice_file import VoiceFile
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

BUNDLES: tuple[type[Bundle], ...] = (
    VoiceFile,
    SherpaFolder,
    ChatFolder,
    HubFolder,
    LoneFile,
)


def bundle_for(source: Source, out: PathLike, suffixes: Sequence[str] = ()) -> Bundle:
    """Choose how a model is saved.

    Args:
        source: The float model.
        out: The file or folder that the user named.
        suffixes: Those of the files that will go beside the last graph.

    Raises:
        InputError: If the model has several graphs, and `out` names one ONNX file.
    """
    for kind in BUNDLES:
        if kind.suits(source, Path(out)):
            return kind(source, Path(out), suffixes)
    raise InputError(f"{source.name} has several graphs, so {out} cannot hold the result. Name a folder.")
