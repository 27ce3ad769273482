"""Each task that runs through a pipeline, against `transformers.pipeline` on the same folder."""

import base64
import io
import json
import threading
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
import yaml
from huggingface_hub import InferenceClient
from hypothesis import Phase, given, settings
from PIL import Image

from demo.photographs import CAT, COFFEE
from loadbay import BadRequest
from loadbay.api.call import Call
from loadbay.api.router import Router
from loadbay.models.tasks.fitting.sound_limits import whisper_features
from loadbay.models.tasks.pipeline_inputs import read_inputs
from loadbay.testing import Client
from tests.support import hf_models as tiny
from tests.support.hf_models import SPEECH, assert_same
from tests.support.unknown_fields import NAMES, VALUES, is_bookkeeping

TEXT = "Call me Ishmael."
LONG = (
    "Some years ago, never mind how long precisely, I thought I would sail about a little and see the sea. "
)
LABELS = {"candidate_labels": ["cat", "sea", "cup"]}
GREEDY = {"generate_kwargs": {"do_sample": False, "max_new_tokens": 6}}
CHAT = [{"role": "user", "content": [{"type": "image", "image": CAT}, {"type": "text", "text": TEXT}]}]
NLI = {"contradiction": 0, "entailment": 1}
TABLE = {"table": {"city": ["Oslo", "Rome"]}, "query": "Which?"}
EVERY_MASK = {"points_per_crop": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0}
BOXES = [["total", [9, 9, 60, 30]], ["ten", [70, 9, 99, 30]]]
QUESTION = {"state": TEXT, "questions": {"named": {"type": "noul", "instructions": "Is there a name?"}}}


@dataclass
class Case:
    save: Callable
    inputs: Any
    parameters: dict = field(default_factory=dict)
    is_inferred: bool = True


CASES = {
    "token-classification": Case(
        partial(tiny.bert, head="ForTokenClassification"), TEXT, {"aggregation_strategy": "simple"}
    ),
    "zero-shot-classification": Case(
        partial(tiny.bert, head="ForSequenceClassification", id2label=dict(enumerate(NLI)), label2id=NLI),
        [TEXT, "Bah."],
        LABELS,
        False,
    ),
    "fill-mask": Case(partial(tiny.bert, head="ForMaskedLM"), "Call me [MASK].", {"top_k": 3}),
    "feature-extraction": Case(tiny.bert, TEXT, {}, False),
    "text-to-audio": Case(tiny.vits, TEXT),
    "decision": Case(tiny.decider, QUESTION, {}, False),
    "object-detection": Case(tiny.yolos, CAT, {"threshold": 0}),
    "zero-shot-object-detection": Case(tiny.owl, CAT, {"threshold": 0, "top_k": 3, **LABELS}),
    "zero-shot-image-classification": Case(tiny.clip, [CAT, COFFEE], LABELS),
    "image-feature-extraction": Case(tiny.vit, CAT, {"pool": True}),
    "image-segmentation": Case(tiny.segformer, CAT),
    "depth-estimation": Case(tiny.depth, CAT),
    "keypoint-matching": Case(tiny.superglue, [CAT, CAT]),
    "document-question-answering": Case(
        tiny.layoutlm, {"image": CAT, "question": "sum?", "word_boxes": BOXES}
    ),
    "image-text-to-text": Case(tiny.llava, CHAT, GREEDY),
    "automatic-speech-recognition": Case(partial(tiny.wav2vec, head="ForCTC"), SPEECH),
    "audio-classification": Case(partial(tiny.wav2vec, head="ForSequenceClassification"), SPEECH),
    "zero-shot-audio-classification": Case(tiny.clap, SPEECH, LABELS),
}
if find_spec("torchvision"):
    CASES["any-to-any"] = Case(tiny.llava, CHAT, GREEDY, False)
    CASES["mask-generation"] = Case(tiny.sam, CAT, EVERY_MASK)
if find_spec("pandas"):
    CASES["table-question-answering"] = Case(tiny.tapas, TABLE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    models = {"video": {"path": tiny.videomae(folder / "video").name}}
    for task, case in CASES.items():
        case.save(folder / task)
        models[task] = {"path": task} if case.is_inferred else {"path": task, "task": task}
    models["two"] = {"path": "fill-mask", "options": {"top_k": 2}}
    models["short"] = {"path": "feature-extraction", "task": "feature-extraction", "max_length": 8}
    models["whisper"] = {"path": tiny.whisper(folder / "whisper").name}
    (folder / "model-config.yaml").write_text(yaml.safe_dump({"models": models}))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with Client(folder) as client:
        yield client


def with_files(value, read):
    if isinstance(value, dict):
        return {name: with_files(one, read) for name, one in value.items()}
    if isinstance(value, list):
        return [with_files(one, read) for one in value]
    return read(value) if isinstance(value, Path) else value


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def decoded(path):
    return soundfile.read(path, dtype="float32")[0] if path == SPEECH else Image.open(path).convert("RGB")


@pytest.mark.parametrize("task", CASES)
def test_a_task_answers_as_its_pipeline_does(client, folder, task):
    case = CASES[task]
    reply = client.post(
        task, json={"inputs": with_files(case.inputs, encoded), "parameters": case.parameters}
    )

    assert reply.status_code == 200, reply.text
    assert reply.json()
    pipeline = transformers.pipeline(task, str(folder / task), device="cpu")
    assert_same(reply.json(), pipeline(with_files(case.inputs, decoded), **case.parameters))


def test_a_video_is_classified_as_its_pipeline_does(client, folder, tmp_path):
    with av.open(tmp_path / "pan.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=4, width=64, height=64)
        for left in range(0, 200, 40):
            video.mux(stream.encode(av.VideoFrame.from_image(decoded(CAT).crop((left, 99, left + 64, 163)))))
        video.mux(stream.encode())

    reply = client.post("video", (tmp_path / "pan.mp4").read_bytes())

    assert reply.status_code == 200, reply.text
    pipeline = transformers.pipeline("video-classification", str(folder / "video"), device="cpu")
    assert_same(reply.json(), pipeline(str(tmp_path / "pan.mp4")))


def test_a_file_may_be_raw_in_a_form_or_a_data_url(client):
    ask, picture = partial(client.post, "image-feature-extraction"), CAT.read_bytes()
    plain = ask(json={"inputs": f"data:image/png;base64,{encoded(CAT)}"}).json()
    assert_same([ask(picture).json(), ask(files={"data": picture}).json()], [plain, plain])
    pooled = ask(json={"inputs": encoded(CAT), "parameters": {"pool": True}}).json()
    assert_same(ask(files={"image": picture, "parameters": '{"pool": true}'}).json(), pooled)


def test_a_sound_is_mixed_to_one_channel_and_resampled(client, folder):
    samples = soxr.resample(decoded(SPEECH), 16_000, 44_100)
    soundfile.write(file := io.BytesIO(), np.stack([samples * 0, samples], 1), 44_100, "FLOAT", format="WAV")
    pipeline = transformers.pipeline(
        "audio-classification", str(folder / "audio-classification"), device="cpu"
    )
    wanted = pipeline(soxr.resample(samples / 2, 44_100, 16_000))
    assert_same(client.post("audio-classification", file.getvalue()).json(), wanted)


def test_options_are_the_default_parameters(client):
    assert len(client.post("two", "a [MASK]").json()) == 2
    assert len(client.post("two", json={"inputs": "a [MASK]", "parameters": {"top_k": 4}}).json()) == 4


def wav(samples):
    soundfile.write(file := io.BytesIO(), np.zeros(samples), 16_000, format="WAV")
    return file.getvalue()


def with_sound(samples, parameters):
    return {"inputs": base64.b64encode(wav(samples)).decode(), "parameters": parameters}


def with_image(parameters):
    return {"inputs": blank(32), "parameters": parameters}


def blank(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("task", "body", "message"),
    [
        ("fill-mask", "No mask.", "mask_token"),
        ("fill-mask", "a " * 99 + "[MASK]", "102 tokens, and the model reads 64"),
        ("fill-mask", {"inputs": "[MASK]", "parameters": {"topk": 1}}, "Did you mean `top_k`?"),
        ("fill-mask", {"inputs": "[MASK]", "parameters": {"top_k": 0}}, "`top_k` is not valid"),
        ("fill-mask", {"inputs": "[MASK]", "parameters": [1]}, "a JSON object"),
        ("fill-mask", {"inputs": "[MASK]", "top_k": 1}, "belongs in `parameters`"),
        ("fill-mask", {"inputs": "[MASK]", "context": "more"}, "would ignore `context`"),
        ("token-classification", CAT.read_bytes(), "not UTF-8"),
        ("zero-shot-classification", TEXT, "candidate_labels"),
        ("object-detection", SPEECH.read_bytes(), "image"),
        ("object-detection", {"inputs": str(CAT)}, "never opened"),
        ("automatic-speech-recognition", CAT.read_bytes(), "not a WAV"),
        ("automatic-speech-recognition", {"inputs": str(SPEECH)}, "never opened"),
        ("automatic-speech-recognition", wav(0), "empty"),
        ("automatic-speech-recognition", wav(3), "refused"),
        ("zero-shot-classification", {"inputs": LONG, "parameters": LABELS}, "the model reads 64"),
        ("feature-extraction", LONG, "`max_length`"),
        ("text-to-audio", LONG, "the model reads 64"),
        ("short", {"inputs": TEXT, "truncate": False}, "the model reads 8"),
        ("fill-mask", {"inputs": "[MASK]", "parameters": {"targets": ["cat"]}}, "not one token"),
        ("fill-mask", {"inputs": ["[MASK]" * 60] * 70, "parameters": {"top_k": 4096}}, "limit is 4,000,000"),
        ("token-classification", {"inputs": LONG * 40, "parameters": {"stride": 61}}, "limit is 131,072"),
        ("zero-shot-image-classification", with_image({"candidate_labels": [LONG]}), "A label has"),
        ("zero-shot-audio-classification", with_sound(64_000, LABELS), "4.00 seconds, and the model hears 3"),
        ("whisper", with_sound(9, {"chunk_length_s": 40}), "at most 30"),
        ("whisper", with_sound(9, {"chunk_length_s": 2, "stride_length_s": 0.99}), "three eighths"),
        ("image-text-to-text", {"inputs": [{"role": "user", "content": LONG * 9}]}, "the model reads 512"),
        ("object-detection", {"inputs": [blank(8000)] * 8}, "512,000,000 pixels"),
        ("depth-estimation", {"inputs": blank(4000)}, "16,000,000 pixels"),
        ("image-segmentation", {"inputs": blank(4000)}, "16,000,000 pixels"),
        ("video", SPEECH.read_bytes(), "not an MP4"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_request_gets_400_and_spares_its_batch(client, task, body, message):
    bad, good = client.batch([(task, body), ("fill-mask", "a [MASK]")])
    assert (bad.status_code, good.status_code) == (400, 200), bad.text
    assert message in bad.json()["message"]


def reference(folder, task, name=None):
    return transformers.pipeline(task, str(folder / (name or task)), device="cpu")


@pytest.mark.parametrize(
    ("task", "text", "parameters", "cutting"),
    [
        ("zero-shot-classification", LONG, LABELS, {}),
        ("feature-extraction", LONG, {}, {"truncation": True}),
        ("fill-mask", f"[MASK] {LONG}", {}, {"tokenizer_kwargs": {"truncation": True}}),
        ("text-to-audio", LONG, {}, {"preprocess_params": {"truncation": True}}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_text_is_cut_on_request_and_the_answer_says_so(client, folder, task, text, parameters, cutting):
    reply = client.post(task, json={"inputs": text, "parameters": {**parameters, "truncation": True}})
    assert reply.headers["X-Truncated"] == "true"
    assert_same(reply.json(), reference(folder, task)(text, **parameters, **cutting))
    whole = client.post(task, json={"inputs": text[:20], "parameters": parameters, "truncate": True})
    assert (whole.status_code, "X-Truncated" in whole.headers) == (200, False)


@pytest.mark.skipif(not find_spec("pandas"), reason="needs pandas")
def test_a_long_table_is_cut_only_on_request(client):
    task, table = "table-question-answering", {**TABLE, "table": {"city": ["Oslo"] * 20}}
    assert "the model reads 64" in client.post(task, json={"inputs": table}).text
    reply = client.post(task, json={"inputs": table, "parameters": {"truncation": "drop_rows_to_fit"}})
    assert (reply.status_code, reply.headers["X-Truncated"]) == (200, "true")


def test_an_entrys_max_length_allows_a_cut(client):
    reply = client.post("short", TEXT)
    assert (len(reply.json()[0]), reply.headers["X-Truncated"]) == (8, "true")


def test_a_sound_is_cut_on_request_and_the_answer_says_so(client):
    reply = client.post(
        "zero-shot-audio-classification", json=with_sound(64_000, {**LABELS, "truncate": True})
    )
    assert (reply.status_code, reply.headers["X-Truncated"]) == (200, "true")


def test_a_generation_that_reaches_its_limit_says_so(client):
    reply = client.post(
        "image-text-to-text", json={"inputs": with_files(CHAT, encoded), "parameters": GREEDY}
    )
    assert reply.headers["X-Truncated"] == "true"


@pytest.mark.parametrize(("length", "last_start"), [(62, 0), (63, 41), (96, 41), (97, 89), (300, 281)])
def test_each_token_of_a_long_text_is_tagged_once_and_as_in_its_window(client, folder, length, last_start):
    letters = [chr(97 + at * at % 26) for at in range(length)]
    reply = client.post("token-classification", json=[" ".join(letters), "a"])
    tags = reply.json()[0]
    assert "X-Truncated" not in reply.headers
    assert [(one["word"], one["start"], one["index"]) for one in tags] == [
        (letter, 2 * at, at + 1) for at, letter in enumerate(letters)
    ]
    first, last = reference(folder, "token-classification")(
        [" ".join(letters[:62]), " ".join(letters[last_start:])]
    )
    assert_same([tags[0]["score"], tags[-1]["score"]], [first[0]["score"], last[-1]["score"]])


def test_a_stride_gives_the_pipelines_own_windows(client, folder):
    parameters = {"stride": 8, "aggregation_strategy": "simple"}
    found = client.post("token-classification", json={"inputs": LONG * 2, "parameters": parameters}).json()
    assert_same(found, reference(folder, "token-classification")(LONG * 2, **parameters))
    assert found[-1]["end"] == len(LONG * 2) - 1


def test_a_long_sound_is_transcribed_in_windows(client, folder):
    task, samples = "automatic-speech-recognition", np.resize(decoded(SPEECH), 61 * 16_000)
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV")
    assert client.post(task, file.getvalue()).json() == reference(folder, task)(samples, chunk_length_s=30)


def test_whisper_hears_more_than_its_30_seconds(client, folder):
    few = {"max_new_tokens": 4, "num_beams": 1}
    reply = client.post("whisper", json=with_sound(31 * 16_000, few))
    pipeline = reference(folder, "automatic-speech-recognition", "whisper")
    wanted = pipeline(np.zeros(31 * 16_000, np.float32), return_timestamps=True, generate_kwargs=few)
    assert reply.json() == {"text": wanted["text"]}


@pytest.mark.parametrize("length", [480_001, 500_000, 960_000])
def test_whispers_features_are_the_same_in_windows(length):
    extractor, samples = transformers.WhisperFeatureExtractor(), np.resize(decoded(SPEECH), length)
    samples[470_000:] /= 1000
    wanted = extractor(
        samples, sampling_rate=16_000, truncation=False, padding="longest", return_tensors="pt"
    )
    torch.testing.assert_close(
        whisper_features(extractor, samples), wanted["input_features"], atol=1e-4, rtol=0
    )


def test_the_instances_of_an_envelope_share_its_limits(client):
    call = Call("id", "object-detection", body=json.dumps({"instances": [blank(4000)] * 17}).encode())
    _, gathered = Router(client._engine, "json", "1.0").route(call, str)
    with pytest.raises(BadRequest, match="each of 17 may have 15,058,823"):
        read_inputs("image", blank(4000), gathered.jobs[0].request)


@pytest.mark.parametrize("task", ["token-classification", "object-detection", "automatic-speech-recognition"])
def test_a_model_that_gives_nan_is_a_500(client, monkeypatch, task):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: x @ layer.weight.T * torch.nan)
    reply = client.post(task, json={"inputs": with_files(CASES[task].inputs, encoded)})
    assert (reply.status_code, "NaN" in reply.text) == (500, True)


@pytest.mark.parametrize("task", CASES)
@settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
@given(NAMES.filter(lambda name: not is_bookkeeping(name)), VALUES)
def test_an_unknown_field_is_refused_wherever_it_is(client, task, name, value):
    case, extra = CASES[task], {name: value}
    inputs = with_files(case.inputs, lambda path: encoded(path) if path == SPEECH else blank(32))
    valid = {"inputs": inputs, "parameters": case.parameters}
    bodies = [valid | extra, valid | {"parameters": case.parameters | extra}]
    if isinstance(inputs, dict):
        bodies.append(valid | {"inputs": inputs | extra})
    for body in bodies:
        reply = client.post(task, json=body)
        assert (reply.status_code, name[:80] in reply.text or "JSON object" in reply.text) == (400, True)


@pytest.fixture
def hub_client(client):
    """Makes Hugging Face's own client for a model, which reaches it through a port of its own."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = client.post(self.path.strip("/"), body, headers=dict(self.headers))
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

    with HTTPServer(("127.0.0.1", 0), Relay) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield lambda name: InferenceClient(f"http://127.0.0.1:{server.server_port}/{name}", token="none")
        server.shutdown()
        thread.join()


def test_hugging_faces_client_works(hub_client):
    def ask(task, *args, **kwargs):
        return getattr(hub_client(task), task.replace("-", "_"))(*args, **kwargs)

    labels, picture = LABELS["candidate_labels"], base64.b64decode(blank(32))
    assert ask("token-classification", TEXT, aggregation_strategy="simple")[0].entity_group
    assert len(ask("fill-mask", "a [MASK]", targets=["a", "b"], top_k=1)) == 1
    assert ask("feature-extraction", LONG, truncate=True).shape == (1, 64, 16)
    assert {one.label for one in ask("zero-shot-classification", TEXT, labels)} == set(labels)
    assert {one.label for one in ask("zero-shot-image-classification", picture, labels)} == set(labels)
    assert ask("object-detection", picture, threshold=0.0)[0].box
    assert ask("image-segmentation", CAT)[0].mask.size == Image.open(CAT).size
    assert len(ask("audio-classification", SPEECH, top_k=1, function_to_apply="sigmoid")) == 1
    assert ask("automatic-speech-recognition", SPEECH).text
    assert ask("document-question-answering", picture, "sum?", word_boxes=BOXES, doc_stride=4)[0].answer
    with wave.open(io.BytesIO(hub_client("text-to-audio").text_to_speech(TEXT))) as speech:
        assert (speech.getframerate(), speech.getnframes() > 0) == (16_000, True)
