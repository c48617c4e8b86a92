"""Rendering of the HTML pages on desktop, on mobile and in print."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.support.browser import (
    DESKTOP_VIEWPORT,
    FIND_OVERFLOW_SCRIPT,
    PAPER_WIDTHS,
    PHONE_VIEWPORT,
    extract_pdf_text,
    open_browser_page,
    remove_whitespace,
)
from tests.support.commands import run_command, run_predict
from tests.support.exports import START, get_time, write_csvs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(train, small, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    flags = ["--model", train(small) / "model", "--dataset", small]
    run_command("report", *flags, "--split", "all", "--out", directory / "report.html", "--threshold", 0.125)
    run_command("explain", *flags, "--hour", 24, "--pages", 3, "--out", directory / "explanations")
    return directory


@pytest.fixture(scope="module")
def browser():
    with open_browser_page() as page:
        yield page


@pytest.fixture
def page(browser):
    browser.emulate_media(media="screen")
    browser.set_viewport_size(DESKTOP_VIEWPORT)
    return browser


@pytest.mark.parametrize("pattern", ["report.html", "explanations/index.html", "explanations/pages/*.html"])
def test_page_does_not_overflow_on_screen_or_in_print(page, output_directory, pattern):
    page.goto(next(output_directory.glob(pattern)).as_uri())
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert not page.evaluate(FIND_OVERFLOW_SCRIPT)
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    # A table's last cell is clipped first on overflow, and some tables are in collapsed sections.
    last_cells = page.locator("table tr:last-child td:last-child").all_text_contents()
    assert last_cells
    page.emulate_media(media="print")
    for paper_size, width in PAPER_WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 1000})
        assert not page.evaluate(FIND_OVERFLOW_SCRIPT)
        printed = extract_pdf_text(page, paper_size)
        assert [cell for cell in last_cells if remove_whitespace(cell) not in printed] == []


def test_report_shows_results_in_first_mobile_viewport(page, output_directory):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto((output_directory / "report.html").as_uri())
    assert page.get_by_text("for the null model").first.bounding_box()["y"] < PHONE_VIEWPORT["height"]
    summary_text = page.locator(".summary").inner_text()
    assert "synthetic data" in summary_text and "MIMIC" not in summary_text
    assert "In-hospital mortality, predicted 48 hours after ICU admission" in summary_text
    assert re.search(r"Compared with gradient boosting: [a-z ]+ in AUROC, Δ = \S+ \(95% CI ", summary_text)
    assert "Limitations" in summary_text and "Internal validation only" in summary_text
    assert page.locator(".icon-array").first.locator("i").count() == 100
    text = page.locator("body").text_content()
    assert "above 12.5%" in text and "suppressed for fewer than 20 patients" in text
    assert re.search(r"Δ = \S+ \(95% CI \S+ to \S+\)", text) and "O/E ratio" in text
    assert page.locator("h2").last.inner_text() == "Model card"


def test_index_and_next_links_are_sorted_by_descending_risk(page, output_directory):
    page.goto((output_directory / "explanations/index.html").as_uri())
    page.locator("table a").first.click()
    risks = [page.locator(".prediction").inner_text()]
    for _ in range(2):
        page.locator("a[rel=next]").click()
        risks.append(page.locator(".prediction").inner_text())
    top_logits = pd.read_parquet(output_directory / "explanations/stays.parquet").logit.nlargest(3)
    assert risks == [f"{risk:.1%}" for risk in 1 / (1 + np.exp(-top_logits))]
    assert not page.locator("a[rel=next]").count()
    page.get_by_text("All stays").click()
    assert page.locator("table a").count() == 3


def test_gcs_drop_is_attributed_at_hour_of_risk_increase(page, build, train, tmp_path):
    rng = np.random.default_rng(0)
    stays = pd.DataFrame({"stay_id": range(400), "patient_id": range(400), "admitted_at": START})
    stays = stays.assign(discharged_at=get_time(50), died_in_hospital=stays.stay_id % 2)
    drop_hour = np.where(stays.died_in_hospital, 6 + stays.stay_id % 30, 99)
    events = [
        stays[["stay_id"]].assign(time=get_time(hour), name=name, value=value)
        for hour in range(1, 49)
        for name, value in (("GCS", np.where(hour >= drop_hour, 3, 7)), ("Pulse", rng.integers(60, 99, 400)))
    ]
    dataset = build(write_csvs(tmp_path / "raw", {"stays": stays, "events": pd.concat(events)}))
    model = train(dataset, "--epochs", 8, "--tasks", "in-hospital-mortality") / "model"
    run_command("explain", "--model", model, "--dataset", dataset, "--stays", 15, "--out", tmp_path / "explanations")
    risk = run_predict(model, dataset, tmp_path / "rows.parquet").mortality[15]
    page.goto((tmp_path / "explanations/pages/stay-15.html").as_uri())
    change = page.locator(".changes > li", has_text="Hour 21:").inner_text().splitlines()
    assert change[0] == f"Hour 21: increase from {risk[20]:.1%} to {risk[21]:.1%}"
    assert change[1].startswith("GCS: 7 → 3")
    assert "48 values, 3 to 7" in page.locator("tr", has_text="GCS").inner_text()
