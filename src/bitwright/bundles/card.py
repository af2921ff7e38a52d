"""The model card of a quantized model."""

import html
import logging
import re
from collections.abc import Mapping
from typing import Any

from bitwright.records.wording.verdict import checked_on, drops, warnings_of

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
# Not `model-index` and the like, from which the hub would show the float model's scores as this one's.
_STILL_TRUE = re.compile(r"license\w*|language\w*|pipeline_tag|library_name|tags|datasets|extra_gated\w*")
_PATH = re.compile(r"\S*[/\\]\S*[\w/\\]|\S+\.[a-zA-Z]\w{1,11}\b")


def _text(value: object) -> str:
    """On one line, and neither HTML nor Markdown."""
    line = "".join(char if char.isprintable() else " " for char in str(value))
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(line, quote=False))


def _metadata(front_matter: str, repository: str | None) -> str:
    from huggingface_hub import CardData, RepoCard

    try:
        found = vars(RepoCard(f"---\n{front_matter}\n---\n").data)
    except Exception as error:  # YAML's errors, and the client's own
        logging.getLogger(__name__).info("The model card's metadata is left out: %s", error)
        found = {}
    kept = {key: value for key, value in found.items() if _STILL_TRUE.fullmatch(key)}
    tags = kept["tags"] if isinstance(kept.get("tags"), list) else []
    kept["tags"] = [*tags, *(tag for tag in ("onnx", "quantized") if tag not in tags)]
    if repository:
        kept |= {"base_model": repository, "base_model_relation": "quantized"}
    return str(CardData(**kept).to_yaml())


def _without_paths(sentence: str) -> str:
    """A card is published, and should not name the user's own files."""
    return _PATH.sub("(a file)", sentence)


def _results(report: Mapping[str, Any], graph: str) -> list[str]:
    size = report["size"]
    rows = {
        "Drop from the float model": ". ".join(drops(report)),
        "Size": f"{size['bytes'] / 1e6:,.2f} MB, {size['smaller']:.1f} times smaller",
        "ONNX Runtime": f"{report['runtime']['oldest']} or later",
    }
    # The others are about the user's own files, which a card that is published should not name.
    told = ("tokens", "pooling", "prompt", "preprocessing", "decoding")
    rows |= {what.capitalize(): value for what, value in report.get("assumed", {}).items() if what in told}
    return [
        *("| | |", "|---|---|", *(f"| {what} | {_text(value)} |" for what, value in rows.items())),
        "\nIt was checked on:\n",
        *(f"- {_text(line)}" for line in checked_on(report)),
        *(f"\n**Warning:** {_text(_without_paths(warning))}" for warning in warnings_of(report)),
        f"\nThe full report is `{graph}.report.html`.",
    ]


def model_card(
    name: str,
    repository: str | None,
    original: str,
    report: Mapping[str, Any] | None,
    graph: str = "onnx/model.onnx",
) -> str:
    """`original` is the float model's card, which is kept below."""
    front = _FRONT_MATTER.match(original)
    lines = [
        f"---\n{_metadata(front[1] if front else '', repository)}\n---\n",
        f"# {_text(name)}, quantized\n",
        f"This is {_text(repository or name)}, quantized to ONNX by bitwright.\n",
        *(_results(report, graph) if report else ()),
    ]
    if body := original[front.end() if front else 0 :].strip():
        warning = (
            "Its results, sizes and file names are the float model's, and were not measured on this one."
        )
        lines += [
            "\n## The card of the float model\n",
            f"All that follows is copied. {warning}\n",
            "---\n",
            body,
        ]
    return "\n".join(lines) + "\n"
