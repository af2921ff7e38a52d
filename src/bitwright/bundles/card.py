"""The model card of a quantized model."""

import html
import logging
import re
from collections.abc import Mapping
from typing import Any

from bitwright.records.wording.runtime import device_notes, runs_on
from bitwright.records.wording.verdict import checked_on, drops, warnings_of

ReportContent = Mapping[str, Any]
"""A result's report, as JSON holds it. Its type lies in `report/`, which this package may not import."""

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
# Not `model-index` and the like, from which the hub would show the float model's scores as this one's.
_STILL_TRUE = re.compile(r"license\w*|language\w*|pipeline_tag|library_name|tags|datasets|extra_gated\w*")
_ADDED_TAGS = ("onnx", "quantized")
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$]")
# A card is published, and should not name the user's own files. The other assumptions are about those.
_PUBLIC_ASSUMPTIONS = ("tokens", "pooling", "prompt", "preprocessing", "decoding")
_PATH = re.compile(r"\S*[/\\]\S*[\w/\\]|\S+\.[a-zA-Z]\w{1,11}\b")


def model_card(
    name: str, repository: str | None, original: str, report: ReportContent, graph: str = "onnx/model.onnx"
) -> str:
    """Write a card that gives the result's own figures, and claims none of the float model's.

    Args:
        name: The model's.
        repository: The float model's hub id, if it came from the hub.
        original: The float model's card, which is kept at the end. It may be empty.
        report: The result's.
        graph: The file that the full report lies beside, by its name within the folder.

    Returns:
        Markdown, after the metadata in YAML.
    """
    front_matter, body = _split_front_matter(original)
    lines = [
        f"---\n{_metadata(front_matter, repository)}\n---\n",
        f"# {_escape(name)}, quantized\n",
        f"This is {_escape(repository or name)}, quantized to ONNX by bitwright.\n",
        *_results(report),
        f"\nThe full report is `{graph}.report.html`.",
    ]
    if body:
        lines += [
            "\n## The card of the float model\n",
            "All that follows is copied. "
            "Its results, sizes and file names are the float model's, and were not measured on this one.\n",
            "---\n",
            body,
        ]
    return "\n".join(lines) + "\n"


def _split_front_matter(card: str) -> tuple[str, str]:
    match = _FRONT_MATTER.match(card)
    if match is None:
        return "", card.strip()
    return match[1], card[match.end() :].strip()


def _escape(value: object) -> str:
    """As text on one line, which is neither HTML nor Markdown."""
    line = "".join(char if char.isprintable() else " " for char in str(value))
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(line, quote=False))


def _metadata(front_matter: str, repository: str | None) -> str:
    from huggingface_hub import CardData, RepoCard

    try:
        original = vars(RepoCard(f"---\n{front_matter}\n---\n").data)
    except Exception as error:  # YAML's errors, and the client's own
        logging.getLogger(__name__).info("The model card's metadata is left out: %s", error)
        original = {}
    metadata = {key: value for key, value in original.items() if _STILL_TRUE.fullmatch(key)}
    tags = metadata.get("tags")
    if not isinstance(tags, list):
        tags = []
    metadata["tags"] = tags + [tag for tag in _ADDED_TAGS if tag not in tags]
    if repository:
        metadata["base_model"] = repository
        metadata["base_model_relation"] = "quantized"
    return str(CardData(**metadata).to_yaml())


def _results(report: ReportContent) -> list[str]:
    size = report["size"]
    rows = {
        "Drop from the float model": ". ".join(drops(report)),
        "Size": f"{size['bytes'] / 1e6:,.2f} MB, {size['smaller']:.1f} times smaller",
        "Runs on": runs_on(report),
    }
    for topic, assumption in report.get("assumed", {}).items():
        if topic in _PUBLIC_ASSUMPTIONS:
            rows[topic.capitalize()] = assumption

    lines = ["| | |", "|---|---|"]
    lines += [f"| {label} | {_escape(value)} |" for label, value in rows.items()]
    lines.append("\nIt was checked on:\n")
    lines += [f"- {_escape(inputs)}" for inputs in checked_on(report)]
    lines += [f"- {_escape(note)}" for note in device_notes(report["runtime"].get("device"))]
    for warning in warnings_of(report):
        without_paths = _PATH.sub("(a file)", warning)
        lines.append(f"\n**Warning:** {_escape(without_paths)}")
    return lines
