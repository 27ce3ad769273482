"""The status page in Chromium, under both frontends. The tests share one server, in order."""

import json
import os
import subprocess

import pytest
import requests
from selenium.webdriver.common.by import By

from tests.support import hf_models, llms, protocol_zoo
from tests.support.archives import Archive, eventually
from tests.support.own_server import serve_own
from tests.support.prometheus import PROMETHEUS, value

pytestmark = pytest.mark.long_under("torchserve")

MARKUP = "</span></td><script>document.title='ran'</script><img src=x onerror=alert(1)> &amp; {{ 6 * 7 }}"
HOSTILE_ID = "\"'><img src=x onerror=alert(1)></code>"
SHELL_NAME = "it's $(touch ran) `touch ran` {a,b}"
CLASSES = """
    class Rude(Model):
        def inference(self, inputs):
            raise RuntimeError(self.options["says"])
"""
WITH_SAMPLES = ["double", "pair", "mood", "colour", "either", "wide", "chat"]
KEY = "a-key-for-the-page-test"


@pytest.fixture(scope="module")
def server(frontend, tmp_path_factory):
    home = tmp_path_factory.mktemp("page")
    protocol_zoo.build(home / "zoo")
    archive = Archive(home / "zoo")
    archive.classes(CLASSES, "rude")
    llms.tiny(archive.folder / "chat")
    rude = f"{{class: 'rude:Rude', options: {{says: {json.dumps(MARKUP)}}}}}"
    models = {name: protocol_zoo.MODELS[name] for name in [*WITH_SAMPLES[:5], "same"]} | {
        "wide": "{path: same.pt, warmup: {shape: [1, 3, 32, 32]}}",
        "chat": "{path: chat, task: text-generation}",
        "rude": rude,
        "canary": rude,
        "release": "{split: {double: 50, canary: 50}, shadow: same}",
        json.dumps(SHELL_NAME): "{path: double.pt, required: false}",
        **{f"crowd{number}": "{path: double.pt, load: lazy}" for number in range(60)},
    }
    archive.config("minWorkers: 1\nmodels:\n" + "".join(f"  {name}: {one}\n" for name, one in models.items()))
    with frontend.serve(archive.folder, home, properties=PROMETHEUS) as running:
        running.wait_until_loaded()
        yield running


def text(browser, selector):
    script = "return document.querySelector(arguments[0])?.textContent ?? ''"
    return " ".join(browser.execute_script(script, selector).split())


def shown(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('[data-model]:not([hidden])')].map(e => e.dataset.model)"
    )


def command_of(browser, name):
    script = """
        const row = [...document.querySelectorAll('[data-model]')].find(e => e.dataset.model == arguments[0]);
        row.querySelector('details').open = true;
        return row.querySelector('pre')?.textContent;
    """
    return eventually(lambda: browser.execute_script(script, name))


def run(command, folder, **variables):
    """The status and the body that the command gets."""
    shell = ["sh", "-c", command + " -w '\\n%{http_code}'"]
    environment = {**os.environ, **variables}
    done = subprocess.run(shell, cwd=folder, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    body, _, status = done.stdout.rpartition("\n")
    return int(status), body


def test_token_counts_are_the_sums_of_the_answers_usage(server):
    asked = {"model": "chat", "max_tokens": 5, "temperature": 0}
    bodies = [{"prompt": "Hello"}, {"prompt": ["One", "And two"], "n": 2}]
    usages = [server.post("v1/completions", json=asked | body).json()["usage"] for body in bodies]
    streamed = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    streamed["stream_options"] = {"include_usage": True}
    events = server.post("v1/chat/completions", json=asked | streamed).text.split("data: ")
    usages.append(json.loads(events[-2])["usage"])
    assert usages[1]["prompt_tokens"] == len("OneAnd two")

    eventually(lambda: value(server, "time_to_first_token_seconds_count", model="chat") == 3)
    eventually(lambda: value(server, "request_seconds_count", model="chat") == 3)
    for metric, field in [("prompt", "prompt_tokens"), ("generated", "completion_tokens")]:
        assert value(server, f"{metric}_tokens_total", model="chat") == sum(one[field] for one in usages)
    assert value(server, "time_to_first_token_seconds_bucket", model="chat", le="+Inf") == 3
    waited = value(server, "time_to_first_token_seconds_sum", model="chat")
    assert 0 < waited < value(server, "request_seconds_sum", model="chat")


def test_the_commands_work(server, browser, tmp_path):
    browser.get(f"{server.base}/_ui")
    answers = {name: run(command_of(browser, name), tmp_path) for name in WITH_SAMPLES}
    assert {name: answer for name, answer in answers.items() if answer[0] != 200} == {}
    assert json.loads(answers["double"][1]) == [[2, 2]]
    assert json.loads(answers["wide"][1]) == [[[[1] * 32] * 32] * 3]
    assert "KEY" not in command_of(browser, "double")

    (tmp_path / "input.json").write_text("[7.5]")
    assert run(command_of(browser, "same"), tmp_path) == (200, "[7.5]")
    assert run(command_of(browser, SHELL_NAME), tmp_path)[0] in (404, 503)
    assert not (tmp_path / "ran").exists()


def test_an_error_and_its_request_id_come_first_and_stay_text(server, browser):
    browser.get(f"{server.base}/_ui")
    browser.get_log("browser")
    assert server.post("rude", json=[1], headers={"X-Request-ID": HOSTILE_ID}).status_code == 500
    eventually(lambda: text(browser, "[data-model=rude] .id"))
    for _ in ("as refreshed", "as loaded"):
        for place in ("[data-model=rude] .last-error", "#failures [data-key='error rude']"):
            assert MARKUP in text(browser, place)
            assert text(browser, f"{place} .id") == HOSTILE_ID
        assert shown(browser)[:2] == [SHELL_NAME, "rude"]
        assert not browser.find_elements(By.CSS_SELECTOR, "main script, img")
        assert browser.get_log("browser") == []  # where the policy's refusals would be
        browser.refresh()


def test_a_split_shows_its_withdrawn_member_and_its_shadow(server, browser):
    statuses = [server.post("release", json=[[1, 2]]).status_code for _ in range(300)]
    eventually(lambda: value(server, "member_withdrawn", model="release", member="canary") == 1)
    assert value(server, "member_withdrawn", model="release", member="double") == 0
    assert value(server, "model_replicas", model="double") == 1
    browser.get(f"{server.base}/_ui")
    card = text(browser, "[data-key='withdrawn release canary']")
    failed = statuses.count(500)
    assert f"failed {failed} of {failed} requests" in card and MARKUP in card
    cards = [one.get_attribute("data-key") for one in browser.find_elements(By.TAG_NAME, "article")]
    assert {"failure release", "error release", "error canary"}.isdisjoint(cards)  # It is told once.
    assert text(browser, "[data-model=release] .member").startswith("Member 100% to double")
    assert text(browser, "[data-model=release] .member.error").endswith(
        f"{failed} requests · {failed} errors"
    )
    assert text(browser, "[data-model=release] .shadow").startswith("Shadow same")
    assert browser.find_elements(By.CSS_SELECTOR, "[data-model=canary] .plot .failed")


def test_a_refresh_keeps_the_filter_the_scroll_position_and_what_is_open(server, browser):
    browser.get(f"{server.base}/_ui")
    browser.find_element(By.ID, "filter").send_keys("CROWD")
    assert shown(browser) == [f"crowd{number}" for number in range(60)]
    command = command_of(browser, "crowd30")
    row = "document.querySelector('[data-model=crowd30]')"
    browser.execute_script(f"{row}.scrollIntoView({{block: 'center'}})")
    browser.execute_async_script("setTimeout(arguments[0], 200)")  # Rows are laid out once in sight.
    top = browser.execute_script(f"return {row}.getBoundingClientRect().top")

    assert server.post("crowd59", json=[[1, 2]]).ok
    eventually(lambda: text(browser, "[data-model=crowd59] [data-label=Requests]") == "1")
    assert len(browser.find_elements(By.CSS_SELECTOR, "[data-model=crowd59] .plot")) == 2
    assert (shown(browser)[0], text(browser, "#matches")) == ("crowd59", "60 of 72 models")
    assert browser.switch_to.active_element.get_property("value") == "CROWD"
    assert browser.execute_script(f"return {row}.getBoundingClientRect().top") == pytest.approx(top, abs=2)
    assert text(browser, "[data-model=crowd30] [open] pre") == " ".join(command.split())


@pytest.mark.long
def test_with_a_key_the_page_refreshes_until_the_server_stops(archive, browser, tmp_path):
    archive.scaler("double.pt")
    archive.config("models: {double: {path: double.pt, warmup: {shape: [1, 2]}}}")
    with serve_own(archive.folder, tmp_path, key=KEY) as server:
        browser.get(server.inference.replace("//", f"//anyone:{KEY}@") + "/_ui")
        command = command_of(browser, "double")
        assert f"'{server.inference}/predictions/double'" in command and KEY not in browser.page_source
        assert run(command, tmp_path, KEY=KEY) == (200, "[[2.0,2.0]]")
        eventually(lambda: text(browser, "[data-model=double] [data-label=Requests]") == "1")
        assert not browser.find_element(By.ID, "lost").is_displayed()

        page = requests.get(f"{server.inference}/_ui", headers=server.authorization(), timeout=30)
    eventually(browser.find_element(By.ID, "lost").is_displayed)
    assert text(browser, "#lost").endswith(f"This is how it was at {text(browser, 'header time')}.")

    (saved := tmp_path / "status.html").write_bytes(page.content)
    browser.get(saved.as_uri())
    assert "\"$BASE\"/'double'" in command_of(browser, "double")


@pytest.mark.long
def test_the_commands_of_hugging_faces_tasks_work(archive, browser, tmp_path):
    builders = {
        "text-embedding": hf_models.bert,
        "text-ranking": lambda to: hf_models.bert(to, "ForSequenceClassification", num_labels=1),
        "token-classification": lambda to: hf_models.bert(to, "ForTokenClassification"),
        "fill-mask": lambda to: hf_models.bert(to, "ForMaskedLM"),
        "object-detection": hf_models.yolos,
        "zero-shot-image-classification": hf_models.clip,
        "keypoint-matching": hf_models.superglue,
        "document-question-answering": hf_models.layoutlm,
        "image-text-to-text": hf_models.llava,
        "decision": hf_models.decider,
        "zero-shot-audio-classification": hf_models.clap,
    }
    for task, build in builders.items():
        build(archive.folder / task)
    archive.config("models:\n" + "".join(f"  {task}: {{path: {task}, task: {task}}}\n" for task in builders))
    (tmp_path / "sound.wav").write_bytes(hf_models.SPEECH.read_bytes())
    with serve_own(archive.folder, tmp_path) as server:
        browser.get(f"{server.inference}/_ui")
        answers = {task: run(command_of(browser, task), tmp_path) for task in builders}
    assert {task: answer for task, answer in answers.items() if answer[0] != 200} == {}
