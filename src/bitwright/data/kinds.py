"""Tells what kind of data the user gave, and opens it with the right reader."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bitwright.data.arrays import ArrayReader
from bitwright.data.pieces import file_pieces, is_array, list_files, list_pieces, spool_pieces, to_piece
from bitwright.data.pool import Pool
from bitwright.data.spool import Spool
from bitwright.errors import InputError
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature


@contextmanager
def open_pool(source: Any, signature: Signature, reading: Reading, enough: int) -> Iterator[Pool]:
    reader, names = ArrayReader(signature, reading), [spec.name for spec in signature.inputs]
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        files = [f for f in list_files(path) if f.suffix == ".npz"] if path.is_dir() else [path]
        yield reader.pool(str(path), file_pieces(files, len(files) > 1))
    elif isinstance(source, Mapping | tuple) or is_array(source):
        piece = to_piece(source, names, "the data", False)
        yield reader.pool("The data", lambda: [piece])
    elif isinstance(source, list):
        yield reader.pool("The data", list_pieces(source, names))
    else:
        with closing(Spool()) as spool:
            yield reader.pool("The data", spool_pieces(source, names, spool, reader.count, enough)[0])
