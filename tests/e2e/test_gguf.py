"""SmolLM2 in Q8_0 under both frontends, through OpenAI's client, beside a DeepSpeed model and an embedder."""

import json

import openai
import pytest
import transformers  # noqa: F401 (scripts/test-oldest leaves out the files that import it)

from tests.support import hf_models
from tests.support.archives import Archive
from tests.support.ggufs import bare_server_texts, smol
from tests.support.llms import tiny
from tests.support.reference import greedy

pytestmark = pytest.mark.long_under("torchserve")

SETTINGS = {"temperature": 0, "max_tokens": 12}
PROMPTS = ["def add(a, b):", "In 1969,  12345 people", "日本語の文章です。日本語の"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


def test_a_quantised_model_answers_as_the_bare_server_does(frontend, tmp_path):
    archive = Archive(tmp_path / "archive")
    hf_models.bert(archive.folder / "embed")
    tiny(archive.folder / "exact")
    archive.config(f"""
        minWorkers: 1
        maxWorkers: 1
        models:
          smol: {{path: {smol()}, max_length: 512}}
          exact: {{path: exact, dtype: float32}}
          embed: {{path: embed, task: text-embedding}}
    """)
    bodies = [{"prompt": prompt} for prompt in PROMPTS] + [{"messages": QUESTION}]
    *wanted, wanted_answer = bare_server_texts(smol(), [body | SETTINGS for body in bodies])
    with frontend.serve(archive.folder, tmp_path) as server:
        report = server.wait_until_loaded()
        assert report["state"] == "ready", json.dumps(report)
        client = openai.OpenAI(base_url=f"{server.base}/v1", api_key="unused", max_retries=0)

        def complete(model, prompt):
            return client.completions.create(model=model, prompt=prompt, **SETTINGS).choices[0].text

        assert [complete("smol", prompt) for prompt in PROMPTS] == wanted
        chunks = client.chat.completions.create(model="smol", messages=QUESTION, stream=True, **SETTINGS)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted_answer
        assert "Paris" in wanted_answer

        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        reply = client.chat.completions.create(
            model="smol", messages=QUESTION, tools=tools, tool_choice="required", temperature=0
        )
        assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Paris"}

        assert complete("exact", "Hi") == greedy(archive.folder / "exact", "Hi", SETTINGS["max_tokens"])
        assert len(client.embeddings.create(model="embed", input="a").data[0].embedding) == 16
