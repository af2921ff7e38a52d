import numpy as np
import pytest
from data.samples import PLAIN, in_order, read, spec, takes

from bitwright import BitwrightWarning, InputError

X = np.random.default_rng(0).normal(size=(40, 4)).round(3)
Y = np.arange(40) % 2


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


FILES = {
    "named.csv": lines([[*"abcd", "Label"], *([*x, y] for x, y in zip(X, Y, strict=True))]),
    "label_first.tsv": lines(([y, *x] for x, y in zip(X, Y, strict=True)), "\t"),
    "pandas.csv": lines([["", *"abcd", "target"], *([n, *X[n], Y[n]] for n in range(40))]),
    "units.csv": lines([[*"abcd", "y"], ["m", "-", "kg", "%", ""], *([*X[n], Y[n]] for n in range(40))]),
    "european.csv": "Measurements\n\n"
    + lines([[*"abcd", "y"], *([*X[n], Y[n]] for n in range(40))], ";").replace(".", ","),
}


@pytest.mark.parametrize("name", FILES)
def test_a_table_fills_one_input(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    batches = read(tmp_path / name)
    np.testing.assert_array_equal(in_order(batches, "x"), X.astype(np.float32))
    np.testing.assert_array_equal(in_order(batches), Y)


def test_inputs_take_the_columns_of_their_names_and_gaps_are_counted(tmp_path):
    rows = [["Town", "AGE", "unused"], *([f"t{n}", "" if n == 5 else n, 0] for n in range(40))]
    (tmp_path / "d.csv").write_text(lines(rows))
    with pytest.warns(BitwrightWarning, match="Skipped 1 of 40"):
        batches = read(
            tmp_path / "d.csv", takes(spec("age", "N", 1, dtype=np.int64), spec("town", "N", 1, dtype=object))
        )
    for batch in batches:
        assert batch.inputs["age"][:, 0].tolist() == batch.ids.tolist()
        assert batch.inputs["town"][:, 0].tolist() == [f"t{n}" for n in batch.ids]


def test_tables_with_the_same_names_in_another_order_are_matched_by_name(tmp_path):
    rows = [[*"abcd", "label"], *([*x, y] for x, y in zip(X, Y, strict=True))]
    (tmp_path / "1.csv").write_text(lines(rows[:21]))
    (tmp_path / "2.csv").write_text(lines(row[::-1] for row in [rows[0], *rows[21:]]))
    batches = read(tmp_path)
    np.testing.assert_array_equal(in_order(batches, "x"), X.astype(np.float32))
    np.testing.assert_array_equal(in_order(batches), Y)


def test_a_column_too_many_is_not_guessed_away(tmp_path):
    (tmp_path / "d.csv").write_text(lines([[*"abcde"], *([x[0] / 2, *x] for x in X)]))
    with pytest.raises(InputError, match=r"5 columns.*--label-column"):
        read(tmp_path / "d.csv")
    np.testing.assert_allclose(in_order(read(tmp_path / "d.csv", PLAIN, label_column="A"), "x"), X, atol=1e-6)


def test_the_encoding_is_named_or_given(tmp_path):
    (tmp_path / "d.csv").write_text(FILES["named.csv"].replace("Label", "Größe"), "cp1252")
    with pytest.warns(BitwrightWarning, match="d.csv as cp1252"):
        np.testing.assert_array_equal(in_order(read(tmp_path / "d.csv", label_column="Größe")), Y)
    with pytest.raises(InputError, match="line 1 is not UTF-8"):
        read(tmp_path / "d.csv", encoding="utf-8")
