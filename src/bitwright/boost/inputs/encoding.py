"""From arrays and pandas frames to a matrix of numbers. Categories become codes, and dates seconds."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from bitwright.boost.arrays import Array
from bitwright.boost.inputs.categories import codebooks
from bitwright.boost.inputs.frames import TIME_KINDS, is_frame, not_numbers_error
from bitwright.boost.matrices import Matrix, as_csr, is_sparse
from bitwright.boost.schema import Schema
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError
from bitwright.tables.dates import find_order, parse_date

if TYPE_CHECKING:
    import pandas as pd

Features: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix
"""(row, feature) as a user gives them: an array, nested lists, a pandas frame or a SciPy sparse matrix."""

REAL_KINDS = "biuf"
"""NumPy's letters for the dtypes of booleans, integers and floats."""
_NOT_REAL_KINDS = "c" + TIME_KINDS  # these would convert to floats, and lose their meaning


def _seconds(column: "pd.Series", trained_order: str) -> Array:
    """Return (row) float64 seconds, from a column of dates, of durations, or of dates as text."""
    if column.dtype.kind in TIME_KINDS:
        microseconds = column.to_numpy(f"{column.dtype.kind}8[us]")
        return np.where(np.isnat(microseconds), np.nan, microseconds.astype(np.int64) / 1e6)
    places, values = column.factorize()
    texts = [str(value).strip() for value in values]
    order = find_order(texts) or trained_order
    seconds = []
    for text in texts:
        try:
            seconds.append(parse_date(text, order))
        except ValueError as error:
            raise InputError(f"The column {column.name!r}: {text[:40]!r} {error}.") from None
    seconds.append(np.nan)  # which a missing value's place of -1 reads
    return np.asarray(np.array(seconds)[places])


def _numbers(column: "pd.Series") -> Array:
    try:
        if column.dtype.kind in _NOT_REAL_KINDS:
            raise TypeError(f"its type is {column.dtype}")
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise not_numbers_error(column.name, error) from error


def encode_frame(frame: "pd.DataFrame", schema: Schema, cluster: Cluster = SOLO) -> "Array | pd.DataFrame":
    """Turn a frame's categories into codes, and its dates into seconds. Unseen categories bring a warning.

    Args:
        frame: (row, feature), with the schema's features in order.
        schema: How the model reads them.
        cluster: The ranks, if each has a frame.

    Returns:
        (row, feature) float64, or the frame itself if it holds plain numbers.

    Raises:
        InputError: If a column cannot be read as the schema says.
    """
    holds_plain_numbers = all(
        isinstance(dtype, np.dtype) and dtype.kind in REAL_KINDS for dtype in frame.dtypes
    )
    if holds_plain_numbers and not schema.levels:
        return frame
    books = codebooks(schema)
    date_orders = dict(schema.dates)
    matrix = np.empty(frame.shape, order="F")
    for feature, (_, column) in enumerate(frame.items()):
        if feature in books:
            places, values = column.factorize()
            matrix[:, feature] = books[feature].encode(values, places)
        elif feature in date_orders and column.dtype.kind not in "iuf":
            matrix[:, feature] = _seconds(column, date_orders[feature])
        else:
            matrix[:, feature] = _numbers(column)
    for book in books.values():
        book.warn_of_unseen(cluster)
    return matrix


def _without_fractions(matrix: sparse.csr_array, features: list[int]) -> sparse.csr_array:
    """Make these features' fractions missing, as they are in a dense matrix. The caller's never changes."""
    if not features:
        return matrix
    is_unseen = np.isin(matrix.indices, features) & (matrix.data > np.floor(matrix.data))
    if is_unseen.any():
        matrix = matrix.copy()
        matrix.data[is_unseen] = np.nan
    return matrix


def encode_array(matrix: Matrix, schema: Schema, cluster: Cluster = SOLO) -> Matrix:
    """Turn an array's categories into codes. There, a number stands as itself, and any other as its code.

    Args:
        matrix: (row, feature) real numbers, dense or sparse. It is never changed.
        schema: How the model reads them.
        cluster: The ranks, if each has a matrix.

    Returns:
        (row, feature), dense or in CSR form.

    Raises:
        InputError: If the matrix is sparse, and has categories that are not their own codes.
    """
    books = {feature: book for feature, book in codebooks(schema).items() if book.numeric}
    if is_sparse(matrix):
        recoded = books.keys() - set(schema.literal)
        if recoded:
            name = schema.names[min(recoded)]
            raise InputError(f"The categories of {name!r} cannot be sparse. Give a frame.")
        return _without_fractions(as_csr(matrix), list(books))
    if not books:
        return matrix
    encoded = matrix.astype(np.float64)
    for feature, book in books.items():
        values, places = np.unique(encoded[:, feature], return_inverse=True)
        encoded[:, feature] = book.encode(values, places)
        book.warn_of_unseen(cluster)
    return encoded


def _in_training_order(frame: "pd.DataFrame", schema: Schema) -> "pd.DataFrame":
    if not schema.named or tuple(frame.columns) == schema.names:
        return frame
    for name in schema.names:
        if name not in frame.columns:
            raise InputError(f"The frame has no column {name!r}, which the model was trained on. Add it.")
    return frame[list(schema.names)]


def _real_matrix(data: Features, width: int) -> Matrix:
    try:
        matrix: Matrix = data if is_sparse(data) else np.asarray(data)
        if matrix.dtype.kind not in REAL_KINDS + _NOT_REAL_KINDS:  # objects or text, which may spell numbers
            matrix = matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The rows are not a table of numbers: {error}. Give an array or a frame."
        ) from error
    if matrix.ndim != 2 or matrix.shape[1] != width or matrix.dtype.kind not in REAL_KINDS:
        raise InputError(
            f"The rows are {matrix.dtype} of shape {matrix.shape}. "
            f"Give real numbers of shape (rows, {width})."
        )
    return matrix


def as_matrix(data: Features, schema: Schema) -> Matrix:
    """Check and encode the rows to predict for. A frame's columns are matched by name, if training had names.

    Returns:
        (row, feature), dense or in CSR form.

    Raises:
        InputError: If the rows lack a feature of the schema, or cannot be read as it says.
    """
    width = len(schema.names)
    if not is_frame(data):
        return encode_array(_real_matrix(data, width), schema)
    frame = _in_training_order(data, schema)
    if frame.shape[1] == width:
        frame = encode_frame(frame, schema)
    return _real_matrix(frame, width)
