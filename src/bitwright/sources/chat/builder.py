"""Has onnxruntime-genai's model builder write a chat model's float graph.

That graph has one product for Q, K and V, `GroupQueryAttention` with the rotary embedding inside and a cache
that grows in place, and logits for the last token alone.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bitwright.data.roles import is_cache
from bitwright.graph import serialized
from bitwright.graph.editor import name_of
from bitwright.graph.load import parse
from bitwright.records.data_options import Config
from bitwright.sources.folder import SHARD_INDEX, WEIGHTS, companions, folder_files, weight_files
from bitwright.support.hub import read_config

# A cache that holds only a sliding window would run in no client but onnxruntime-genai.
_OPTIONS = ("hf_token=false", "hf_remote=false", "prune_lm_head=true", "windowed_kv_cache=false")
# Keys of a config with which transformers would fetch a kernel and run it, or load other weights.
_UNSAFE_KEY_ENDINGS = ("_implementation", "_implementation_internal", "transformers_weights")
_WINDOW_IN_EVERY_LAYER = ("mistral", "phi3")
_MOST_REASON_CHARACTERS = 200


class BuildError(Exception):
    """There is no fused graph that can be trusted. The message is a clause that says why."""


@dataclass(frozen=True, eq=False)
class FusedGraph:
    path: Path
    genai_config: Config
    """What onnxruntime-genai needs to run it."""


def build(folder: Path, scratch_folder: Path) -> FusedGraph:
    """Write the float graph of the checkpoint in `folder`. Call `refuse_own_code` first.

    The builder has a process of its own, so that its memory is returned when it ends.

    Raises:
        BuildError: If the builder fails.
        InputError: If the checkpoint's index names anything but its own shards.
    """
    checkpoint = scratch_folder / "checkpoint"
    built = scratch_folder / "fused"
    _copy_what_is_safe(folder, checkpoint)
    command = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder"]
    command += ["--input", str(checkpoint), "--output", str(built), "--cache_dir", str(built / "cache")]
    command += ["--precision", "fp32", "--execution_provider", "cpu", "--extra_options", *_OPTIONS]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last_lines = done.stderr.strip().splitlines()[-1:] or [f"exit code {done.returncode}"]
        raise BuildError(f"onnxruntime-genai's builder failed ({last_lines[0][:_MOST_REASON_CHARACTERS]})")

    genai_config = read_config(built / "genai_config.json")
    decoder = genai_config["model"]["decoder"]
    path = built / decoder["filename"]
    _fix_cache_width(path, decoder["head_size"])
    return FusedGraph(path, genai_config)


def _copy_what_is_safe(folder: Path, copy: Path) -> None:
    """The builder takes no arguments that would keep transformers to safetensors and to its own code."""
    files = folder_files(folder)
    copy.mkdir()
    small_files = companions(files)
    if WEIGHTS not in files:
        small_files.append(SHARD_INDEX)
    for name in small_files:
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, copy / name)
    for name in weight_files(folder, files):
        (copy / name).parent.mkdir(exist_ok=True)
        _link(folder / name, copy / name)
    config = _without_unsafe_keys(read_config(folder / "config.json"))
    config = _with_both_rotary_bases(_with_layer_types(config))
    (copy / "config.json").write_text(json.dumps(config), "utf-8")


def _link(file: Path, link: Path) -> None:
    if os.name == "nt":  # links need a privilege there
        shutil.copyfile(file, link)
    else:
        link.symlink_to(file.resolve())


def _without_unsafe_keys(config: Config) -> Config:
    safe = {}
    for key, value in config.items():
        if not key.endswith(_UNSAFE_KEY_ENDINGS):
            safe[key] = _without_unsafe_keys(value) if isinstance(value, Mapping) else value
    return safe


def _with_layer_types(config: Config) -> Config:
    """The builder applies a sliding window only to the layers that `layer_types` marks."""
    if config.get("model_type") not in _WINDOW_IN_EVERY_LAYER or not config.get("sliding_window"):
        return config
    return {**config, "layer_types": ["sliding_attention"] * config.get("num_hidden_layers", 0)}


def _with_both_rotary_bases(config: Config) -> Config:
    """transformers keeps Gemma 3's by the kind of layer, and the builder looks for them one level up."""
    if config.get("model_type") != "gemma3_text":
        return config
    by_kind = config.get("rope_parameters") or {}
    global_settings = by_kind.get("full_attention") or {"rope_theta": config.get("rope_theta")}
    local_base = by_kind.get("sliding_attention", {}).get("rope_theta") or config.get("rope_local_base_freq")
    flat = {"rope_type": "default", **global_settings, "rope_local_base_freq": local_base}
    return {**config, "rope_parameters": {**by_kind, **flat}}


def _fix_cache_width(path: Path, width: int) -> None:
    """The builder leaves it free, and then no other client could make an empty cache."""
    model = serialized.editable(parse(path))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if is_cache(name_of(value)) and value.shape is not None:
            value.shape = ir.Shape([*value.shape[:-1], width])
    path.write_bytes(serialized.serialize(model).SerializeToString())
