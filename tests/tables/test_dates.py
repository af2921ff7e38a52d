from datetime import UTC, datetime, timedelta, timezone

import pytest

from bitwright.tables.dates import are_dates, find_order, parse_date
from bitwright.tables.numbers import parse_number

MOMENTS = [datetime(1999, 12, 31, 0, 5, 9, 250_000, UTC) + timedelta(hours=1013 * step) for step in range(40)]
FORMS = (
    "%Y-%m-%d|%Y/%m/%d %H:%M|%Y-%m|%d.%m.%Y|%d/%m/%Y|%m/%d/%y|%m-%d-%Y %I:%M:%S %p|%d-%b-%y|%B %d, %Y|%b %Y|"
    "%Y-%m-%dT%H:%M:%S.%fZ|%Y-%m-%d %H:%M:%S%z|%a, %d %b %Y %H:%M:%S GMT|%y-%m-%d|%y.%m.%d|"
    "%y/%m/%d %H:%M|%d.%m.%y"
)


@pytest.mark.parametrize("form", FORMS.split("|"))
def test_dates_are_read_as_strptime_reads_them(form):
    cells = [each.astimezone(timezone(timedelta(hours=-3.5))).strftime(form) for each in MOMENTS]
    wanted = (datetime.strptime(cell, form) for cell in cells)
    assert are_dates([*cells, "", "NA"])
    assert [parse_date(cell, find_order(cells)) for cell in cells] == [
        each.replace(tzinfo=each.tzinfo or UTC).timestamp() for each in wanted
    ]


@pytest.mark.parametrize("cell", ["1.2.10", "may", "10-20", "2024", "555-12-3456", "2024-13-01", "10.0.0.1"])
def test_other_text_is_not_a_date(cell):
    assert not are_dates([cell])


@pytest.mark.parametrize(("form", "order"), [("%y-%m-%d", "year first"), ("%d-%m-%y", "day first")])
def test_a_two_digit_year_is_told_by_the_days_of_a_month_or_not_at_all(form, order):
    daily = [(datetime(2024, 1, 1) + timedelta(days)).strftime(form) for days in range(90)]
    slip = form.replace("%y", "24").replace("%m", "02").replace("%d", "30")
    assert find_order(daily) == find_order([slip, *daily]) == order
    monthly = [
        datetime(year, month, 1).strftime(form) for year in range(2013, 2027) for month in range(1, 13)
    ]
    assert find_order(monthly) == find_order(daily[:20]) == ""
    with pytest.raises(ValueError, match="day or the year first"):
        parse_date(daily[14], "")


def test_dates_that_read_alike_either_way_show_no_order():
    assert find_order(["01/01/2024", "02/02/2024"]) == find_order(["13.02.2024", "2024-02-14"]) == ""


def test_a_date_that_is_ambiguous_or_against_its_column_is_refused():
    with pytest.raises(ValueError, match="day or the month"):
        parse_date("01/02/2024", "")
    with pytest.raises(ValueError, match="with the day first"):
        parse_date("02/13/2024", find_order(["01/02/2024", "13/02/2024"]))


@pytest.mark.parametrize("cell", ["(1,200.5)", "$(1,200.50)", "($1200.5)", "1200.5-"])
def test_accounts_write_debts_in_brackets(cell):
    assert parse_number(cell, ".") == -1200.5
