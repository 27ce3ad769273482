"""TorchServe's metrics.yaml, which says which metrics there are."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from loadbay.config.parsing import read_document
from loadbay.failures import Failure, Kind, LoadError
from loadbay.frontends.server.custom_metrics import NAME, Declared, MetricRules
from loadbay.frontends.server.frontend_metrics import FrontendMetrics

if TYPE_CHECKING:
    from loadbay.frontends.server.deployment.properties import Settings

_Name = Annotated[str, Field(pattern=rf"^{NAME}$")]


class _Metric(BaseModel, defer_build=True):
    name: _Name
    unit: str
    dimensions: list[_Name] | None = None


_Section = dict[Literal["counter", "gauge", "histogram"], list[_Metric] | None] | None


class _Config(BaseModel, defer_build=True):
    ts_metrics: _Section = None
    model_metrics: _Section = None


def configured_metrics(settings: Settings) -> tuple[FrontendMetrics, MetricRules]:
    """Raises `LoadError`. As under TorchServe, any `metrics_mode` but `prometheus` is `log`."""
    of_frontend, of_models = _read(settings.path("metrics_config"))
    is_logged = settings.text("metrics_mode").strip().lower() != "prometheus"
    rules = MetricRules(of_models, settings.flag("model_metrics_auto_detect"), is_logged)
    return FrontendMetrics(of_frontend, is_logged=is_logged), rules


def metrics_problems(settings: Settings) -> Iterator[Failure]:
    try:
        if settings.text("metrics_config"):
            configured_metrics(settings)
    except LoadError as error:
        yield from error.failures


def _read(path: Path | None) -> tuple[dict[str, Declared], dict[str, Declared]]:
    """The frontend's metrics and the models'. Without a path, TorchServe's own. Raises `LoadError`."""
    path = path or _default_path()
    try:
        config = _Config.model_validate(read_document(path).data)
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"`{'.'.join(map(str, problem['loc'])) or 'metrics_config'}`: {problem['msg']}."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=path.name)) from None
    return _declared(config.ts_metrics), _declared(config.model_metrics, "Hostname")


def _declared(section: _Section, *more_labels: str) -> dict[str, Declared]:
    return {
        metric.name: Declared(kind, metric.unit, (*(metric.dimensions or ()), *more_labels))
        for kind, metrics in (section or {}).items()
        for metric in metrics or ()
    }


def _default_path() -> Path:
    package = find_spec("ts")
    assert package and package.origin, "TorchServe is one of loadbay's requirements."
    return Path(package.origin).parent / "configs" / "metrics.yaml"
