"""A hub's folder that onnxruntime-genai loads too."""

import copy
from pathlib import Path

from bitwright.bundles.hub_configs import write_json
from bitwright.bundles.hub_folder import HubFolder
from bitwright.sources.source import Source


class ChatFolder(HubFolder):
    """It adds the genai_config.json that was made with the float graph."""

    @classmethod
    def suits(cls, source: Source, out: Path) -> bool:
        return source.genai_config is not None and super().suits(source, out)

    def _write_companions(self, draft: Path) -> None:
        super()._write_companions(draft)
        config = copy.deepcopy(dict(self.source.genai_config or {}))
        (graph_name,) = self._names_within(self.graph_paths)
        config["model"]["decoder"]["filename"] = graph_name
        write_json(draft / "genai_config.json", config)
