"""A Piper voice: one ONNX file, with Piper's config and sherpa-onnx's list of tokens beside it."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from bitwright.bundles.base import Contents, attachment_path
from bitwright.bundles.lone_file import LoneFile
from bitwright.data.voice.config import SUFFIX, sherpa_tokens
from bitwright.sources.source import Source
from bitwright.support.files import atomic_paths

_TOKENS = ".tokens.txt"


class VoiceFile(LoneFile):
    """The metadata that sherpa-onnx reads is in the graph already, so that it counts in the size."""

    @classmethod
    def suits(cls, source: Source, out: Path) -> bool:
        return source.data_options.voice_config is not None and super().suits(source, out)

    @property
    def _attachments(self) -> list[Path]:
        return [attachment_path(self.out, suffix) for suffix in (*self.suffixes, SUFFIX, _TOKENS)]

    @property
    def _config_file(self) -> bytes:
        return json.dumps(self.source.data_options.voice_config, indent=2).encode()

    def write(self, contents: Contents, editable: Collection[Path] = ()) -> None:
        tokens = sherpa_tokens(self.source.data_options.voice_config or {})
        attachments = {**contents.attachments, SUFFIX: self._config_file, _TOKENS: tokens.encode()}
        super().write(replace(contents, attachments=attachments))

    def write_float(self) -> list[Path]:
        with atomic_paths(attachment_path(self.out, SUFFIX)) as (config,):
            config.write_bytes(self._config_file)
            return super().write_float()
