"""Fetches the public data that the benchmarks read: about 500 MB, from GitHub, at fixed commits.

Each set gets a folder, with its credit and its terms in SOURCE.md. The terms are the authors', and some allow
research use only. A set whose folder is there already is skipped.
"""

import argparse
import hashlib
import io
import json
import re
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import soundfile
from common import HOME
from PIL import Image

TIMEOUT_SECONDS = 120
# The published figures were measured on photographs of this size and quality.
PHOTO_SIDE = 256
JPEG_QUALITY = 88
MOST_CLIP_SECONDS = 10
CALIBRATION_SPEAKERS = {163, 332, 460, 669, 1737, 1867, 2416, 3242, 3526, 3664, 6848, 7312, 8629}
MOST_COCO_BYTES = 170_000  # keeps 81 of the 128 photographs

Files = Mapping[str, bytes]


def convert_photographs(originals: Files) -> Files:
    """Name each photograph CLASS_WORDNETID.jpg. ImageNet's classes are numbered in the order of those ids."""
    converted = {}
    for label, name in enumerate(sorted(originals)):
        wordnet_id = name.partition("_")[0]
        converted[f"{label:03}_{wordnet_id}.jpg"] = _central_square(originals[name])
    return converted


def _central_square(original: bytes) -> bytes:
    photo = Image.open(io.BytesIO(original)).convert("RGB")
    scale = PHOTO_SIDE / min(photo.size)
    width = round(photo.width * scale)
    height = round(photo.height * scale)
    left = (width - PHOTO_SIDE) // 2
    top = (height - PHOTO_SIDE) // 2
    resized = photo.resize((width, height), Image.Resampling.BICUBIC)
    square = resized.crop((left, top, left + PHOTO_SIDE, top + PHOTO_SIDE))
    encoded = io.BytesIO()
    square.save(encoded, "JPEG", quality=JPEG_QUALITY)
    return encoded.getvalue()


def convert_cranfield(originals: Files) -> Files:
    """Turn TREC's formats into docs.jsonl, queries.jsonl and qrels.tsv, which lists the relevant pairs."""
    documents = []
    # The documents' file has no root element.
    for element in ElementTree.fromstring(b"<all>" + originals["documents"] + b"</all>"):
        documents.append(
            {"id": _text(element, "docno"), "title": _text(element, "title"), "text": _text(element, "text")}
        )

    queries = []
    # The judgments count the queries from 1, and ignore the numbers in the queries' own file.
    for number, element in enumerate(ElementTree.fromstring(originals["queries"]), start=1):
        queries.append({"id": str(number), "text": _text(element, "title")})

    judgments = ["query_id\tdoc_id\trelevance\n"]
    for line in originals["judgments"].decode().splitlines():
        query, _, document, grade = line.split()
        if int(grade) > 0:
            judgments.append(f"{query}\t{document}\t1\n")

    return {
        "docs.jsonl": _json_lines(documents),
        "queries.jsonl": _json_lines(queries),
        "qrels.tsv": "".join(judgments).encode(),
    }


def convert_instructions(originals: Files) -> Files:
    """Write each task's first instance as a chat: the seed tasks in dev.jsonl, the others in test.jsonl."""
    converted = {}
    for name, original in originals.items():
        rows = []
        for task in map(json.loads, original.splitlines()):
            instance = task["instances"][0]
            request = f"{task['instruction']}\n\n{instance['input']}".strip()
            reply = instance["output"]
            messages = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
            rows.append({"messages": messages})
        converted[name] = _json_lines(rows)
    return converted


def convert_librispeech(originals: Files) -> Files:
    """Keep the short clips. Each speaker is in calib/ or in test/, and all transcripts in one table."""
    said = {}
    for name, content in originals.items():
        if name.endswith(".trans.txt"):
            said |= dict(line.split(" ", 1) for line in content.decode().splitlines())

    converted = {}
    rows = ["file\tspeaker\ttranscription\n"]
    for clip, words in sorted(said.items()):
        sound = originals[f"{clip}.flac"]
        if soundfile.info(io.BytesIO(sound)).duration <= MOST_CLIP_SECONDS:
            speaker = clip.partition("-")[0]
            part = "calib" if int(speaker) in CALIBRATION_SPEAKERS else "test"
            converted[f"{part}/{clip}.flac"] = sound
            rows.append(f"{part}/{clip}.flac\t{speaker}\t{words}\n")
    return converted | {"transcripts.tsv": "".join(rows).encode()}


def convert_coco(originals: Files) -> Files:
    """Keep the smaller photographs in images/, their boxes in labels/, and the classes in classes.yaml."""
    converted = {"classes.yaml": originals["config.yaml"]}
    for name, photograph in originals.items():
        if name.endswith(".jpg") and len(photograph) <= MOST_COCO_BYTES:
            labels = name.replace(".jpg", ".txt")
            converted[f"images/{name}"] = photograph
            converted[f"labels/{labels}"] = originals[labels]
    return converted


def _text(element: ElementTree.Element, tag: str) -> str:
    return " ".join(element.findtext(tag, "").split())


def _json_lines(rows: Sequence[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@dataclass(frozen=True)
class Source:
    """Where a set of data comes from.

    Attributes:
        credit: What the data is, and whose work it and its labels are.
        terms: What its authors allow.
        repository: The GitHub repository that holds a copy, as OWNER/NAME.
        commit: The commit of that repository to read.
        sha256: What `digest` gives for the downloaded files.
        paths: For each file that is needed, its name here and its path in the repository.
        pattern: In place of `paths`: take each file whose path ends so, from an archive of the repository.
        convert: Turns the downloaded files into those that are kept.
    """

    credit: str
    terms: str
    repository: str
    commit: str
    sha256: str
    paths: Mapping[str, str] = field(default_factory=dict)
    pattern: str | None = None
    convert: Callable[[Files], Files] = dict


SOURCES = {
    "sst2": Source(
        credit="SST-2, from the Stanford Sentiment Treebank (Socher et al. 2013).",
        terms="This copy states no licence.",
        repository="clairett/pytorch-sentiment-classification",
        commit="457ffd83de90a9d6d472d8ffc31bbffe40a8b236",
        sha256="f629e35259f32a78295a055902456a39287017610d92fa1da143e4f1e06350b1",
        paths={"dev.tsv": "data/SST2/dev.tsv", "test.tsv": "data/SST2/test.tsv"},
    ),
    "stsb": Source(
        credit="The STS Benchmark (Cer et al. 2017), with Philip May's machine translations.",
        terms="The scores are CC BY-SA 4.0. The repository's LICENSE has the terms of each source of texts.",
        repository="PhilipMay/stsb-multi-mt",
        commit="30de0dec4ee199b7f42351d3f1a0b19592955385",
        sha256="3683d71366bc657871000c9e26813e9144f36b25186ca429f88efd2c6a3a14b6",
        paths={
            "dev.csv": "data/stsb-en-dev.csv",
            "test.csv": "data/stsb-en-test.csv",
            "test.de.csv": "data/stsb-de-test.csv",
            "test.zh.csv": "data/stsb-zh-test.csv",
        },
    ),
    "wikitext2": Source(
        credit="WikiText-2 (Merity et al. 2016), which Wikipedia's contributors wrote.",
        terms="CC BY-SA.",
        repository="pytorch/examples",
        commit="77f55b912142e11fcfdf5b530231fb9c52f181e8",
        sha256="4fd53787248cb4061118cf54b2fcfc0afa36315ade6ed98ffbf2af998cb6bea7",
        paths={
            "valid.txt": "word_language_model/data/wikitext-2/valid.txt",
            "test.txt": "word_language_model/data/wikitext-2/test.txt",
        },
    ),
    "imagenet": Source(
        credit="A photograph for each class of ImageNet (Russakovsky et al. 2015), scaled and cropped here.",
        terms="For research only. The photographs belong to their owners.",
        repository="EliSchwartz/imagenet-sample-images",
        commit="bc69043e2862758a1906c6a24a792bb28c6bb2ff",
        sha256="3a90ed113176aade240a342f4036fe2460d95b54c8a0e99fbb1136186f91915b",
        pattern=r"\.JPEG",
        convert=convert_photographs,
    ),
    "cranfield": Source(
        credit="The Cranfield collection (Cleverdon 1967), from Oussama Ben Khiroun's copy in TREC's format.",
        terms="For research only. This copy states no licence.",
        repository="oussbenk/cranfield-trec-dataset",
        commit="1208e6edfb6cb2527b2c44398d3d8fefd3249144",
        sha256="c16c5e9ac74566b855f47ec47e6d217a14a2537aa13466c3416421f89f15ff06",
        paths={"documents": "cran.all.1400.xml", "queries": "cran.qry.xml", "judgments": "cranqrel.trec.txt"},
        convert=convert_cranfield,
    ),
    "xquad": Source(
        credit="The English part of XQuAD (Artetxe et al. 2020).",
        terms="CC BY-SA 4.0.",
        repository="google-deepmind/xquad",
        commit="7d30520c717524000f0d9d2f9c10a069acd9d285",
        sha256="0eb39ba2afbd5eeb16d66e248b7602413a64a4b81242ac77a74c9175de2693af",
        paths={"en.json": "xquad.en.json"},
    ),
    "instructions": Source(
        credit="The seed tasks and the user-oriented tasks of Self-Instruct (Wang et al. 2023).",
        terms="Apache-2.0.",
        repository="yizhongw/self-instruct",
        commit="0b26ccaa415992100fa32df62d41b994cf928e23",
        sha256="b87c918097a175b0216f2c7b5761db103f173f1e85c66f9f9d54ee9d74458e4e",
        paths={
            "dev.jsonl": "data/seed_tasks.jsonl",
            "test.jsonl": "human_eval/user_oriented_instructions.jsonl",
        },
        convert=convert_instructions,
    ),
    "librispeech": Source(
        credit="Mini LibriSpeech (Panayotov et al. 2015), which LibriVox's volunteers read.",
        terms="CC BY 4.0.",
        repository="zhangrui0712/Voice-Age",
        commit="c13f844098b754edb9c60b8deb1aa586bc461d8a",
        sha256="11691ee943c33a4f8f30df3eed0e6b3a170aad0d1c49cde5568e5766d74e4880",
        pattern=r"\.flac|\.trans\.txt",
        convert=convert_librispeech,
    ),
    "coco": Source(
        credit="Photographs and boxes of COCO's val2017 (Lin et al. 2014), in YOLO's format.",
        terms="The boxes are CC BY 4.0. The photographs belong to their owners.",
        repository="lightly-ai/coco128_yolo",
        commit="6d6f7a059ea63efffdbe48aca2d52c04d4c510e9",
        sha256="3a7d345ba57f05a0b73c08f79b2b4c6969e7752e4fc91234f9db752f2163c3cd",
        pattern=r"images/val2017/\d+\.jpg|object_detection/(labels/val2017/\d+\.txt|config\.yaml)",
        convert=convert_coco,
    ),
    "higgs": Source(
        credit="7,500 rows of HIGGS (Baldi et al. 2014), as LightGBM's example has them.",
        terms="LightGBM's repository is under the MIT licence, and states no other for these rows.",
        repository="microsoft/LightGBM",
        commit="bae0b7ba953341a32b2a9c5c5c437a1b976f576f",
        sha256="10fd32451a070d6706ebedea1e6bfb56eca73b02d68f7f9d15b33204402d73a0",
        paths={
            "train.tsv": "examples/binary_classification/binary.train",
            "test.tsv": "examples/binary_classification/binary.test",
        },
    ),
}


def digest(files: Files) -> str:
    """Hash the files' names and contents. An archive's own bytes may change when GitHub packs it anew."""
    whole = hashlib.sha256()
    for name in sorted(files):
        whole.update(name.encode())
        whole.update(hashlib.sha256(files[name]).digest())
    return whole.hexdigest()


def download(source: Source, server: str) -> Files:
    """Download a set's files into memory."""
    repository = f"{server}/{source.repository}"
    files = {}
    for name, path in source.paths.items():
        files[name] = _get(f"{repository}/raw/{source.commit}/{path}")
    if source.pattern is not None:
        packed = _get(f"{repository}/archive/{source.commit}.tar.gz")
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                if member.isfile() and re.search(f"({source.pattern})$", member.name):
                    files[PurePosixPath(member.name).name] = archive.extractfile(member).read()
    return files


def _get(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except (OSError, HTTPException) as error:
        raise SystemExit(f"Cannot fetch {url}: {error}. Run this again to fetch what is missing.") from error


def fetch(source: Source, folder: Path, server: str) -> None:
    """Download, check and convert one set. Its folder appears only once it is whole."""
    originals = download(source, server)
    if digest(originals) != source.sha256:
        raise SystemExit(
            f"The files that {server} gave for {source.repository} are not those of commit {source.commit}. "
            "Check for a proxy that changes downloads, and run this again."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unfinished = Path(scratch, folder.name)
        unfinished.mkdir()
        for name, content in source.convert(originals).items():
            (unfinished / name).parent.mkdir(exist_ok=True)
            (unfinished / name).write_bytes(content)
        origin = f"From https://github.com/{source.repository}, at commit {source.commit}."
        (unfinished / "SOURCE.md").write_text(f"{source.credit}\n\n{origin}\n\n{source.terms}\n", "utf-8")
        unfinished.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--data", type=Path, default=HOME / "data", help="(default: build/bench/data)")
    parser.add_argument("--server", default="https://github.com", help="GitHub, or a mirror with its paths")
    options = parser.parse_intermixed_args()
    for name in options.sets:
        if name not in SOURCES:
            parser.error(f"there is no set {name!r}. Choose from {', '.join(SOURCES)}.")
    for name in options.sets or SOURCES:
        source = SOURCES[name]
        folder = options.data.expanduser() / name
        print(f"{folder}: {source.credit} {source.terms}", flush=True)
        if not folder.exists():
            fetch(source, folder, options.server)


if __name__ == "__main__":
    main()
