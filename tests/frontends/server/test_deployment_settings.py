"""A deployment's settings, snapshots and startup models, without a server."""

import json
import random

import pytest

from loadbay.frontends.server.deployment.properties import Flags, Settings, resolve
from loadbay.frontends.server.deployment.registration import Tuning
from loadbay.frontends.server.deployment.snapshots import write_snapshot
from loadbay.frontends.server.deployment.startup import missing_from_snapshot, startup_models
from tests.support.deployments import write_mar

HANDLER = "def handle(rows, context): ..."


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def errors(**properties):
    problems = Settings({"model_store": ".", **properties}).problems()
    return [one.message for one in problems if one.severity == "error"]


def test_variables_beat_flags_and_flags_beat_the_file(tmp_path):
    file = tmp_path / "config.properties"
    variables = {"TS_MODEL_STORE": "variable", "TS_ALLOWED_URLS": ".*", "TS_TOKEN_EXPIRATION_TIME_MIN": "5"}
    file.write_bytes(b"\xef\xbb\xbfmodel_store=file\r\n")
    assert resolve(Flags(), variables).text("model_store") == "file"
    assert resolve(Flags(model_store="flag"), variables).text("model_store") == "flag"
    file.write_text("enable_envvars_config=TRUE")
    settings = resolve(Flags(model_store="flag"), variables)
    assert [settings.text(key) for key in ("model_store", "token_expiration_min", "allowed_urls")] == [
        "variable",
        "5",
        "",
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cpu_launcher_enable", "true"),
        ("job_queue_size", "many"),
        ("inference_address", "localhost:80"),
        ("models", "[]"),
        ("model_snapshot", '{"models": {"a": {"1": {}}}}'),
        ("allowed_urls", "("),
        ("load_models", "$$NOT_SET_ANYWHERE$$"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(key, value):
    [message] = errors(**{key: value})
    assert f"`{key}`" in message


def test_a_setting_that_has_no_effect_is_not_refused():
    assert not errors(cpu_launcher_enable="false", keystore="unused.p12", vmargs="-Xmx1g", own_key="1")
    assert errors(keystore="used.p12", inference_address="https://127.0.0.1:8443")


def test_the_newest_snapshot_gives_back_any_properties(tmp_path):
    chance = random.Random(23)
    for _ in range(50):
        value = "".join(chance.choices('a =:#!\\\n\r\té€{}"', k=20))
        write_snapshot(tmp_path / "logs", "snapshot", {"own": f"<{value}>"}, {})
        assert resolve(Flags(), {}).properties["own"] == f"<{value}>"
    assert "own" not in resolve(Flags(no_config_snapshots=True), {}).properties


def test_startup_models_get_their_settings_by_torchserves_rules(tmp_path):
    write_mar(tmp_path / "a1.mar", HANDLER, name="a")
    write_mar(
        tmp_path / "a2.mar",
        HANDLER,
        name="a",
        version="2.0",
        config="minWorkers: 3\nmaxWorkers: 4\nbatchSize: 5",
    )
    block = {"minWorkers": 2, "maxWorkers": 2, "batchSize": 8, "maxBatchDelay": 7, "responseTimeout": 30}
    properties = {
        "model_store": ".",
        "load_models": "a1.mar,a2.mar,b=a1.mar,absent.mar,https://models.example/c.mar",
        "models": json.dumps({"a": {"1.0": block, "2.0": block}}),
        "default_workers_per_model": "6",
    }
    models, left_out = startup_models(Settings(properties))
    assert [(one.name, one.version, one.is_default, one.tuning) for one in models] == [
        ("a", "1.0", True, Tuning(2, 2, 8, 7, 30, 120)),
        ("a", "2.0", False, Tuning(3, 4, 5, 7, 120, 120)),
        ("b", "1.0", True, Tuning(6, 6, 1, 100, 120, 120)),
    ]
    assert list(left_out) == ["absent.mar", "https://models.example/c.mar"]


def test_a_snapshot_whose_archive_is_gone_stops_the_start(tmp_path):
    state = {"marName": "gone.mar", "minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 1}
    write_snapshot(tmp_path / "logs", "shutdown", {"model_store": "."}, {"gone": {"1.0": state}})
    [failure] = missing_from_snapshot(resolve(Flags(), {}))
    assert "gone.mar" in failure.message
