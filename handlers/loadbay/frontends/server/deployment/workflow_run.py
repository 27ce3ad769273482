"""One request's way through a workflow. A node runs as soon as its parents have answered."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import orjson

from loadbay.answer import Answer
from loadbay.api.call import Call, Field
from loadbay.frontends.server.deployment.errors import ApiError, error_in, indented
from loadbay.frontends.server.deployment.registry import Registry, whole_answer
from loadbay.frontends.server.deployment.workflow_spec import WorkflowSpec
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.http_request import new_call_id


async def run_workflow(spec: WorkflowSpec, call: Call, registry: Registry) -> Answer:
    """Raises `Refusal` for the first node that fails for good, and cancels the others."""
    outputs: dict[str, asyncio.Task[bytes]] = {}

    async def run(node: str) -> bytes:
        inputs = {parent: Field(await outputs[parent]) for parent in spec.parents[node]}
        if len(inputs) == 1:
            inputs = {"body": inputs.popitem()[1]}
        # As in a gRPC call, the fields are bytes whatever the client's headers say.
        own = Call("", "", call.headers, b"", inputs, "grpc") if inputs else call
        return await _run_node(spec, node, own, registry)

    outputs |= {node: asyncio.create_task(run(node)) for node in spec.parents}
    try:
        await asyncio.gather(*outputs.values())
    finally:
        for task in outputs.values():
            task.cancel()
    leaves = {node: outputs[node].result() for node in spec.leaves}
    if len(leaves) == 1:
        return Answer(leaves.popitem()[1])
    return Answer(
        b"{%s}" % b",".join(orjson.dumps(node) + b":" + _as_json(one) for node, one in leaves.items())
    )


async def _run_node(spec: WorkflowSpec, node: str, call: Call, registry: Registry) -> bytes:
    settings, cause = spec.nodes[node], ""
    for _ in range(1 + settings.retry_attempts):
        attempt = replace(call, id=new_call_id(), may_stream=False)
        try:
            answering = _ask(registry, attempt, spec.model_of(node))
            answer = await asyncio.wait_for(answering, settings.timeout_ms / 1000)
        except asyncio.TimeoutError:
            cause = f"It did not answer within its `timeout-ms` of {settings.timeout_ms}."
            continue
        error = error_in(answer)
        if not error:  # As under TorchServe, a status that the handler set for its answer is lost.
            return answer.body
        cause = error.message
    body = {"code": 500, "type": "InternalServerException", "message": f"Error executing {node}"}
    raise Refusal(indented({**body, "cause": cause}, 500))


async def _ask(registry: Registry, call: Call, model: str) -> Answer:
    try:
        return await whole_answer(await registry.predict(call, model))
    except ApiError as error:
        return error.answer


def _as_json(output: bytes) -> bytes:
    with suppress(orjson.JSONDecodeError):
        orjson.loads(output)
        return output
    return orjson.dumps(output.decode(errors="replace"))
