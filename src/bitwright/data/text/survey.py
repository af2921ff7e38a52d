"""One pass over some texts, for their keys and their fingerprint."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitwright.data.samples import Keys, content_key, text_key
from bitwright.data.text.tokenizer import Text


@dataclass(frozen=True, eq=False)
class TextSurvey:
    keys: Keys
    """[texts]"""
    groups: Keys | None
    """[texts]: the key of the side that groups each pair. None if there are no pairs."""
    characters: int
    """In all the texts that are not pairs."""
    fingerprint: str


def survey_texts(texts: Iterable[Text], length: int, grouping_side: int = 0) -> TextSurvey:
    """Read the texts once, without keeping them.

    Args:
        texts: Single texts or pairs.
        length: The tokens in a sample, which the fingerprint depends on.
        grouping_side: Which text of a pair, 0 or 1, keeps the pairs that share it on one side of the split.
    """
    keys = array("Q")  # eight bytes for each of what may be many millions
    groups = array("Q")
    characters = 0
    digest = hashlib.sha256(repr((length,)).encode())
    for text in texts:
        content = ascii(text).encode()
        digest.update(content)
        key = content_key(content)
        keys.append(key)
        if isinstance(text, str):
            characters += len(text)
            groups.append(key)
        else:
            groups.append(text_key(text[grouping_side]))
    group_keys = None if groups == keys else np.array(groups, np.uint64)
    return TextSurvey(np.array(keys, np.uint64), group_keys, characters, digest.hexdigest())
