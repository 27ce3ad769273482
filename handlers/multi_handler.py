"""The file to give to `torch-model-archiver --handler`.

TorchServe wants exactly one class here. It also hides an ImportError behind a misleading one and restarts
the worker for ever, so where loadbay cannot be imported, the class is one that says so.
"""

import gc
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

try:
    gc.freeze()  # Or collections would walk all of torch while loadbay is imported.
    import loadbay.handler

    class MultiHandler(loadbay.handler.MultiModelHandler):
        pass

except Exception as error:
    logging.getLogger("loadbay").exception("loadbay cannot be imported")

    _IS_VENDORED = Path(__file__).with_name("loadbay").is_dir()
    _FAILURE = {
        "kind": "dependency_missing",
        "severity": "error",
        "stage": "check",
        "model": None,
        "rank": 0,
        "message": "loadbay, or a package that it needs, cannot be imported in TorchServe's environment.",
        "hint": (
            "Set install_py_dep_per_model=true in config.properties, "
            f"or install the archive's requirements.txt for {sys.executable}."
            if _IS_VENDORED
            else f"Install loadbay with its dependencies for {sys.executable}, or pack with --vendor."
        ),
        "retryable": False,
        "where": None,
        "details": {"module": getattr(error, "name", None)},
        "cause": f"{type(error).__name__}: {error}",
    }
    logging.getLogger("loadbay").error("loadbay: failure %s", json.dumps(_FAILURE))
    _ERROR = {"code": 503, "type": "ModelLoadFailure", "message": _FAILURE["message"], "failures": [_FAILURE]}
    _REPORT = {
        "state": "failed",
        "failures": [_FAILURE],
        "versions": {},
        "workers": [{"pid": os.getpid(), "state": "failed", "models": {}}],
        "models": {},
    }

    class MultiHandler:  # type: ignore[no-redef]
        def initialize(self, context: Any) -> None:
            config = context.model_yaml_config
            settings = config.get("loadbay") if isinstance(config, dict) else None
            if isinstance(settings, dict) and str(settings.get("on_failure")).lower() == "exit":
                raise RuntimeError(json.dumps(_FAILURE))

        def handle(self, data: list[Any], context: Any) -> list[str]:
            return [_refusal(context, index, len(data)) for index in range(len(data))]

    def _refusal(context: Any, index: int, batch_size: int) -> str:
        """In the form that each kind of call needs, as in `loadbay.frontends.torchserve.grpc_calls`."""
        sent = context.get_all_request_header(index)
        context.set_response_content_type(index, "application/json")
        if sent.get("url_path") == "_status" or sent.get("describe") == "True":
            return json.dumps(_REPORT)
        context.set_response_status(503, "Service Unavailable", index)
        headers = {name.lower() for name, value in sent.items() if isinstance(value, str)}
        if context.header_key_sequence_id in headers and "content-length" not in headers:
            del context.request_ids[index]
        elif not headers and sent.get("body", {}).get("content-type"):
            output = {"name": "error", "datatype": "BYTES", "shape": [1], "data": [_ERROR]}
            return json.dumps({"id": "", "model_name": "", "model_version": "", "outputs": [output]})
        elif not headers and batch_size == 1:
            from ts.utils.util import PredictionException  # gRPC, which drops a response's status

            raise PredictionException(json.dumps(_ERROR), 503)
        elif not headers:
            context.set_response_header(index, "ts_stream_next", "false")
        return json.dumps(_ERROR)
