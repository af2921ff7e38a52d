import csv
import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bitwright import InputError
from bitwright.tables.formats import SUFFIXES, open_table
from bitwright.tables.text import TextFile

HEADER = ["Text", "price", "count"]
ROWS = [
    ["café, noir", "1.5", "3"],
    ['say "hi"\nagain', "", "-4"],
    ["a;b", "1234.25", "5"],
    ["d", "0.125", "6"],
]
NUMBERS = [[1.5, 3], [np.nan, -4], [1234.25, 5], [0.125, 6]]


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


CLEAN = written([HEADER, *ROWS])
COMMAS = [[text, price.replace(".", ","), count] for text, price, count in ROWS]
VARIANTS = {
    "clean": CLEAN.encode(),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    **{f"separator {each!r}": written([HEADER, *ROWS], delimiter=each).encode() for each in ";\t|"},
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "all quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL).encode(),
    "empty rows": written([[], HEADER, [], *ROWS[:2], ["", "", ""], *ROWS[2:], [], []]).encode(),
    "title": f"Prices in May\n\n{CLEAN}".encode(),
    "padded title": f"Prices,,\nExported,2024-05-01,\n,,\n{CLEAN}".encode(),
    "title with a comma": f"Prices, all shops\n{CLEAN}".encode(),
    "total": f"{CLEAN}Total,1235.875,10\n".encode(),
    "comment": f"# one, two, three, four\n{CLEAN}".encode(),
    **{
        f"units {units}": written([HEADER, units, *ROWS]).encode()
        for units in (["", "EUR/kg", "-"], ["", "-", "-"], ["[text]", "[%]", "[1/s]"], ["name", "EUR", "pcs"])
    },
    "two rows of units": written([HEADER, ["", "EUR", "pcs"], ["", "Avg", "Tot"], *ROWS]).encode(),
    "sep line": ("sep=;\n" + written([HEADER, *ROWS], delimiter=";")).encode(),
    "case and spaces": written([[" TEXT", "Price  ", " Count "], *ROWS]).encode(),
    "trailing separator": written([[*row, ""] for row in [HEADER, *ROWS]]).encode(),
    "decimal commas": written([HEADER, *COMMAS], delimiter=";").encode(),
    "quoted decimal commas": written([HEADER, *COMMAS]).encode(),
    "thousands": CLEAN.replace("1234.25", '"1,234.25"').encode(),
    "european thousands": written([HEADER, *COMMAS], delimiter=";").replace("1234", "1.234").encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(tmp_path / name, **options)

    return save


def numbers(table, keys, rows=None):
    columns = [table.column(key) for key in keys]
    return np.vstack([np.empty((0, len(keys))), *(chunk.numbers(columns) for chunk in table.chunks(rows))])


def assert_clean(table):
    assert [name.lower() for name in table.names] == ["text", "price", "count"]
    assert (table.count_rows(), table.text_columns()) == (4, [0])
    assert table.text("text") == [row[0] for row in ROWS]
    np.testing.assert_array_equal(numbers(table, ["PRICE", -1]), NUMBERS)
    np.testing.assert_array_equal(numbers(table, [1, "2"], range(1, 3)), NUMBERS[1:3])


@pytest.mark.parametrize("expect", [(), ["price"]])
@pytest.mark.parametrize("name", VARIANTS)
def test_saved_another_way_reads_the_same(saved, name, expect):
    assert_clean(saved(VARIANTS[name], expect=expect))


def records():
    return [
        {"Text": text, "price": float(price) if price else None, "count": int(n)} for text, price, n in ROWS
    ]


def parquet():
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records()), stream, row_group_size=2)
    return stream.getvalue()


def test_json_lines_and_parquet(saved):
    assert_clean(saved("\r\n\r\n".join(map(json.dumps, records())).encode("utf-8-sig"), "t.JSONL"))
    assert_clean(saved(parquet(), "t.Parquet"))
    assert saved('"one"\n"two"\n', "t.jsonl").text(0) == ["one", "two"]
    assert [suffix in SUFFIXES for suffix in (".csv", ".txt")] == [True, False]


@pytest.mark.parametrize(
    ("content", "header", "first_column"),
    [
        ("1,2.5\n3,4.5\n", False, ["1", "3"]),
        ("1,,\n3,4.5,6\n7,8,9\n", False, ["1", "3", "7"]),
        ("a,,\nb,4.5,6\nc,8,9\n", False, ["a", "b", "c"]),
        ("a fine film\t1\ndull\t0\n", False, ["a fine film", "dull"]),
        (
            "It was a very fine film.,good\nIt was dull.,bad\nI left.,good\n",
            False,
            ["It was a very fine film.", "It was dull.", "I left."],
        ),
        ("text,label\nIt was dull.,bad\n", True, ["It was dull."]),
        ("0,1,2\n5,3,2\n", False, ["0", "5"]),
        ("word,n\na,1\nb,2\ntotal,7\n", True, ["a", "b", "total"]),
        ("0,1,2\n0.5,1.5,2\n", True, ["0.5"]),
        ("town,2019,2020\nAs,1.5,2.5\nBo,3.5,4.5\n", True, ["As", "Bo"]),
        (",a\n0,1.5\n1,2.5\n", True, ["0", "1"]),
        ("x  y\n1  2\n 3 4\n5 6\n", True, ["1", "3", "5"]),
        ("x\n1,5\n2,25\n", True, ["1,5", "2,25"]),
        ("text\nwell, yes\nno\nso, then\n", True, ["well, yes", "no", "so, then"]),
        ("Title\n\ntext\none two\nthree\n", True, ["one two", "three"]),
        (
            'text\tn\n"open\t1\nplain\t2\nshut"\t3\n"so" he said\t4\n',
            True,
            ['"open', "plain", 'shut"', '"so" he said'],
        ),
    ],
)
def test_layout_is_inferred_from_the_cells(saved, content, header, first_column):
    table = saved(content)
    assert (table.has_header, table.text(0)) == (header, first_column)


@pytest.mark.parametrize("first", ["a,-,-", "c,-,-", ",NA,NA", "c,n.d.,n.d.", ",1O,", ",#DIV/0!,", ",kg,3"])
def test_a_first_row_with_gaps_or_slips_is_not_taken_for_units(saved, first):
    table = saved(f"kind,x,y\n{first}\n" + "a,1,2\nb,3,4\n" * 4, expect=["y"])
    assert (table.count_rows(), table.notes) == (9, [])


def test_dashes_are_gaps_where_other_rows_have_them(saved):
    assert saved("x,y\n-,-\n1,2\n3,4\n5,-\n7,8\n").count_rows() == 5


def test_the_caller_can_settle_the_header(saved):
    assert saved("1,2\n3,4\n", header=True).names == ("1", "2")
    assert saved("a,b\nc,d\n", header=False).text(0) == ["a", "c"]


def test_numbers_as_spreadsheets_write_them(saved):
    cells = {
        "12%": 0.12,
        "$1,200.50": 1200.5,
        "\u22123": -3,
        "1\u00a0000": 1000,
        "TRUE": 1,
        "1E3": 1000,
        "n/a": np.nan,
    }
    table = saved(written([["id", "x"], *enumerate(cells)]))
    np.testing.assert_array_equal(numbers(table, ["x"])[:, 0], list(cells.values()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,x\n4,5\n6,7\n", r"row 4, column 'b': 'x' is not a number"),
        ("a,b\n1,2\n3,1_0\n4,5\n6,7\n", r"'1_0' is not a number"),
        ("a;b\n1;1,234\n2;5,678\n", r"row 2, column 'b': '1,234' could be 1234 or 1.234"),
        ("a,b\n1,2\n3,4\n5\n", r"row 4 has 1 cell"),
        ("a,b\n1,2\n3,4\n5,6,7\n", r"row 4 has 3 cell"),
        ('a,b\n1,2\n3,"4\n5,6\n', r"row 3: a quote opens"),
        ("x,1.5,2.5\n1,2,3\n4,5,6\n", r"row 1, column 1: 'x'"),
        ("8,#DIV/0!\n1,2\n4,5\n", r"row 1, column 2: '#DIV/0!'"),
        ("b,B ,c\n1,2,3\n", None),
        ("\n\n", "no rows"),
        (b"PK\x03\x04", "workbook"),
        ("a,b\né,1\n".encode() + b"\xe9,2\n", "line 3 is not UTF-8"),
    ],
)
def test_faults_are_named(saved, content, message):
    with pytest.raises(InputError, match=message):
        table = saved(content)
        numbers(table, [0, 1] if message else ["B  "])


def test_long_files_stream_in_chunks(saved):
    values = np.random.default_rng(0).standard_normal((40_000, 2))
    table = saved(written([["a", "b"], *values.tolist(), ["1", "oops"]]))
    chunks = list(table.chunks(range(100, 40_000)))
    assert len(chunks) > 1
    for chunk in chunks:
        assert np.array_equal(chunk.numbers([0, 1]), values[chunk.start : chunk.start + len(chunk)])
    with pytest.raises(InputError, match="row 40002, column 'b'"):
        numbers(table, ["b"])


def test_plain_text_is_decoded(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\r\nnoir".encode("utf-16"))
    assert list(TextFile(tmp_path / "a.txt")) == [(1, "café\n"), (2, "noir")]
    for path in (tmp_path, tmp_path / "absent.csv", tmp_path / "absent.parquet"):
        with pytest.raises(InputError):
            open_table(path)


TOWNS = {
    "cp1251": ["Москва", "Нижний Новгород", "Казань", "Санкт-Петербург"],
    "cp1253": ["Αθήνα", "Θεσσαλονίκη", "Πάτρα", "Ηράκλειο της Κρήτης"],
    "cp932": ["東京は日本の首都です", "おおさかのまち", "さっぽろ", "京都の寺を見に行きます"],
    "gb18030": ["北京是中国的首都", "上海的人口很多", "我们在广州工作", "这个城市有很多大学"],
    "cp949": ["서울은 한국의 수도입니다", "부산에는 바다가 있습니다", "대구", "인천 국제 공항"],
    "cp950": ["臺北是一個大城市", "高雄的天氣很熱", "我們在臺中工作", "這個城市有很多大學"],
}


@pytest.mark.parametrize("encoding", TOWNS)
def test_other_scripts_are_read_and_their_encoding_is_named(saved, encoding):
    rows = [["town", "n"], *([town, 1.5] for town in TOWNS[encoding])]
    table = saved(written(rows).encode(encoding))
    assert table.text("town") == TOWNS[encoding]
    assert [f"as {encoding}." in note for note in table.notes] == [True]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-be"])
@pytest.mark.parametrize("cell", ["è", "für", "générer", "käyttöön", "€5", "£1.50", "ÉÈ", "ação", "½ ±3 °C"])
def test_short_western_files_stay_right(saved, cell, encoding):
    table = saved(f"name,n\n{cell},1\n".encode(encoding))
    assert (table.text("name"), len(table.notes)) == ([cell], encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251", "utf-16", "utf-32"])
def test_a_late_letter_is_found_in_bounded_memory(tmp_path, encoding):
    last = " ".join(TOWNS["cp1251"])
    (tmp_path / "a.txt").write_bytes((("x" * 99 + "\n") * 80_000 + last).encode(encoding))
    tracemalloc.start()
    file = TextFile(tmp_path / "a.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert list(file)[-1] == (80_001, last)


def test_the_caller_can_settle_the_encoding(saved):
    for content, encoding in (("town\nŁódź\n", "cp1250"), ("\ufefftown\nŁódź\n", "utf-16-le")):
        table = saved(content.encode(encoding), expect=["town"], encoding=encoding)
        assert (table.text("town"), table.notes) == (["Łódź"], [])
    for encoding in ("klingon", "base64", 5):
        with pytest.raises(InputError, match=f"no encoding {encoding!r}"):
            saved(CLEAN, encoding=encoding)
    with pytest.raises(InputError, match=r"line 5002 is not UTF-8.*--encoding"):
        saved(b"a,b\n" + b"x,1\n" * 5000 + b"\xe9,2\n", encoding="utf8").count_rows()
    with pytest.raises(InputError, match="not text"):
        saved(bytes(100))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_damaged_files_raise_only_our_errors(saved, name):
    rng, refused = np.random.default_rng(0), 0
    lines = "\n".join(map(json.dumps, records())).encode()
    seeds = {"t.csv": list(VARIANTS.values()), "t.jsonl": [lines], "t.parquet": [parquet()]}[name]
    for _ in range(600):
        content = bytearray(seeds[rng.integers(len(seeds))])
        for place in rng.integers(0, len(content), rng.integers(1, 5)):
            junk = rng.bytes(1) if rng.random() < 0.3 else bytes([rng.choice(list(b'",;\t\n \\[{0.'))])
            content[place : place + rng.choice([0, 1, 1, 1, 40])] = junk
        try:
            table = saved(bytes(content), name)
            table.text_columns()
            assert len(numbers(table, [-1])) == len(table.text(0))
        except InputError:
            refused += 1
    assert 0 < refused < 600
