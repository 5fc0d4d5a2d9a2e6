import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.orchestration.support import ODD
from tests.servers import find_program

pytestmark = pytest.mark.xdist_group("prefect")

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE = 120_000


@pytest.fixture
def page(prefect):
    """Signed in. The UI must ask no other host for anything."""
    chromium, outside = find_program("chromium"), []
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(PATIENCE)
        page.route(
            lambda url: not url.startswith(prefect.ui),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.goto(prefect.ui)
        page.locator("input[type=password]").fill(prefect.password)
        page.keyboard.press("Enter")
        expect(page.get_by_text("Logout")).to_be_visible()
        yield page
    assert outside == []


def test_a_user_finds_the_failed_night_and_releases_its_partition(prefect, nights, page):
    outage = nights[0][2]
    page.get_by_role("link", name="Runs", exact=True).click()
    page.locator(f"a[href*='{outage['id']}']", has_text=outage["name"]).first.click()
    expect(page.get_by_text("Found 400 rows in 2 files")).to_be_visible()
    page.get_by_role("tab", name="Task Runs").click()
    for stage in ("Discover", "Prepare", "Fill", "Check", "Publish"):
        expect(page.get_by_role("link", name=stage, exact=True)).to_be_visible()

    page.get_by_role("tab", name="Artifacts").click()
    for key in ("progress", "dask-dashboard", "report", "holds", "trend", "checks", "fills"):
        expect(page.get_by_text(f"out-{key}", exact=True)).to_be_visible()
    for kind, cell in (("checks", "day=5"), ("fills", ODD)):
        page.goto(f"{prefect.ui}/artifacts/artifact/{prefect.artifacts(outage)[kind]['id']}")
        expect(page.get_by_role("cell", name=cell, exact=True)).to_be_visible()

    page.goto(f"{prefect.ui}/artifacts/artifact/{prefect.artifacts(outage)['pictures']['id']}")
    expect(page.get_by_text(ODD).first).to_be_visible()
    expect(page.locator("a[href='http://127.0.0.1:9']")).to_have_count(0)
    assert page.locator("img[src^='data:image/svg']").first.evaluate("image => image.naturalWidth")

    for kind, said in (("report", "Held back: 'day=5'"), ("trend", "Missing share over the runs")):
        page.goto(f"{prefect.ui}/artifacts/artifact/{prefect.artifacts(outage)[kind]['id']}")
        expect(page.get_by_text(said).first).to_be_visible()
        page.locator("summary", has_text="Figures for 2 columns").click()
        expect(page.get_by_role("cell", name=ODD, exact=True).first).to_be_visible()
        expect(page.locator("a[href^='http://127.0.0.1:9'], img[src=x]")).to_have_count(0)
        assert page.get_by_alt_text("Missing share by run").evaluate("image => image.naturalWidth")

    page.goto(f"{prefect.ui}/deployments/deployment/{outage['deployment_id']}/run")
    expect(page.get_by_text("A partition to publish although it fails a check.")).to_be_visible()
    page.get_by_role("button", name="Add item").first.click()
    page.locator("textarea").nth(2).fill("day=5")
    with page.expect_response("**/create_flow_run") as submitted:
        page.get_by_role("button", name="Submit").click()
    run = submitted.value.json()
    assert prefect.ended(run)["state_type"] == "COMPLETED"
    manifest = json.loads((prefect.output / "manifest.json").read_text())
    assert (manifest["held"], [a["partition"] for a in manifest["accepted"]]) == ({}, ["day=5"])
