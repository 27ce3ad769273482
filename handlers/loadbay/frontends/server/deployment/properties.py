"""A deployment's settings, from `torchserve`'s flags, a config file or a snapshot, and TS_* variables.

`startup.py` gives the models that these settings start with.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.frontends.server.deployment.metrics_config import metrics_problems
from loadbay.frontends.server.deployment.snapshots import newest_snapshot, read_snapshot
from loadbay.host.gpus import frontend_gpu_count
from loadbay.host.processors import cpu_count
from loadbay.host.properties import parse_properties

_ADDRESS = re.compile(r"(https?)://(\[[^]]+\]|[^:/]+)(?::(\d{1,5}))?/?|unix:(/.*)", re.IGNORECASE)
_UNSET_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")


class Address(NamedTuple):
    scheme: str
    """http, https or unix."""
    host: str
    """Or a socket's path."""
    port: int = 0


def _address(text: str, usual_ports: tuple[int, int] = (80, 443)) -> Address:
    found = _ADDRESS.fullmatch(text)
    if not found or int(found[3] or 0) > 65535:
        raise ValueError("it is not an address such as http://127.0.0.1:8080")
    if found[4]:
        return Address("unix", found[4])
    scheme = found[1].lower()
    usual = usual_ports[1] if scheme == "https" else usual_ports[0]
    return Address(scheme, found[2].strip("[]"), int(found[3] or usual))


def _whole(text: str) -> None:
    if not re.fullmatch(r"\+?[0-9]{1,10}", text):
        raise ValueError("it is not a whole number")


def _positive(text: str) -> None:
    _whole(text)
    if not int(text):
        raise ValueError("it must be at least 1")


def _minutes(text: str) -> None:
    if not (math.isfinite(float(text)) and 0 <= float(text) <= 1e9):
        raise ValueError("it is not a number of minutes up to 1,000,000,000")


def _patterns(text: str) -> None:
    for pattern in text.split(","):
        re.compile(pattern)


def _header(text: str) -> None:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("it holds a character that a header cannot")


def _models(text: str) -> None:
    models = json.loads(text)
    if not isinstance(models, dict) or not all(
        isinstance(versions, dict) and all(isinstance(one, dict) for one in versions.values())
        for versions in models.values()
    ):
        raise ValueError('it should have the form {"NAME": {"VERSION": {...}}}')


class Support(Enum):
    HONOURED = "honoured"
    JVM_ONLY = "passed over"
    REFUSED = "refused"
    """Unless it has its default value."""


@dataclass(frozen=True)
class Key:
    default: str = ""
    check: Callable[[str], object] = str
    """Raises `ValueError` or `re.error`."""
    support: Support = Support.HONOURED
    variable: str | None = ""
    """The variable that sets it, where that is not TS_ and its name. None if there is none."""
    advice: str = ""


def _refused(advice: str, default: str = "", variable: str | None = "") -> Key:
    return Key(default, support=Support.REFUSED, variable=variable, advice=advice)


_JVM, _JVM_IN_FILE = Key(support=Support.JVM_ONLY), Key(support=Support.JVM_ONLY, variable=None)
_CONNECTION_AGE = _refused("Remove it, or let a proxy end old connections.")

KEYS: Mapping[str, Key] = {
    "inference_address": Key("http://127.0.0.1:8080", _address),
    "management_address": Key("http://127.0.0.1:8081", _address),
    "metrics_address": Key("http://127.0.0.1:8082", _address),
    "grpc_inference_address": Key("127.0.0.1"),
    "grpc_management_address": Key("127.0.0.1"),
    "grpc_inference_port": Key("7070", _whole),
    "grpc_management_port": Key("7071", _whole),
    "enable_grpc_ssl": Key(),
    "private_key_file": Key(),
    "certificate_file": Key(),
    "cors_allowed_origin": Key("", _header),
    "cors_allowed_methods": Key("", _header),
    "cors_allowed_headers": Key("", _header),
    "max_request_size": Key("6553500", _positive),
    "max_response_size": Key("6553500", _positive),
    "ts_open_inference_protocol": Key(variable=None),
    "disable_token_authorization": Key(),
    "token_expiration_min": Key("60", _minutes, variable="TS_TOKEN_EXPIRATION_TIME_MIN"),
    "enable_model_api": Key(),
    "allowed_urls": Key("", _patterns),
    "use_env_allowed_urls": Key(variable=None),
    "enable_envvars_config": Key(variable=None),
    "model_store": Key(),
    "workflow_store": Key(),
    "load_models": Key(),
    "models": Key("{}", _models, variable=None),
    "model_snapshot": Key("", read_snapshot, variable=None),
    "default_workers_per_model": Key("0", _whole),
    "default_response_timeout": Key("120", _positive),
    "default_startup_timeout": Key("120", _positive),
    "unregister_model_timeout": Key("120", _whole),
    "job_queue_size": Key("100", _positive),
    "number_of_gpu": Key("2147483647", _whole),
    "debug": Key(),
    "default_service_handler": Key(),
    "service_envelope": Key(),
    "decode_input_request": Key("true"),
    "limit_max_image_pixels": Key("true"),
    "install_py_dep_per_model": Key(),
    "blacklist_env_vars": Key("", re.compile),
    "ipex_enable": Key("false"),
    "ipex_gpu_enable": Key("false"),
    "enable_metrics_api": Key("true"),
    "metrics_mode": Key("log"),
    "metrics_config": Key(),
    "model_metrics_auto_detect": Key(),
    "disable_system_metrics": Key(),
    "metric_time_interval": Key("60", _whole, variable=None),
    "vmargs": _JVM_IN_FILE,
    "plugins_path": _JVM_IN_FILE,
    "log_config": _JVM_IN_FILE,
    "use_native_io": _JVM_IN_FILE,
    "io_ratio": _JVM_IN_FILE,
    "number_of_netty_threads": _JVM,
    "netty_client_threads": _JVM,
    "prefer_direct_buffer": _JVM,
    "async_logging": _JVM,
    "model_server_home": _JVM,
    "initial_worker_port": _JVM,
    "initial_distribution_port": _JVM,
    "cpp_log_config": _JVM,
    "keystore_pass": _JVM,
    "keystore_type": _JVM,
    "cpu_launcher_args": _JVM,
    "keystore": _refused(
        "Export it with `openssl pkcs12 -in KEYSTORE -nodes -out server.pem`, and name that file in "
        "`private_key_file` and `certificate_file`."
    ),
    "cpu_launcher_enable": _refused("Remove it. loadbay divides the cores among its processes.", "false"),
    "system_metrics_cmd": _refused("Remove it, and run that collector beside the server.", variable=None),
    "grpc_inference_max_connection_age_ms": _CONNECTION_AGE,
    "grpc_management_max_connection_age_ms": _CONNECTION_AGE,
    "grpc_inference_max_connection_age_grace_ms": _CONNECTION_AGE,
    "grpc_management_max_connection_age_grace_ms": _CONNECTION_AGE,
    **{
        f"ts_header_key_sequence_{part}": _refused(
            "Remove it, and send the usual header.",
            f"ts_request_sequence_{part}",
            f"TS_HEADER_KEY_SEQUENCE_{part.upper()}",
        )
        for part in ("id", "start", "end")
    },
}
# TorchServe adds these to its snapshots.
_BOOKKEEPING = ("version", "python", "tsConfigFile", "NUM_WORKERS")


@dataclass(frozen=True)
class Flags:
    """Those of `torchserve` that set something."""

    ts_config: str | None = None
    model_store: str | None = None
    workflow_store: str | None = None
    models: Sequence[str] = ()
    log_config: str | None = None
    cpp_log_config: str | None = None
    plugins_path: str | None = None
    no_config_snapshots: bool = False
    disable_token_auth: bool = False
    enable_model_api: bool = False


@dataclass(frozen=True)
class Settings:
    """The accessors take a key of `KEYS`, and are safe once `problems` has yielded no error."""

    properties: Mapping[str, str]
    file: Path | None = None
    logs: Path = Path("logs")
    saves_snapshots: bool = True

    def text(self, key: str) -> str:
        return self.properties.get(key) or KEYS[key].default

    def number(self, key: str) -> int:
        return int(self.text(key))

    def flag(self, key: str) -> bool:
        return self.text(key).lower() == "true"

    def path(self, key: str) -> Path | None:
        return Path(self.text(key)).resolve() if self.text(key) else None

    def address(self, api: str) -> Address:
        """Of `inference`, `management` or `metrics`."""
        return _address(self.text(f"{api}_address"), (8081, 8444) if api == "management" else (80, 443))

    @property
    def model_store(self) -> Path:
        return Path(self.text("model_store")).resolve()

    @property
    def workflow_store(self) -> Path:
        return self.path("workflow_store") or self.model_store

    @property
    def gpus(self) -> int:
        return min(frontend_gpu_count(), self.number("number_of_gpu"))

    @property
    def default_workers(self) -> int:
        """For the models that it starts with."""
        if self.flag("debug"):
            return 1
        return self.number("default_workers_per_model") or self.gpus or cpu_count()

    @property
    def uses_tls(self) -> bool:
        addresses = (self.text(f"{api}_address").lower() for api in ("inference", "management", "metrics"))
        return self.flag("enable_grpc_ssl") or any(one.startswith("https:") for one in addresses)

    @property
    def passed_over(self) -> list[str]:
        """The keys that are set, and concern only the JVM."""
        return [name for name in self.properties if name in KEYS and KEYS[name].support is Support.JVM_ONLY]

    def problems(self) -> Iterator[Failure]:
        """An error stops the server from starting."""
        for name, value in self.properties.items():
            yield from self._check(name, value)
        if not self.text("model_store"):
            yield self._failure("Missing mandatory parameter --model-store")
        for name in ("model_store", "workflow_store"):
            if self.text(name) and not os.path.isdir(self.text(name)):  # noqa: PTH112 (never raises)
                yield self._failure(f"--{name.replace('_', '-')} directory not found: {self.text(name)}")
        yield from metrics_problems(self)
        has_pair = self.text("private_key_file") and self.text("certificate_file")
        if self.uses_tls and not has_pair and not self.text("keystore"):
            hint = "loadbay makes no self-signed certificate. `openssl req -x509 -nodes` makes one."
            yield self._failure("TLS needs both `private_key_file` and `certificate_file`.", hint)

    def _check(self, name: str, value: str) -> Iterator[Failure]:
        key = KEYS.get(name)
        if unset := _UNSET_VARIABLE.search(value):
            yield self._failure(f"`{name}` uses the variable {unset[1]}, which is not set.")
        elif not key:
            if name not in _BOOKKEEPING:
                message = f"Neither TorchServe nor loadbay reads `{name}`.{did_you_mean(name, KEYS)}"
                yield Failure(Kind.CONFIG_INVALID, message, severity="warning", where=self._where)
        elif key.support is Support.REFUSED:
            is_idle = value.lower() in ("", key.default) or (name == "keystore" and not self.uses_tls)
            if not is_idle:
                yield self._failure(f"loadbay cannot honour `{name}`.", key.advice)
        elif value:
            try:
                key.check(value)
            except (ValueError, re.error, RecursionError) as error:
                yield self._failure(f"`{name}` cannot be read: {error}.")

    @property
    def _where(self) -> str | None:
        return self.file.name if self.file else None

    def _failure(self, message: str, hint: str | None = None) -> Failure:
        return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=self._where)


def resolve(flags: Flags, variables: Mapping[str, str] = os.environ) -> Settings:
    """Variables beat flags, and flags beat the file. Raises `LoadError` if the file cannot be read."""
    logs = Path(variables.get("LOG_LOCATION") or "logs").absolute()
    named = variables.get("TS_CONFIG_FILE") or flags.ts_config
    file = Path(named) if named else None
    if not file and not flags.no_config_snapshots:
        file = newest_snapshot(logs)
    if not file and Path("config.properties").is_file():
        file = Path("config.properties")
    properties = (_read(file) if file else {}) | _from_flags(flags)
    if properties.get("enable_envvars_config", "").lower() == "true":
        properties |= _from_variables(properties, variables)
    if protocol := variables.get("TS_OPEN_INFERENCE_PROTOCOL"):
        properties["ts_open_inference_protocol"] = str(protocol == "oip").lower()
    return Settings(properties, file, logs, not flags.no_config_snapshots)


def _read(file: Path) -> dict[str, str]:
    try:
        content = file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        message = f"--ts-config file not found: {file} ({error.strerror})"
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message)) from None
    if b"\0" in content:
        message = "It is not plain text. If it is UTF-16, save it as UTF-8."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=file.name))
    try:
        return parse_properties(content.decode())
    except UnicodeError:
        return parse_properties(content.decode("latin-1"))


def _from_flags(flags: Flags) -> dict[str, str]:
    given = {
        "model_store": flags.model_store,
        "workflow_store": flags.workflow_store,
        "load_models": ",".join(flags.models),
        "log_config": flags.log_config,
        "cpp_log_config": flags.cpp_log_config,
        "plugins_path": flags.plugins_path,
        "disable_token_authorization": "true" if flags.disable_token_auth else None,
        "enable_model_api": "true" if flags.enable_model_api else None,
    }
    return {name: value for name, value in given.items() if value}


def _from_variables(properties: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    names = {
        name: key.variable or f"TS_{name.upper()}" for name, key in KEYS.items() if key.variable is not None
    }
    if properties.get("use_env_allowed_urls", "").lower() != "true":
        del names["allowed_urls"]
    return {name: variables[variable].strip() for name, variable in names.items() if variable in variables}
