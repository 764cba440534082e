"""The live page and the report, in a real browser."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from lightning_flodl.rank import gauges
from lightning_flodl.views.record import read_rows
from tests.faults.runs import Run
from tests.faults.test_going_on import kill

MARKUP = "<img src=x>&\"'"


# The tests share one browser, so they run in one worker.
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    chromium.get("about:blank")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (
        *flags.split(),
        "disable-sync",
        "no-proxy-server",
        f"user-data-dir={tmp_path_factory.mktemp('profile')}",
    ):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def shown(browser):
    return browser.execute_script(
        "const all = (selector) => [...document.querySelectorAll(selector)];"
        "const drawn = (selector) => all(selector).filter(each => each.getBBox().width);"
        "return {text: document.body.innerText, bars: drawn('.whole path').map(each => each.classList[0]),"
        " charts: all('.charts h3').map(each => each.firstChild.data.trim()), deaths: all('.whole .death').length,"
        " injected: all('img, script').length, width: innerWidth, needs: document.documentElement.scrollWidth,"
        " fetched: performance.getEntriesByType('resource').filter(e => !e.name.endsWith('favicon.ico')).length}"
    )


def on_a_phone(browser):
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.refresh()
    page = shown(browser)
    assert page["width"] == page["needs"] == phone["width"]
    return page


def test_status_the_live_page_the_table_and_the_report(browser, processes):
    run = Run(processes, hold=True, samples=480, faults=[kill("step", 2, 12)])
    launcher = run.launch(2, "--min-ranks", 3, "--set", "pacing.max_window=50")
    browser.get(run.link)
    awaited = "waiting for 1 more rank(s), to have --min-ranks 3"
    launcher.says(f"flodl: {awaited}; the run gives up in")
    launcher.until(lambda: awaited in shown(browser)["text"], "the page to say whom the run waits for")
    assert "Training has not begun" in shown(browser)["text"]
    processes.cli("join", run.address, "--name", MARKUP, "--devices", 1, *run.script)

    def shows_the_pace_after_the_death():
        page = shown(browser)
        return page["deaths"] and "times the fastest" in page["text"] and page

    live = launcher.until(shows_the_pace_after_the_death, "the page to show the death and the new pace by itself")
    status = processes.cli("status", run.address).succeeds()
    browser.get(f"http://{run.address}/")
    assert shown(browser)["text"].startswith("training\n") and "is lost" not in browser.page_source
    browser.get("about:blank")  # Chromium keeps reloading a page whose server has gone, even over a later `get`.
    run.let_go()
    output = launcher.succeeds()
    folder = run.folder / "run"
    line = f"El Che: mode cpu_cadence, 3 ranks on 2 hosts, run folder {folder}, --set pacing.max_window=50\n"
    assert output.count("El Che: mode") == output.count(line) == 1
    processes.cli("report", "run").succeeds()
    browser.get((folder / "report.html").as_uri())
    report, phone = shown(browser), on_a_phone(browser)
    for text in (status, output, live["text"], report["text"], phone["text"]):
        assert text.count(f"{gauges.read(torch.device('cpu')).name} (cpu)") >= 2 and "auto" not in text.split()
        assert re.search(r"\d of [\d.]+ GiB", text) and re.search(r"\d times the fastest rank alone", text)
        assert re.search(r"taken, (about .*|none) left", text) and re.search(r"loss\s+[\d.e-]+ in training", text)
        assert re.search(rf"lost host\s+{re.escape(MARKUP)}, after [\d.]+ s: rank 2 on", text)
    for page in (live, report, phone):
        assert f"rank 2 on {MARKUP} is lost" in page["text"] and "compute" in page["bars"]
        assert (page["deaths"], page["injected"], page["fetched"]) == (1, 0, 0) and "Training loss" in page["charts"]


def test_a_window_shows_how_far_each_rank_has_come(browser, processes):
    """Rank 1 is held in a step of the first window, so the window cannot end before the page has been read."""
    run = Run(processes, samples=480, faults=[{"at": "step", "rank": 1, "step": 5, "do": "wait"}])
    launcher = run.launch(2, "--set", "pacing.window=20", "--set", "pacing.ratios=[1, 1]")
    browser.get(run.link)
    launcher.until(lambda: "25 of 40 steps taken" in shown(browser)["text"], "the page to show the steps by itself")
    texts = (shown(browser)["text"], on_a_phone(browser)["text"], processes.cli("status", run.address).succeeds())
    browser.get("about:blank")
    run.let_go()
    launcher.succeeds()
    assert all(re.findall(r"\d+ of \d+\b(?!\.| steps)", text) == ["20 of 20", "5 of 20"] for text in texts)


def test_a_script_of_several_calls_that_dies_in_a_first_window(browser, processes):
    output = processes.python(Path(__file__).with_name("calls.py")).fails("the <b>cause")
    assert output.count("El Che: mode cpu_cadence, 2 ranks on 1 host, run folder") == 1
    assert re.search(r"spent on .*validation \d+%", output) and re.search(r"spent on .*checkpoint \d+%", output)
    assert "ValueError: the <b>cause" in processes.cli("report", "run").succeeds()
    browser.get((processes.folder / "run" / "report.html").as_uri())
    page = on_a_phone(browser)
    assert re.findall(r"\d\. (\w+) (finished|did not)", page["text"]) == [
        *((call, "finished") for call in ("validate", "fit", "test", "predict")),
        ("fit", "did not"),
    ]
    assert {"start", "compute", "evaluation", "checkpoint"} <= set(page["bars"])
    assert "Validation: val_loss" in page["charts"] and "ValueError: the <b>cause" in page["text"]
    rows = read_rows(processes.folder / "run" / "calls.jsonl")
    logged = [float(value) for value in re.findall(r"validated: (\S+)", output)]
    assert len(logged) == 3
    assert [row["values"]["val_loss"] for row in rows if "val_loss" in row.get("values", ())] == logged
    assert [row["every"] for row in rows if row["kind"] == "will_validate"] == [16]
    costs = [row for row in rows if row["kind"] == "validation_cost" and row["member"] == 1]
    assert [(row["timed"], row["batches"], row["is_shared"]) for row in costs] == [(1, 16, True), (7, 16, True)]
    assert all(row["seconds"] >= 0.02 for row in costs)  # That is how long a batch sleeps.
    windows = read_rows(processes.folder / "run" / "windows.jsonl")
    assert [row["done"] for row in windows if row["ends"] == "epoch"] == [0.5, 1.0]
    assert {round(row["deadline"] / 3600) for row in windows} == {24}
