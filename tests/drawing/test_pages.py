"""The pages as a browser shows them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import sync_playwright

import impute_dask as imp
from tests import servers
from tests.support import needs_outside_data, real_table, write

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
NAME = '<img src=x onerror="alert(1)">'
VALUE = "</svg><script>alert(2)</script>"

BADLY_PLACED = """() => [...document.querySelectorAll('svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const labels = [...svg.querySelectorAll('text')]
        .map(t => [t.textContent, t.getBoundingClientRect()]);
    const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]);
    return labels.flatMap(([text, a], i) => [
        ...labels.slice(0, i)
            .filter(([, b]) => shared(a, b, 'left', 'right') > 0)
            .filter(([, b]) => shared(a, b, 'top', 'bottom') > 0)
            .map(([other]) => `${text} overlaps ${other}`),
        ...(shared(a, frame, 'left', 'right') < a.width - 1 ||
            shared(a, frame, 'top', 'bottom') < a.height - 1 ? [`${text} is cut off`] : []),
    ]);
})"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=servers.find_program("chromium"), args=FLAGS
        )


@pytest.fixture
def shown(browser, tmp_path):
    """Opens a page, checks what holds for all pages, and gives its text."""
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "shown.html"
    page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: problems.append(str(what)))

    def show(html):
        path.write_text(html if html.startswith("<!") else f'<meta charset="utf-8">{html}', "utf-8")
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.locator("svg text").count() > 0
        assert page.evaluate(BADLY_PLACED) == []
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert problems == []
        return page.inner_text("body")

    yield show
    page.close()


@needs_outside_data
@pytest.mark.parametrize("name", ["nhefs", "yrbss"])
def test_real_tables(shown, tmp_path, name):
    assert "Little's test on" in shown(imp.profile(real_table(name)).html())
    text = shown(
        Path(imp.run(real_table(name), tmp_path / "out", method="mice").report).read_text()
    )
    for title in (
        "Fills by column",
        "Observed and filled",
        "Variance and",
        "Held-out",
        "Convergence",
    ):
        assert title in text


def test_markup_stays_text_and_long_names_fit(shown, tmp_path):
    rng, source = np.random.default_rng(0), tmp_path / "<script>in"
    for part in range(110):
        x = rng.normal(size=8)
        columns = {NAME: x * 1e9, "W" * 90: x + rng.normal(size=8), "欠損値の列" * 9: x**2 * 1e-7}
        columns["label"] = rng.choice([VALUE, "{x}&amp;", "N/A"], 8)
        incomplete = {name: pa.array(v, mask=rng.random(8) < 0.2) for name, v in columns.items()}
        write(source / f"site=<img src=y>{part}" / "0.parquet", incomplete)

    profile = imp.profile(source, target="label")
    result = imp.run(source, tmp_path / "out", method="mice")
    for html in (
        profile.html(),
        profile._repr_html_(),
        Path(result.report).read_text(),
        result._repr_html_(),
    ):
        text = shown(html)
        assert NAME in text
        assert "{x}&amp;" in text
        assert "by partition" in text

    assert NAME in shown(imp.evaluate(source, ["mean", "median"])._repr_html_())
    several = imp.run(source, tmp_path / "draws", method="mice", imputations=2)
    assert "mean of the fills" in shown(Path(several[1].report).read_text())
    assert "imputation-1/report.html" in shown(several._repr_html_())


def test_an_incremental_run_with_a_hold_and_a_trend(shown, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    for day, gaps in enumerate([2, 3, 40, 5]):
        values = pa.array(np.arange(40.0), mask=np.arange(40) < gaps)
        write(source / f"day=<img src=y>{day}" / "0.parquet", {NAME: values, "W" * 90: values})
        with suppress(imp.CheckError):
            imp.run(source, output, method="mean", incremental=True)
    idle = imp.run(source, output, incremental=True)
    for html in (Path(idle.report).read_text(), idle._repr_html_()):
        text = shown(html)
        assert "--accept 'day=<img src=y>2'" in text
        assert "Missing share over the runs" in text
