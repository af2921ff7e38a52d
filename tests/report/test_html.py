import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs.nets import mlp

import bitwright
from bitwright.report import charts
from bitwright.report.html import render_html

HOSTILE = [
    "<script>window.hacked = 1</script>",
    "\"><img src=x onerror='window.hacked = 1'>",
    "</title></svg></style>{{ 7 * 7 }}&amp;",
    "W" * 400,
]
SECTIONS = ["verdict", "front", "sensitivity", "bytes", "activations", "layers"]


@pytest.fixture
def report():
    return json.loads((Path(__file__).parent / "fixtures" / "report_v1.json").read_text())


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("There is no Chromium on PATH.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report or its file. The test fails on a page error, or a request for anything else."""
    pages, problems = [], []

    def open_page(report, width=1200, **settings):
        path = report
        if isinstance(report, dict):
            path = tmp_path / "report.html"
            path.write_text(render_html(report), "utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **settings)
        pages.append(page)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def grown(report, count):
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        row, bits = copy.deepcopy(report["layers"][number % 3]), int(rng.choice([2, 3, 4, 5, 6, 8]))
        size, sensitivity = int(10 ** rng.uniform(3, 7)), float(10 ** rng.uniform(-7, -1))
        row |= {"name": f"/block.{number}/MatMul", "bits": bits, "recipe": f"{bits}bit-static"}
        row |= {"class": "low" if sensitivity < 0.01 else "moderate", "sensitivity": sensitivity}
        rows.append(row | {"bytes_before": size, "bytes_after": size * bits // 32})
    recipes = [row["recipe"] for row in rows]
    return report | {"layers": rows, "recipes": {text: recipes.count(text) for text in set(recipes)}}


def names(page):
    return page.locator("#table tbody tr:not([hidden]) code").all_text_contents()


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(section => section.id)")


def fits(page):
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_version_1_report_renders(report):
    html = render_html(report)
    assert "1.95\xd7 smaller and 0.80\xd7 as fast, for a drop of 5.09%" in html
    assert "None" not in html
    assert "http" not in html.replace("http-equiv", "")


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 2}, "Upgrade"), ({"format": "x"}, "not a bitwright")]
)
def test_other_content_is_refused(report, change, words):
    with pytest.raises(bitwright.InputError, match=words):
        render_html(report | change)


def test_the_verdict_comes_first(report, show):
    page = show(report)
    assert sections(page) == SECTIONS
    text = page.inner_text("#verdict")
    for fact in ("Keeps the 10% budget", "8.03%", "17.4 kB", "8.90 kB", "10.2 MB", "11.4 ms", "Runtime 1.15"):
        assert fact in text
    assert "4.10 kB in m3_node. Kept in float" in text
    assert "unpack" not in text
    assert page.locator("#candidates .chosen td").all_inner_texts() == [
        "2",
        "8.90 kB",
        "5.09%",
        "8.03%",
        "chosen",
    ]


def test_an_unconfirmed_result_and_its_warnings_are_spelled_out(report, show):
    report["accuracy"] |= {"upper_bound": 12, "bound_within_budget": False, "samples_needed": 1234}
    report["loading"]["unpacks"], report["warnings"] = True, ["Skipped 3 samples."]
    report["ladder"].append({"drop": None, "upper_bound": None, "bytes": 5000, "passed": False})
    page = show(report)
    for words in (
        "not confirmed",
        "1,234 held-out samples",
        "Skipped 3 samples.",
        "unpack at load",
        "failed",
    ):
        assert words in page.inner_text("#verdict")
    assert page.locator("#candidates .chosen td").first.inner_text() == "2"


def test_what_was_assumed_and_each_metric_are_shown(report, show):
    criteria = [("class", ["logits"], 0.5, 0.75, 1), ("error", ["age", "height"], 4, None, 5)]
    keys = "metric", "outputs", "drop", "upper_bound", "budget"
    report["accuracy"]["judges"] = [dict(zip(keys, each, strict=True)) for each in criteria]
    page = show(report | {"assumed": {"pooling": "mean, from the folder"}})
    assert page.inner_text("#assumed") == "pooling: mean, from the folder"
    assert page.locator("#criteria td").all_inner_texts() == [
        *("class", "logits", "0.50%", "0.75%", "1%"),
        *("error", "age, height", "4.00%", "none", "5%"),
    ]


def test_marks_lie_where_their_figures_say(report, show):
    page = show(report)

    def middle(locator):
        box = locator.bounding_box()
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])

    plot = page.locator("#front svg").first
    one, ten = (middle(plot.get_by_text(text, exact=True))[1] for text in ("1%", "10%"))
    left, right = (middle(plot.get_by_text(f"{text}\xd7", exact=True))[0] for text in ("1.6", "1.8"))
    expected = left + (right - left) * (1.9537 - 1.6) / 0.2, one + (ten - one) * np.log10(2.3139)
    assert middle(plot.locator("circle.chosen")) == pytest.approx(expected, abs=2)
    threshold = middle(page.locator("#sensitivity .rule").first)[1]
    assert [bar.bounding_box()["y"] < threshold for bar in page.locator(".bar").all()] == [True, True, False]
    assert (page.locator(".clip").count(), page.locator(".unused").count()) == (3, 1)


def test_500_layers_sort_and_filter(report, show):
    report = grown(report, 500)
    page, rows = show(report), report["layers"]
    assert page.locator(".bar").count() == page.locator("figure").count() == 500
    for header, key in (("After", "bytes_after"), ("Sensitivity", "sensitivity")):
        for sign in (-1, 1):
            page.click(f"#table button:text-is('{header}')")
            assert names(page) == [row["name"] for row in sorted(rows, key=lambda row: sign * row[key])]
    page.click("#table button:text-is('Layer')")
    assert names(page) == [row["name"] for row in rows]
    page.fill("#filter", "matmul BLOCK.49")
    assert page.inner_text("#count") == "11 of 500 layers"
    page.fill("#filter", "")
    page.select_option("#recipe", "4bit-static")
    assert names(page) == [row["name"] for row in rows if row["bits"] == 4]
    page.locator("#bytes .name").first.click()
    assert len(names(page)) == 500
    assert page.inner_text("tr:target code") == max(rows, key=lambda row: row["bytes_before"])["name"]


@pytest.mark.parametrize("width", [340, 760, 1200])
def test_hostile_names_stay_text_and_fit_the_window(report, show, width):
    every = " ".join(HOSTILE)
    for row, name in zip(report["layers"], HOSTILE, strict=True):
        row |= dict.fromkeys(("name", "op", "reason", "advice"), name)
    report["model"]["name"] = report["metric"]["why"] = report["speed"]["processor"]["name"] = every
    report["size"]["left_in_float"][0]["layers"] = report["settings"]["keep_float"] = HOSTILE
    report["speed"]["input_shapes"], report["accuracy"]["details"] = {every: [1]}, {every: 1.0}
    criterion = {"metric": every, "outputs": HOSTILE, "drop": 1, "upper_bound": None, "budget": None}
    report["assumed"], report["accuracy"]["judges"] = {every: every}, [criterion, criterion]
    report["warnings"] = [*HOSTILE, "a\u202eb\x00\udc80"]
    page = show(report, width)
    assert names(page) == HOSTILE
    assert page.locator(".notes li").last.inner_text() == r"a\u202eb\x00\udc80"
    assert page.title().startswith(every)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("window.hacked") is None
    assert fits(page)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast(report, show, scheme):
    def luminance(colour):
        parts = np.array(colour[4:-1].split(","), float) / 255
        linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    pairs = show(report, color_scheme=scheme).evaluate("""() =>
      [...document.querySelectorAll("body *")].map(x => {
        let behind = x;
        while (!getComputedStyle(behind).backgroundColor.startsWith("rgb(")) behind = behind.parentElement;
        const ink = getComputedStyle(x)[x.tagName === "text" ? "fill" : "color"];
        return x.textContent.trim() ? [ink, getComputedStyle(behind).backgroundColor] : null;
    }).filter(Boolean)""")
    for ink, paper in {tuple(pair) for pair in pairs}:
        ratio = luminance(ink) / luminance(paper)
        assert (ratio if scheme == "dark" else 1 / ratio) >= 4.5, (ink, paper)


def test_figures_that_are_missing_or_zero(report, show):
    report["budget"] = report["accuracy"]["upper_bound"] = report["config"]["fp32_threshold"] = None
    report["config"]["aggressive_threshold"] = report["front"][0]["estimated_drop"] = 0
    report["front"][1] |= {"estimated_drop": None, "estimated_faster": None}
    report["loading"]["quantized"] = {"load_seconds": None, "memory_bytes": None}
    report["layers"][0] |= {"sensitivity": None, "class": "critical", "activations": None}
    report["layers"][1]["activations"]["clip"] = [None, None]
    report["layers"][2]["activations"] |= dict.fromkeys(("range", "extremes", "clip"), (0, 0))
    report["layers"][2]["sensitivity"] = 0
    page = show(report)
    for words in ("No accuracy budget", "not measured", "too few samples for a bound"):
        assert words in page.inner_text("#verdict")
    assert "None" not in page.content()
    page.click("#table button:text-is('Sensitivity')")
    assert names(page) == ["m0_node", "m1_node", "m2_node", "m3_node"]


@pytest.mark.parametrize(
    "how", [{"max_size": "12kB"}, {"max_drop": 50, "plan": bitwright.Plan({"m1_node": "4bit-token"})}]
)
def test_what_quantize_writes(show, tmp_path, how):
    data = {"x": np.random.default_rng(0).standard_normal((64, 32), np.float32)}
    bitwright.quantize(mlp(), data, effort="quick", runtime="1.20", **how).save(tmp_path / "q.onnx")
    page = show(tmp_path / "q.onnx.report.html")
    searched = [] if "plan" in how else ["front", "sensitivity", "widths"]
    assert sections(page) == ["verdict", *searched, "bytes", "activations", "layers"]
    assert page.locator("#widths .cell").count() == (4 if searched else 0)
    assert ("replayed" if "plan" in how else "No accuracy budget") in page.inner_text("#verdict")
    assert len(names(page)) == 4


def test_the_page_reads_without_scripts(report, show):
    page = show(report, java_script_enabled=False)
    assert len(names(page)) == 4
    assert not page.is_visible("#filter")


@pytest.mark.parametrize("values", [[1.0], [0.0], [0.97, 1.02], [3.9, 13.8], [1e-9, 5e4], [None, 2.0]])
def test_axes_hold_their_values(values):
    for axis in (charts.linear(values), charts.logarithmic(values)):
        assert 2 <= len(axis.ticks) <= 8
        assert axis.low < axis.high >= max(value or 0 for value in values)
        assert axis.log or axis.low <= min(value for value in values if value is not None)
