"""The live page and the report, in a real browser."""

import os
import shutil

import pytest

from tests.faults.runs import Run
from tests.faults.test_going_on import kill

MARKUP = "<img src=x>&\"'"


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (*flags.split(), "disable-sync", "no-proxy-server", f"user-data-dir={tmp_path / 'profile'}"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def shown(browser):
    return browser.execute_script(
        "const all = (selector) => [...document.querySelectorAll(selector)];"
        "return {text: document.body.innerText, bars: all('#timeline .compute').filter(b => b.getBBox().width).length,"
        " charts: all('polyline').length, deaths: all('#timeline .death').length, injected: all('img, script').length,"
        " fetched: performance.getEntriesByType('resource').filter(e => !e.name.endsWith('favicon.ico')).length}"
    )


def test_the_live_page_and_the_report(browser, processes):
    run = Run(processes, hold=True, samples=480, faults=[kill("step", 1, 12)])
    launcher = run.launch(1, "--min-ranks", 2)
    processes.cli("join", run.address, "--name", MARKUP, "--devices", 1, *run.script)
    browser.get(run.link)
    assert "No window has ended yet" in shown(browser)["text"]
    live = launcher.until(lambda: (page := shown(browser))["deaths"] and page, "the page to show the death by itself")
    browser.get(f"http://{run.address}/")
    assert shown(browser)["text"].startswith("training\n") and "is lost" not in browser.page_source
    run.let_go()
    launcher.succeeds()
    processes.cli("report", "run").succeeds()
    browser.get((run.folder / "run" / "report.html").as_uri())
    for page in (live, shown(browser)):
        assert f"rank 1 on {MARKUP} is lost" in page["text"] and page["bars"] > 2
        assert (page["charts"], page["deaths"], page["injected"], page["fetched"]) == (4, 1, 0, 0)
