"""The manual's examples run, its links lead somewhere, and its generated pages are fresh.

tests/guides runs the guides.
"""

import re
import runpy
import sys

import pytest
import typer.main
from guides.pages import ROOT, examples, run

import bitwright
from bitwright import boost, cli
from bitwright.metrics.catalog import NAMES as METRICS
from bitwright.recipes.catalog import KERNELS
from bitwright.recipes.targets import TARGETS

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page.parent.name != "guides"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_examples_run(page, tmp_path):
    """A page is one program, so that an example can build on those before it."""
    steps = []
    for language, code in examples(page):
        assert language != "js", "only the guides' tests run JavaScript"
        if language == "sh":
            code = f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)"
        steps.append(code)
    run([sys.executable, "-c", "\n".join(steps)], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        target, _, anchor = link.partition("#")
        file = page.parent / target if target else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name_of(page) for page in MANUAL if f"({name_of(page)})" not in readme] == []


def test_the_generated_pages_are_fresh():
    pages = runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]()
    stale = [name_of(page) for page, text in pages.items() if page.read_text("utf-8") != text]
    assert stale == [], "run `python docs/make_reference.py`"


def flags_of(command):
    for parameter in command.params:
        yield from (flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-"))
    for inner in getattr(command, "commands", {}).values():
        yield from flags_of(inner)


def test_the_manual_has_every_public_name_and_flag():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text("utf-8") for page in MANUAL)))
    names = [*bitwright.__all__, *boost.__all__, *flags_of(typer.main.get_command(cli.app))]
    assert [name for name in names if name not in words] == []


def test_the_manual_has_every_metric_kernel_and_target():
    metrics = (ROOT / "docs/reference/metrics.md").read_text("utf-8")
    assert [name for name in METRICS if f"`{name}`" not in metrics] == []
    search = (ROOT / "docs/reference/quantizing.md").read_text("utf-8")
    assert [kernel.name for kernel in KERNELS if f"| `{kernel.name}` |" not in search] == []
    assert [target.name for target in TARGETS if f"`--target {target.name}`" not in search] == []


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert [x for x in paths if not ((ROOT / "src/bitwright" / x).exists() or (ROOT / x).exists())] == []
