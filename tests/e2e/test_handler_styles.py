"""Handlers that would clash in one process answer under loadbay as they do under stock TorchServe."""

import io
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from PIL import Image

from tests.support.archives import Archive, eventually
from tests.support.clashing_handlers import COMPARED, SIDES, write_archives
from tests.support.torchserve import TIMEOUT, serve, serve_archive

PROPERTIES = {
    "metrics_mode": "prometheus",
    "model_metrics_auto_detect": "true",
    "limit_max_image_pixels": "false",
    "enable_model_api": "true",
}
STYLES = [pytest.param(pair, style, id=style.name) for pair, styles in COMPARED.items() for style in styles]


class Deployment:
    def __init__(self, server, base):
        self.server, self._base = server, base

    def post(self, model, **options):
        return requests.post(f"{self._base}/{model}", timeout=TIMEOUT, **options)

    def ask(self, model, style, body=b"x"):
        return self.post(model, data=body, headers={"X-Style": style})

    def metrics(self):
        return requests.get(f"{self.server.metrics}/metrics", timeout=TIMEOUT).text


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("styles")


@pytest.fixture(scope="module")
def archives(home):
    return write_archives(home / "team/model_store")


@pytest.fixture(scope="module")
def stock(home, archives):
    first, *others = archives
    with serve_archive(first, home, first.stem, properties=PROPERTIES, wait=False) as server:

        def register(archive):
            query = {"url": archive.name, "initial_workers": 1, "synchronous": "true"}
            requests.post(f"{server.management}/models", params=query, timeout=TIMEOUT).raise_for_status()

        eventually(lambda: "Metrics API bind to" in server.log(), TIMEOUT)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(register, others))
        yield Deployment(server, f"{server.inference}/predictions")


@pytest.fixture(scope="module")
def ours(home, archives):
    team = Archive(home / "team")
    subprocess.run(["loadbay", "init", *archives], cwd=team.folder, check=True)
    colours = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    torch.jit.trace(colours, torch.zeros(1, 3, 8, 8)).save(str(team.folder / "colours.pt"))
    built_in = "  colours: {path: colours.pt, task: image-classification}\n"
    team.config((team.folder / "model-config.yaml").read_text() + built_in)
    with serve(team.folder, home, properties=PROPERTIES) as server:
        report = server.wait_until_loaded()
        assert report["state"] == "ready", report
        yield Deployment(server, server.base)


def seen(reply, names_cause=False):
    """What a client can tell of a reply."""
    if names_cause and not reply.ok:
        return (reply.status_code,)
    return reply.status_code, reply.headers.get("Content-Type"), reply.headers.get("X-Own"), reply.content


@pytest.mark.parametrize(("pair", "style"), STYLES)
def test_a_style_answers_as_under_stock_torchserve(stock, ours, pair, style):
    def replies(deployment):
        return [seen(deployment.ask(f"{pair}-{side}", style.name), style.names_cause) for side in SIDES]

    before = replies(stock)
    assert tuple(reply[0] for reply in before) == style.statuses
    if style.statuses == (200, 200):
        assert before[0] != before[1], "these two would not show a clash"
    assert replies(ours) == before


def test_base_handlers_each_fill_their_own_model_file(stock, ours):
    def replies(deployment):
        return [deployment.post(f"eager-{side}", json=[1.0, 2.0]) for side in SIDES]

    before = replies(stock)
    assert [reply.json() for reply in before] == [[15, 25], [16, 26]]
    assert [seen(reply) for reply in replies(ours)] == [seen(reply) for reply in before]


def test_seeded_answers_hold_under_concurrent_traffic(stock, ours):
    sent = [(f"libraries-{side}", "seeds", b"x" * length) for length in range(2, 42, 2) for side in SIDES]

    def replies(deployment):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda one: seen(deployment.ask(*one)), sent))

    before = replies(stock)
    assert len(set(before)) == len(sent)
    assert replies(ours) == before


def test_handlers_that_set_no_seed_draw_different_numbers(stock, ours):
    for deployment in (stock, ours):
        first, second = (deployment.ask(f"replies-{side}", "unseeded").json() for side in SIDES)
        assert [one == other for one, other in zip(first, second, strict=True)] == [False] * 3


def test_a_batch_that_fails_is_not_run_again(stock, ours, tmp_path):
    def outcome(deployment):
        gate = tmp_path / "gate"
        with ThreadPoolExecutor() as pool:
            held = pool.submit(deployment.ask, "replies-first", "gate", str(gate).encode())
            eventually(gate.exists)
            batch = [
                pool.submit(deployment.ask, "replies-first", "ledger", one) for one in (b"paid", b"refused")
            ]
            time.sleep(1.5)  # Neither server tells when a request has joined its queue.
            gate.unlink()
            statuses = [one.result().status_code for one in (held, *batch)]
        return statuses, deployment.ask("replies-first", "ledger", b"read").json()

    assert outcome(ours) == outcome(stock) == ([200, 503, 503], ["paid", "refused", "read"])


def test_metrics_carry_the_handlers_own_name(stock, ours):
    def labels(deployment):
        wanted = r'^(Scoring|Scored|HandlerTime)\{(.*ModelName="(?:libraries|eager)-.*)\}'
        return sorted(re.findall(wanted, deployment.metrics(), re.MULTILINE))

    for deployment in (stock, ours):
        for side in SIDES:
            deployment.ask(f"libraries-{side}", "timer").raise_for_status()
            deployment.post(f"eager-{side}", json=[1.0, 2.0]).raise_for_status()
        eventually(lambda: len(labels(deployment)) >= 6, seconds=20)  # noqa: B023
    assert labels(ours) == labels(stock)


def test_a_built_in_task_is_untouched_by_the_handlers_settings(ours):
    jpeg = io.BytesIO()
    Image.linear_gradient("L").save(jpeg, "JPEG")
    assert ours.post("colours", data=jpeg.getvalue()).status_code == 200
    assert ours.post("colours", data=jpeg.getvalue()[:-300]).status_code == 400
    eventually(lambda: re.search(r'(?i)^loadbay\w*request.*"colours"', ours.metrics(), re.MULTILINE))


@pytest.mark.parametrize(("dying", "other"), [SIDES, SIDES[::-1]], ids=["exit", "segfault"])
def test_a_handler_that_dies_starts_afresh_and_its_neighbour_goes_on(stock, ours, dying, other):
    def outcome(deployment):
        def count(side):
            return deployment.ask(f"replies-{side}", "death")

        count(dying).raise_for_status()
        calls = count(other).json()
        died = deployment.ask(f"replies-{dying}", "death", b"die")
        return died.status_code, count(other).json() - calls, seen(count(dying))

    before = outcome(stock)
    assert (before[:2], before[2][-1]) == ((500, 1), b"1")
    assert outcome(ours) == before
