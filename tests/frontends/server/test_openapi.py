"""/openapi.json, and requests of any form to the routes that it describes."""

import re

import jsonschema
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from loadbay.api.openapi import openapi
from tests.support.own_server import serve_own
from tests.support.protocol_zoo import build

MODELS = ("double", "pair", "same", "mood", "shout")
ANY = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
PARAMETERS = st.dictionaries(st.sampled_from(["binary_data", "binary_data_size", "binary_data_output"]), ANY)
CHANGES = st.dictionaries(
    st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), ANY | PARAMETERS, max_size=2
)
TENSORS = st.builds(
    dict.__or__,
    st.sampled_from(
        [
            {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
            *({"name": name, "datatype": "BYTES", "shape": [1], "data": ["a"]} for name in ("data", "model")),
        ]
    ),
    CHANGES,
)
BODIES = st.fixed_dictionaries(
    {"inputs": st.lists(TENSORS, min_size=1, max_size=2)},
    optional={"id": ANY, "parameters": ANY | PARAMETERS, "outputs": ANY | st.lists(CHANGES, max_size=2)},
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("openapi")
    with serve_own(build(home / "zoo", *MODELS), home) as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    return requests.get(f"{server.inference}/openapi.json").json()


def resolved(document, part):
    if "$ref" not in part:
        return part
    section, name = part["$ref"].split("/")[2:]
    return document["components"][section][name]


def schema_of(document, part):
    schema = resolved(document, part)["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator.check_schema(schema)
    return {**schema, "components": document["components"]}


def test_every_reference_leads_somewhere(server, document):
    text = requests.get(f"{server.inference}/openapi.json").text
    references = set(re.findall(r'"\$ref":"([^"]+)"', text))
    assert references and all(resolved(document, {"$ref": one}) for one in references)


def test_every_question_that_it_describes_is_answered(server, document):
    paths = [path for path, item in document["paths"].items() if "get" in item]
    statuses = {requests.get(server.inference + path.format(model="double")).status_code for path in paths}
    assert (len(paths), statuses) == (11, {200})


@pytest.mark.parametrize("model", ["double", "pair", "mood"])
def test_a_models_example_is_answered_as_described(server, document, model):
    operation = document["paths"][f"/v2/models/{model}/infer"]["post"]
    schema = schema_of(document, operation["requestBody"])
    jsonschema.validate(schema["examples"][0], schema)
    reply = requests.post(f"{server.inference}/v2/models/{model}/infer", json=schema["examples"][0])
    jsonschema.validate(reply.json(), schema_of(document, operation["responses"]["200"]))


def test_only_the_routes_of_the_served_models_are_described():
    models = {"chat": {"task": "text-generation"}, "ab": {"task": "split", "split": {"chat": 1}}}
    document = openapi(models, "zoo", "1.0", needs_key=True)
    body = schema_of(document, document["paths"]["/v1/chat/completions"]["post"]["requestBody"])
    assert body["properties"]["model"] == {"enum": ["chat", "ab"]}
    assert "/predictions/ab" in document["paths"] and "/v1/embeddings" not in document["paths"]
    assert (document["security"], document["paths"]["/ping"]["get"]["security"]) == ([{"key": []}], [])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(
        ["/v2/models/{}/infer", "/v2/models/{}/infer", "/v1/models/{}:predict", "/predictions/{}"]
    ),
    st.sampled_from([*MODELS, "zoo"]),
    BODIES | ANY | st.fixed_dictionaries({"instances": ANY}),
)
def test_no_request_gets_a_500(server, path, model, body):
    reply = requests.post(server.inference + path.format(model), json=body)
    assert reply.status_code < 500, reply.text
