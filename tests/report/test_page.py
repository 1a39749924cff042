"""The page, in a real browser."""

import os
import shutil

import pytest

from tests.helpers import GiB
from tests.report.snapshots import as_torch_writes, book_at, recording_ledger, train

MARKUP = "<img src=x onerror=\"document.title='run'\"></td></title>&amp;"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in [*flags.split(), "window-size=1100,900", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def find(browser, selector):
    return browser.find_element("css selector", selector)


def test_the_chart_is_to_scale(browser, replay, tmp_path):
    ledger = recording_ledger()
    _held = train(ledger, 2 * GiB)
    report = replay.json(as_torch_writes(ledger), "--card", "rtx4090", "--html", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert find(browser, "h1").text.startswith("Does not fit on rtx4090: ")
    assert "optimizer state 8.00 GiB" in find(browser, "#split").text
    parameters, reserved = (find(browser, f"path.{kind}").rect for kind in ("parameters", "fragmentation"))
    per_byte, floor = reserved["height"] / report["peak_reserved"], reserved["y"] + reserved["height"]
    assert reserved["height"] > 200 and reserved["width"] > 800
    assert parameters["height"] == pytest.approx(4 * GiB * per_byte, abs=2)
    for selector, nbytes in [(".capacity", report["capacity"]), (".peak", 28 * GiB)]:
        box = find(browser, selector).rect
        assert floor - box["y"] - box["height"] / 2 == pytest.approx(nbytes * per_byte, abs=2)
    colours = {path.value_of_css_property("fill") for path in browser.find_elements("css selector", "path")}
    assert len(colours) == len(browser.find_elements("css selector", "#legend li")) == 6
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_names_stay_text(browser, replay, tmp_path):
    ledger = recording_ledger()
    _held = book_at(ledger, GiB, (f"/home/{MARKUP}.py", MARKUP))
    replay.path = tmp_path / "<b>.pickle"
    replay.json(as_torch_writes(ledger), "--html", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert f"/home/{MARKUP}.py:1 in {MARKUP}" in find(browser, "#lines").text
    assert (browser.title, find(browser, "#title").text) == ("vgpu: <b>.pickle", "<b>.pickle")
    assert browser.find_elements("css selector", "img, b, script") == []
