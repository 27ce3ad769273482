"""Sends each call to its model, or answers it where it is about the server."""

from functools import partial

from loadbay.answer import Answer, error_answer
from loadbay.api.archive_versions import is_handler, members, releases
from loadbay.api.call import FORM_ADVICE, OPEN_INFERENCE, Call
from loadbay.api.catalog import Catalog, Resolve
from loadbay.api.envelopes import Envelope, Tensors, find_envelope, model_in_json
from loadbay.api.handler_rows import as_row, with_body, without_model_field
from loadbay.api.job import Job
from loadbay.api.open_inference import open_inference
from loadbay.api.openai.errors import openai_error
from loadbay.api.openai.routes import OpenAI
from loadbay.api.page import status_page
from loadbay.api.pending import Gathered, Pending, Routed
from loadbay.api.readiness import readiness
from loadbay.api.responses import (
    bad_request,
    error_response,
    json_response,
    load_failure,
    no_route,
    not_found,
    still_loading,
)
from loadbay.api.scope import forbidden, may_use, visible
from loadbay.api.stock_errors import stock_error
from loadbay.api.traffic import NO_MODEL
from loadbay.failures import listed
from loadbay.model import BadRequest


class Router:
    def __init__(
        self, catalog: Catalog, envelope: str | None, version: str, stock_errors: bool = False
    ) -> None:
        self._envelope, self._version, self._stock_errors = envelope, version, stock_errors
        self._catalog, self._models, self._openai = catalog, catalog.models, OpenAI(catalog)

    def route(self, call: Call, resolve: Resolve) -> Routed:
        match call.route.split("/", 1):
            case ["_status" | "_ui" | "_ready", *_] if call.allowed_models is not None:
                return None, forbidden("a worker's own report")  # The own server gives it one of its models.
            case ["_status"]:
                return None, json_response(self._catalog.report())
            case ["_ui"] if self._catalog.settings.ui:
                return None, status_page(self._catalog.report(), self._catalog.activities())
            case ["_ui"]:
                return None, no_route(call.route, ["_status", "_ready", *self._models])
            case ["_ready", *name]:
                return None, readiness(self._catalog.report(), *name)
            case ["v1", *_] if self._models:
                return self._openai.answer(call, resolve)
            case ["v1", *_]:
                return NO_MODEL, openai_error(self._no_models(call))
        if not self._models:
            return NO_MODEL, self._no_models(call)
        try:
            return self._predict(*self._choose(call), resolve)
        except BadRequest as error:
            return NO_MODEL, bad_request(str(error))
        except RecursionError:
            return NO_MODEL, bad_request("The envelope's JSON is nested too deeply.")

    def _choose(self, call: Call) -> tuple[str | None, Call, Envelope | None]:
        """The model's name, the call without a part of its body that made the choice, and its envelope."""
        if outside := call.route or call.names.header:
            may_open = self._may_have_envelope(call) and outside.partition("/")[0] in self._models
            if may_open and not self._is_for_handler(outside):
                return outside, call, self._open_envelope(call)
            return outside, call, None
        names = call.names
        otherwise = names.attribute or self._default_model()
        is_for_handler = self._is_for_handler(otherwise)
        try:
            envelope = self._open_envelope(call)
        except (BadRequest, RecursionError):
            if not is_for_handler:
                raise
            envelope = None  # The handler has TorchServe's own envelope around it, which is the judge.
        if named := names.field:
            if is_for_handler and (named == otherwise or named not in self._models):
                return otherwise, call, envelope
            return named, without_model_field(call), envelope
        named, rest = model_in_json(call.request)
        if named and named != otherwise:
            if named in self._models:
                return named, with_body(call, rest), envelope
            if not self._runs_users_code(otherwise):  # To such code, `model` may be data.
                return named, call, envelope
        if envelope and envelope.model and not names.attribute:
            # A client of several models names each, and a handler would take that input for one more tensor.
            is_choice = envelope.model != otherwise or (
                isinstance(envelope, Tensors) and len(self._models) > 1
            )
            if not is_for_handler or (is_choice and envelope.model in self._models):
                return envelope.model, with_body(call, envelope.rest), envelope
        return otherwise, call, envelope

    def _is_for_handler(self, route: str | None) -> bool:
        name = (route or "").partition("/")[0]
        return name in self._models and all(
            is_handler(self._models[one]) for one in members(name, self._models)
        )

    def _runs_users_code(self, route: str | None) -> bool:
        name = (route or "").partition("/")[0]
        slots = [self._models[one] for one in members(name, self._models)] if name in self._models else []
        return any(is_handler(slot) or (slot.spec and slot.spec.class_) for slot in slots)

    def _may_have_envelope(self, call: Call) -> bool:
        return bool(call.envelope or self._envelope) or call.protocol == "oip"

    def _open_envelope(self, call: Call) -> Envelope | None:
        name = call.envelope or self._envelope
        if name == OPEN_INFERENCE:
            return open_inference(call, self._version)
        return find_envelope(call, name, self._version) if self._may_have_envelope(call) else None

    def _predict(self, route: str | None, call: Call, envelope: Envelope | None, resolve: Resolve) -> Routed:
        if not route:
            return NO_MODEL, bad_request(
                f"Name a model in the URL or an X-Model header: {listed(visible(call, self._models), 100)}."
            )
        if not may_use(call, route.partition("/")[0]):
            return NO_MODEL, forbidden()
        if route.partition("/")[0] not in self._models:
            return NO_MODEL, not_found(route, visible(call, self._models))
        if "/" in route:
            return self._predict_with_version(route, call, resolve)
        name = resolve(route)
        if is_handler(slot := self._models[name]):
            if "sequences" in slot.facts and len(set(members(route, self._models))) > 1:
                return name, bad_request(
                    f"{name} sets `sequenceBatching`, and the split {route} would divide a sequence. "
                    "Ask the model by its own name."
                )
            return self._to_handler(name, call, "")
        if call.wants_explanation:
            return name, bad_request(f"{name} gives no explanations. Ask /predictions for its prediction.")
        if call.body_was_dropped:  # No model may answer as if no body had been sent.
            return name, bad_request(FORM_ADVICE)
        if envelope and not (slot.spec and slot.spec.class_ and self._is_as_under_torchserve(call)):
            jobs = [Job(name, request) for request in envelope.requests(slot.spec)]
            for job in jobs:
                job.request.instances = len(jobs)
            return name, Gathered(jobs, partial(_describe_error, call), envelope.answer)
        return name, Pending(Job(name, call.request), partial(_describe_error, call))

    def _is_as_under_torchserve(self, call: Call) -> bool:
        """At `/v2/models/ARCHIVE/infer`, a class reads the protocol's JSON itself."""
        is_to_archive = call.envelope == OPEN_INFERENCE and call.protocol == "http" and not call.route
        return is_to_archive and self._envelope != "kservev2"

    def _predict_with_version(self, route: str, call: Call, resolve: Resolve) -> Routed:
        """As under TorchServe, an existing archive's name is followed by its version and then a path."""
        name, _, rest = route.partition("/")
        version, _, url_path = rest.partition("/")
        drawn = resolve(name)
        behind = dict.fromkeys([drawn, *members(name, self._models)])
        if not (own := [one for one in behind if is_handler(self._models[one])]):
            return NO_MODEL, not_found(route, visible(call, self._models))
        served, unread, is_elsewhere = set(), [], False
        for entry, release in releases(own, self._models):
            if entry not in own and not may_use(call, entry):
                is_elsewhere |= bool(release and release.version == version)
            elif not release:
                unread.append(entry)
            elif release.version == version:
                return self._to_handler(entry, call, url_path, version)
            else:
                served.add(release.version)
        if is_elsewhere and not unread:
            return NO_MODEL, forbidden("that version")
        if not unread:
            message = (
                f"`{name}` has no version `{version[:200]}`. Its versions are: {listed(sorted(served))}."
            )
            return NO_MODEL, error_answer(404, "ModelNotFound", message)
        # Only a load can tell the version of an archive that is damaged, or is not downloaded yet.
        if self._models[unread[0]].state == "failed":
            return self._to_handler(unread[0], call, url_path, version)
        self._catalog.load([one for one in unread if self._models[one].state == "idle"])
        return unread[0], still_loading(unread)

    def _no_models(self, call: Call) -> Answer:
        failures = self._catalog.report()["failures"]
        if call.allowed_models is None and any(failure["severity"] == "error" for failure in failures):
            return load_failure(failures)
        return error_answer(404, "ModelNotFound", "There are no models.")

    def _default_model(self) -> str | None:
        return next(iter(self._models)) if len(self._models) == 1 else self._catalog.settings.default

    def _to_handler(self, name: str, call: Call, url_path: str, version: str | None = None) -> Routed:
        job = Job(name, as_row(call, url_path), version=version)
        spec = self._models[name].spec
        if self._stock_errors and spec:
            return name, Pending(job, partial(stock_error, spec.task_keys.get("model_name") or name, version))
        return name, Pending(job, partial(_describe_error, call))


def _describe_error(call: Call, error: Exception) -> Answer:
    if isinstance(error, BadRequest) and call.form_encoded:
        return bad_request(f"{error} {FORM_ADVICE}")
    return error_response(error)
