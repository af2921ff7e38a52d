import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bitwright import BitwrightWarning, InputError
from bitwright.boost import Classifier, Model
from bitwright.cli import app


@pytest.fixture
def houses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"Size": rng.random(400).round(2) * 8, "town": rng.choice(["Ås", "b, c", "d"], 400)})
    data["sold"] = np.where((data["Size"] > 4) ^ (data["town"] == "Ås"), "yes", "=no")
    data.loc[::9, "Size"] = np.nan
    data.to_csv("houses.csv", index=False)
    return data


def run(line):
    result = CliRunner().invoke(app, ["boost", *line.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_trains_what_the_estimator_does(houses):
    summary = run(
        "train houses.csv --label SOLD -o m.txt --valid houses.csv --set reg_lambda=2 --onnx m.onnx"
    )
    model = Classifier(reg_lambda=2).fit(
        houses[["Size", "town"]], houses["sold"], eval_set=[(houses[["Size", "town"]], houses["sold"])]
    )
    assert f"binary_logloss: {model.evals_result_['valid_0']['binary_logloss'][-1]:.6g}" in summary
    houses.iloc[:, ::-1].to_parquet("new.parquet")
    head, *rows = csv.reader(run("predict m.txt new.parquet").splitlines())
    assert head == ["prediction", "probability_=no", "probability_yes"]
    assert [float(row[2]) for row in rows] == model.predict_proba(houses[["Size", "town"]])[:, 1].tolist()
    assert {row[0] for row in rows} == {"'=no", "yes"}


def test_every_way_to_save_the_table_gives_the_same_model(houses, tmp_path):
    houses.to_parquet("a.PARQUET")
    houses.to_json("a.jsonl", orient="records", lines=True)
    european = houses.to_csv(index=False, sep=";", decimal=",", na_rep="NA", lineterminator="\r\n")
    (tmp_path / "a.csv").write_bytes(f"Sales in May;;\r\n\r\n{european};;\r\n".encode("utf-16"))
    for name in ("houses.csv", "a.PARQUET", "a.jsonl", "a.csv"):
        run(f"train {name} --label sold -o {name}.txt --n-estimators 5")
        assert Model.load(f"{name}.txt") == Model.load("houses.csv.txt")


def test_an_encoding_is_named_or_given(houses):
    houses.to_csv("windows.csv", index=False, encoding="cp1252")
    houses.to_csv("mac.csv", index=False, encoding="mac-roman")
    with pytest.warns(BitwrightWarning, match="windows.csv as cp1252") as caught:
        run("train windows.csv --label sold -o a.txt --n-estimators 5 --seed 3")
    assert len(caught) == 1
    run("train mac.csv --label sold -o b.txt --n-estimators 5 --set random_state=3 --encoding mac-roman")
    assert Model.load("a.txt") == Model.load("b.txt")
    assert run("predict b.txt mac.csv --encoding mac-roman") == run("predict b.txt houses.csv")


def test_numbered_categories_match_however_they_are_spelled(houses):
    data = pd.DataFrame({"zone": np.arange(300) % 3 * 10, "price": np.arange(300) % 3 * 2.5})
    data.to_csv("zones.csv", index=False)
    data.astype(float).to_parquet("zones.parquet")
    run("train zones.csv --label price --categorical zone -o m.txt")
    assert run("predict m.txt zones.parquet") == run("predict m.txt zones.csv")
    np.testing.assert_allclose(Model.load("m.txt").predict(data), data["price"], atol=1e-3)


def test_a_table_with_no_header_is_matched_by_position(houses):
    houses.iloc[1:, ::-1].to_csv("all.csv", index=False, header=False)
    houses.iloc[1:, 1::-1].to_csv("features.csv", index=False, header=False)
    run("train all.csv --label 0 -o m.txt --n-estimators 5")
    assert run("predict m.txt all.csv") == run("predict m.txt features.csv")
    assert "399 predictions" in run("predict m.txt all.csv -o out.csv")


def test_each_row_of_data_gets_a_prediction_beside_its_id(houses, tmp_path):
    run("train houses.csv --label sold -o m.txt --n-estimators 5")
    (tmp_path / "new.csv").write_text("id,size,town\n007,1,d\n,,\n\n=2,7,D\n,,\n")
    with pytest.warns(BitwrightWarning, match="1 row.* did not see, such as 'D'"):
        head, *rows = csv.reader(run("predict m.txt new.csv --keep ID").splitlines())
    assert (head[:2], [row[0] for row in rows]) == (["id", "prediction"], ["007", "", "'=2", ""])
    wanted = Model.load("m.txt").predict([[1, 1], [np.nan] * 2, [7, np.nan], [np.nan] * 2])
    assert [float(row[-1]) for row in rows] == wanted.tolist()
    with pytest.raises(InputError, match="no column 'key'"):
        run("predict m.txt new.csv --keep key")


def test_pandas_index_is_left_out(houses):
    houses.to_csv("indexed.csv")
    with pytest.warns(BitwrightWarning, match="index of a pandas frame"):
        run("train indexed.csv --label sold -o m.txt --n-estimators 2")
    assert Model.load("m.txt").feature_names == ("Size", "town")
    assert run("predict m.txt indexed.csv") == run("predict m.txt houses.csv")


DAYS = pd.date_range("2023-01-01", periods=400, freq="25h")


@pytest.mark.parametrize(
    "cells",
    [
        *(DAYS.strftime(form) for form in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%b %d, %Y")),
        DAYS.tz_localize("Europe/Oslo", ambiguous=False, nonexistent="shift_forward"),
        [f"({-each:.2f})" if each < 0 else f"{each:.2f}" for each in np.linspace(-3, 1, 400)],
        *([mark if row > 90 else row for row in range(400)] for mark in (".", "--")),
    ],
)
def test_dates_accounts_and_dashes_are_read_as_quantities(cells, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = pd.DataFrame({"x": cells, "y": np.arange(400).clip(0, 90)})
    data[::2].to_csv("even.csv", index=False)
    data[1::2].to_csv("odd.csv", index=False)
    summary = run("train even.csv --label y -o m.txt --set min_child_samples=3 --n-estimators 40")
    assert "categories" not in summary
    assert np.abs(np.array(run("predict m.txt odd.csv").split()[1:], float) - data["y"][1::2]).mean() < 2


def test_ambiguous_dates_are_refused_by_name(houses):
    houses.assign(day=np.resize(["01/02/2024", "03/02/2024"], 400)).to_csv("days.csv", index=False)
    with pytest.raises(InputError, match="row 2, column 'day': '01/02/2024' could have the day or the month"):
        run("train days.csv --label sold -o m.txt")


def predictions_from(text, *, predict_for=None):
    Path("t.csv").write_text(text)
    Path("new.csv").write_text(predict_for or text)
    run("train t.csv --label y -o m.txt --valid-fraction 0 --n-estimators 30 --learning-rate 0.5")
    return run("predict m.txt new.csv")


@pytest.mark.parametrize("mark", ["NA", "None", "-", "Nan"])
@pytest.mark.parametrize("other", ["", "AS"])
def test_a_category_that_looks_missing_is_kept(houses, mark, other):
    rows = "".join(f"{region},1,{y}\n" for y, region in enumerate(["EU", mark, other])) * 40
    with pytest.warns(BitwrightWarning, match=f"'region' has '{mark}' in 40 row"):
        found = predictions_from(f"region,x,y\n{rows}")
    np.testing.assert_allclose(np.array(found.split()[1:4], float), [0, 1, 2], atol=1e-3)


@pytest.mark.filterwarnings("error::bitwright.BitwrightWarning")
def test_the_mark_that_a_table_writes_for_its_gaps_is_missing_in_text_too(houses):
    table = "region,x,y\n" + "EU,1,0\nAS,{0},1\n{0},3,2\n" * 40
    assert predictions_from(table.format("NA")) == predictions_from(table.format(""))
    with pytest.raises(InputError, match="row 4, column 'y': the label is missing"):
        predictions_from("x,y\n1,yes\nNA,no\n3,NA\n")


@pytest.mark.parametrize("form", ["%y-%m-%d", "%y/%m/%d", "%y.%m.%d", "%d-%m-%y", "%d.%m.%y"])
def test_two_digit_years_give_the_clean_tables_result(houses, form):
    def table(form, count):
        return pd.DataFrame({"day": DAYS.strftime(form), "y": range(400)})[:count].to_csv(index=False)

    wanted = predictions_from(table("%Y-%m-%d", 400), predict_for=table("%Y-%m-%d", 3))
    assert predictions_from(table(form, 400), predict_for=table(form, 3)) == wanted
    with pytest.raises(InputError, match=r"row 2, column 'day': .* could have the day or the .*year first"):
        predictions_from(table(form, 20))


@pytest.mark.parametrize("units", ["-,,-", "kg,,EUR"])
def test_a_row_of_units_is_neither_learnt_nor_predicted(houses, units):
    rows = "".join(f"{row},{'ab'[row % 2]},{row // 20}\n" for row in range(80))
    with pytest.warns(BitwrightWarning, match="row 2 of .* as a row of units"):
        assert predictions_from(f"x,kind,y\n{units}\n{rows}") == predictions_from(f"x,kind,y\n{rows}")


def test_numbers_with_a_unit_are_not_taken_for_categories(houses):
    houses.assign(Size=houses["Size"].map("{:.1f} m2".format)).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match="'Size' holds numbers with the unit 'm2'"):
        run("train a.csv --label sold -o m.txt")
    assert "categories: Size" in run("train a.csv --label sold -o m.txt --categorical size --n-estimators 1")


def test_classes_keep_their_spelling(houses):
    houses.assign(sold=houses["town"].map({"Ås": "007", "d": "7", "b, c": "12"})).to_csv("a.csv", index=False)
    run("train a.csv --label sold -o m.txt --n-estimators 5")
    assert {line.split(",")[0] for line in run("predict m.txt a.csv").split()[1:]} == {"007", "7", "12"}
    houses.assign(sold=["YES", *houses["sold"][1:]]).to_csv("a.csv", index=False)
    with pytest.warns(BitwrightWarning, match="'sold' has 1 row.* letter case"):
        run("train a.csv --label sold -o m.txt --n-estimators 1")


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ((17, "Size", "1O"), "", r"row 19, column 'Size': '1O' is not a number"),
        ((5, "sold", ""), "", r"row 7, column 'sold': the label is missing"),
        (None, "--objective poisson", r"row 2, column 'sold'.*not a number"),
        (None, "--weight size", r"row 2, column 'Size': a weight"),
        (None, "--group town", r"column 'town': the query .* began earlier"),
        (None, "--objective lambdarank", "--group"),
        (None, "--ignore size --ignore town", "no columns left"),
        (None, "--set leaves=3", "no parameter 'leaves'"),
        (None, "--set max_bin=many", "max_bin=255"),
        (None, "--valid-fraction 0 --early-stopping-rounds 3", "needs validation rows"),
        (None, "-o houses.csv", "is the input"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(houses, tmp_path, cell, options, message):
    if cell:
        houses = houses.astype(object)
        houses.loc[cell[:2]] = cell[2]
        houses.to_csv("houses.csv", index=False)
    with pytest.raises(InputError, match=message):
        run(f"train houses.csv --label sold -o m.txt {options}")
    assert [path.name for path in tmp_path.iterdir()] == ["houses.csv"]


def test_the_command_needs_no_extra(houses):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'pandas', 'pyarrow', 'mpi4py']))\n"
        "from bitwright.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "boost", "train", "--label", "sold", "-o", "m.txt"]
    assert subprocess.run([*command, "houses.csv"], capture_output=True).returncode == 0
    refused = subprocess.run([*command, "houses.parquet"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "bitwright[boost]" in refused.stderr
