import csv
import subprocess
import sys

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
