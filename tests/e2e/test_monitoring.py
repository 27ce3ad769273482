"""The status page in Chromium and the metrics port, with two real workers. The tests share them, in order."""

import json
import re
from pathlib import Path

import psutil
import pytest
from selenium.webdriver.common.by import By

from tests.support.archives import Archive, eventually
from tests.support.prometheus import PROMETHEUS, scrape, value
from tests.support.torchserve import serve

ROOT = Path(__file__).parents[2]
MARKUP = "</p><script>document.title='ran'</script><img src=x> `<i>code</i>` &amp; {{ 6 * 7 }}"
CLASSES = f"""
    class Gated(Model):
        def load(self):
            while not os.path.exists(self.options["gate"]):
                time.sleep(0.05)

    class Rude(Model):
        def load(self):
            raise ValueError({MARKUP!r} + "\\n[METRICS]forged.Count:1|#a:b|#type:GAUGE|#hostname:h,1")

    class Pid(Model):
        def inference(self, inputs):
            time.sleep(0.03)
            return [os.getpid()] * len(inputs)
"""
ODD_NAME = "<b>a,b:c|d</b>"
CROWD = 200


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("monitoring")


@pytest.fixture(scope="module")
def server(home):
    archive = Archive(home / "archive")
    archive.classes(CLASSES)
    for name in ("double", "lazy0", "lazy1"):
        archive.scaler(f"{name}.pt", width=32)
    archive.truncated("cut.pt")
    crowd = "".join(f"  crowd{n}: {{path: lazy{n % 2}.pt, load: lazy}}\n" for n in range(CROWD))
    archive.config(
        "minWorkers: 2\nmaxWorkers: 2\nloadbay: {memory_budget: 10KiB}\nmodels:\n"
        "  double: {path: double.pt}\n"
        "  cut: {path: cut.pt, required: false}\n"
        f"  '{ODD_NAME}': {{path: double.pt, required: false}}\n"
        "  either: {split: {double: 1, pid: 1}}\n"
        "  pid: {class: 'mine:Pid'}\n"
        "  rude: {class: 'mine:Rude', required: false}\n"
        f"  gated: {{class: 'mine:Gated', options: {{gate: '{home}/gate'}}}}\n{crowd}"
    )
    with serve(archive.folder, home, properties=PROMETHEUS) as running:
        running.wait(lambda report: len(report["workers"]) == 2)
        yield running


@pytest.fixture(scope="module")
def loaded(server, home):
    (home / "gate").touch()
    server.wait_until_loaded()
    return server


def text(browser, selector):
    script = "return document.querySelector(arguments[0])?.textContent ?? ''"
    return " ".join(browser.execute_script(script, selector).split())


def cell(browser, model, label):
    return text(browser, f"[data-model='{model}'] [data-label='{label}']")


def test_page_and_metrics_follow_a_load_that_ends_in_the_background(server, browser, home):
    browser.get(f"{server.base}/_ui")
    assert text(browser, "[data-model=gated] .state") == "loading"
    eventually(lambda: value(server, "model_state", model="gated", state="loading") == 1)

    (home / "gate").touch()
    eventually(lambda: text(browser, "#state") == "degraded")
    assert text(browser, "[data-model=gated] .state") == "ready"
    assert len(browser.find_elements(By.CSS_SELECTOR, "[data-model=double] .timeline rect")) == 2


def test_gauges_agree_with_the_report(loaded):
    report = loaded.wait()
    expected = {(name, entry["state"]) for name, entry in report["models"].items() if name != ODD_NAME}
    expected.add(("%3Cb%3Ea%2Cb%3Ac%7Cd%3C/b%3E", "failed"))

    def states():
        samples = (s for s in scrape(loaded) if s.name == "loadbay_model_state" and s.value)
        return {(s.labels["model"], s.labels["state"]) for s in samples}

    eventually(lambda: states() == expected)
    assert value(loaded, "model_bytes", model="double", archive="zoo/1.0") == 32 * 32 * 4
    assert value(loaded, "model_load_seconds", model="double") == report["models"]["double"]["load_seconds"]
    assert (value(loaded, "workers"), value(loaded, "ready")) == (2, 1)


def test_each_workers_failure_is_counted_and_is_one_json_line(loaded):
    eventually(lambda: value(loaded, "load_failures_total", model="rude", kind="unknown") == 2)
    assert value(loaded, "load_failures_total", model="cut", kind="artifact_corrupt") == 2
    logged = [json.loads(line) for line in re.findall(r"MODEL_LOG - loadbay: failure (.*)", loaded.log())]
    for name in ("cut", "rude", ODD_NAME):
        assert logged.count(loaded.wait()["models"][name]["failures"][0]) == 2
    assert "result=[METRICS]forged" not in loaded.log()


def test_requests_are_summed_over_workers_and_unknown_names_make_no_series(loaded):
    assert len({loaded.post("pid", json=1).text for _ in range(10)}) == 2
    for number in range(5):
        assert loaded.post("", json=1, headers={"X-Model": f"nobody,{number}:x"}).status_code == 404
    assert loaded.post("cut", json=1).status_code == 503
    assert loaded.post("double", json="words").status_code == 400

    expected = {("pid", "200"): 10, ("_none", "404"): 5, ("cut", "503"): 1, ("double", "400"): 1}

    def counted():
        samples = (s for s in scrape(loaded) if s.name == "loadbay_requests_total")
        return {(s.labels["model"], s.labels["status"]): s.value for s in samples}

    eventually(lambda: counted() == expected and value(loaded, "request_seconds_count", model="pid") == 10)
    buckets = [value(loaded, "request_seconds_bucket", model="pid", le=le) for le in ("0.025", "+Inf")]
    assert buckets == [0, 10]
    assert value(loaded, "request_seconds_sum", model="pid") >= 0.3


def test_page_shows_all_workers_requests_and_the_budget(loaded, browser):
    for _ in range(6):
        assert loaded.post("double", json=[[1] * 32]).ok
    eventually(lambda: value(loaded, "request_seconds_count", model="double") == 6)
    browser.get(f"{loaded.base}/_ui")
    assert int(cell(browser, "double", "Requests")) - int(cell(browser, "double", "Errors") or 0) == 6
    assert re.fullmatch(r"[\d.]+ m?s", cell(browser, "double", "Median"))
    assert text(browser, "#memory .figure") == "4.0 KiB of 10.0 KiB budget"
    bar, used = (browser.find_element(By.CSS_SELECTOR, f"#memory {tag}").rect for tag in ("svg", "rect"))
    assert used["width"] / bar["width"] == pytest.approx(0.4, abs=0.01)


def test_markup_stays_text_and_the_page_asks_for_nothing_else(loaded, browser):
    browser.get_log("browser")
    browser.get(f"{loaded.base}/_ui")
    failures = text(browser, "#failures")
    assert MARKUP in failures
    assert f"Fix {loaded.wait()['models']['cut']['failures'][0]['hint']}" in failures
    assert text(browser, f"[data-model='{ODD_NAME}'] th").startswith(ODD_NAME)
    assert not browser.find_elements(By.CSS_SELECTOR, "main script, img, i, table b")
    asked = browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
    assert set(asked) <= {f"{loaded.base}/_ui"}
    assert browser.get_log("browser") == []  # where the policy's refusals would be
    assert (
        loaded.get("_ui").headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha")
    )


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 880), ("dark", 340)])
def test_page_fits_the_window_in_its_colours_with_failed_models_first(loaded, browser, scheme, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.get(f"{loaded.base}/_ui")
    assert browser.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")
    background = browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color")
    assert (int(re.findall(r"\d+", background)[0]) > 128) == (scheme == "light")
    states = browser.execute_script(
        "return [...document.querySelectorAll('td .state')].map(e => e.textContent)"
    )
    assert states == ["failed"] * 3 + ["ready"] * 4 + ["idle"] * CROWD


def test_evictions_are_those_of_the_report(loaded):
    for name in ["crowd0"] * 4 + ["crowd1"] * 4:
        assert loaded.post(name, json=[[1] * 32]).ok
    evictions = loaded.wait()["models"]["crowd0"]["evictions"]
    assert evictions > 0
    eventually(lambda: value(loaded, "evictions_total", model="crowd0") == evictions)


def test_alert_rules_and_the_manual_name_what_the_server_exposes(loaded):
    exposed = {sample.name for sample in scrape(loaded)}
    assert set(re.findall(r"loadbay_\w+", (ROOT / "docs/monitoring.md").read_text())) == exposed
    rules = (ROOT / "configs/alerts.yaml").read_text()
    assert set(re.findall(r"loadbay_\w+", rules)) <= exposed
    assert set(re.findall(r"\$labels\.(\w+)", rules)) <= {name for s in scrape(loaded) for name in s.labels}


def test_counters_outlast_a_worker_and_gauges_follow_its_successor(loaded, home):
    answered = value(loaded, "request_seconds_count", model="double")
    (home / "gate").unlink()
    psutil.Process(loaded.wait()["workers"][0]["pid"]).kill()
    eventually(lambda: value(loaded, "workers") == 1)

    # No request reaches a worker from here on.
    eventually(lambda: value(loaded, "model_state", model="gated", state="loading") == 1)
    assert (value(loaded, "workers"), value(loaded, "ready")) == (2, 0)
    (home / "gate").touch()
    eventually(lambda: value(loaded, "model_state", model="gated", state="ready") == 1)
    eventually(lambda: value(loaded, "load_failures_total", model="cut", kind="artifact_corrupt") == 3)
    assert value(loaded, "request_seconds_count", model="double") == answered


@pytest.mark.long
def test_under_token_authorisation_a_saved_copy_shows_the_page(archive, browser, tmp_path):
    archive.scaler("double.pt")
    with serve(archive.folder, tmp_path, properties=PROMETHEUS, token_auth=True) as server:
        browser.get(f"{server.base}/_ui")
        assert '"code": 400, "type": "InvalidKeyException"' in text(browser, "body")
        (copy := tmp_path / "status.html").write_bytes(
            server.get("_ui", headers=server.authorization()).content
        )
        assert server.key() not in copy.read_text()
        eventually(lambda: value(server, "ready") == 1)
    browser.get_log("browser")
    browser.get(copy.as_uri())
    assert (text(browser, "[data-model=double] .state"), browser.get_log("browser")) == ("ready", [])
