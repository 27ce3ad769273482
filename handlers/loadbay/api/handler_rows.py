"""A call as an existing handler would have got it in a worker of its own."""

import json
from dataclasses import replace
from typing import Any

from loadbay.api.call import Call
from loadbay.api.repeated_fields import last_of_each
from loadbay.models.backends.handler.rows import Row
from loadbay.models.backends.handler.server import decodes_requests


def as_row(call: Call, url_path: str) -> Row:
    """`url_path` is what follows the handler's version in the URL."""
    headers = dict(call.headers)
    if headers.get("describe") == "True" and not (call.body or call.fields):
        return Row({}, headers, call.id)  # as TorchServe's management API asks
    if call.route or "url_path" in headers:
        headers["url_path"] = url_path
    fields = {name: (one.content, one.media_type) for name, one in last_of_each(call.fields).items()}
    if not call.has_form:
        sent_type = call.request.headers.get("content-type", "").partition(";")[0]
        fields["body"] = (call.body, "application/json" if call.protocol == "oip" else sent_type)
    return Row(fields, headers, call.id, decodes=decodes_requests(), body=call.request.body)


def with_body(call: Call, data: Any) -> Call:
    """A handler gets this JSON. Any other model reads the request as it was sent."""
    changed = replace(call, body=json.dumps(data).encode())
    changed.request = call.request
    return changed


def without_model_field(call: Call) -> Call:
    return replace(call, fields={name: one for name, one in call.fields.items() if name != "model"})
