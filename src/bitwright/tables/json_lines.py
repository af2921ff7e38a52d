"""Tables of JSON lines."""

import json
from collections.abc import Iterator

from bitwright.support.errors import InputError
from bitwright.tables.dialect import MAX_COLUMNS
from bitwright.tables.splitting import Record
from bitwright.tables.table import cell_text, count_index_columns, default_name, tidy_names
from bitwright.tables.text import TextFile
from bitwright.tables.text_table import TextTable


class JsonLinesTable(TextTable):
    """Each line is an object, an array or one value. Nested values come back as JSON text.

    Opening one takes a pass over the file, since any line may bring a new key.
    """

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self.notes = list(file.notes)
        self._file = file
        self._keys = self._find_keys()
        self.names = tidy_names(self._keys)
        self.index_columns = count_index_columns(self._keys)
        self.has_header = any(name != default_name(index) for index, name in enumerate(self.names))

    def _find_keys(self) -> list[str]:
        keys: dict[str, None] = {}  # a set that keeps its order
        for _, row in self._objects():
            keys.update(dict.fromkeys(row))
            if len(keys) > MAX_COLUMNS:
                raise InputError(f"{self.path} has over {MAX_COLUMNS:,} different keys. Drop some.")
        if not keys:
            raise InputError(f"{self.path} has no rows. Check that it is the right file.")
        return list(keys)

    def _objects(self) -> Iterator[tuple[int, dict[str, object]]]:
        """Yield each line's number and its values by key. Values that have no keys get default names."""
        for number, line in self._file:
            if not line.strip():
                continue
            try:
                value = json.loads(line)
                if "\\ud" in line or "\\uD" in line:
                    json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is not text
            except (ValueError, RecursionError) as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{self.path}, row {number} is not valid JSON ({reason}). "
                    "Put one whole JSON value on each line."
                ) from None
            if not isinstance(value, dict):
                cells = value if isinstance(value, list) else [value]
                value = {default_name(index): cell for index, cell in enumerate(cells)}
            yield number, value

    def _rows(self) -> Iterator[tuple[int, Record]]:
        for number, row in self._objects():
            yield number, [cell_text(row.get(key)) for key in self._keys]
