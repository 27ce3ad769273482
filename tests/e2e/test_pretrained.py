"""Each pretrained model, through real TorchServe, against plain transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
import transformers
import yaml
from PIL import Image, ImageOps

from demo import models, photographs
from tests.support.hf_models import SPEECH, assert_same
from tests.support.sounds import sound_file

pytestmark = pytest.mark.long

TOLERANCE = 1e-4
# Beside the demo's own, with their tasks left to be inferred
OTHERS = {"speech": "openai/whisper-tiny", "rank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
# Colour, grey and alpha; PNG and JPEG; smaller and larger than the model's input.
PICTURES = [
    photographs.FOLDER / name
    for name in (
        *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
        *("coffee.png", "coins.png", "color.png", "grass.png", "gravel.png", "hubble_deep_field.jpg"),
        *("ihc.png", "logo.png", "microaneurysms.png", "moon.png", "motorcycle_left.png", "page.png"),
        *("motorcycle_right.png", "retina.jpg", "rocket.jpg", "text.png"),
    )
]
# Of very different lengths, so that a batch is padded. Most are from novels in the public domain.
TEXTS = [
    "Call me Ishmael.",  # Herman Melville
    "Marley was dead: to begin with.",  # Charles Dickens
    "It was the best of times, it was the worst of times.",
    "Bah! Humbug!",
    "God bless us, every one!",
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife.",  # Jane Austen
    "She is tolerable, but not handsome enough to tempt me.",
    "I declare after all there is no enjoyment like reading!",
    "There was no possibility of taking a walk that day.",  # Charlotte Brontë
    "Reader, I married him.",
    "Curiouser and curiouser!",  # Lewis Carroll
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do",
    "All children, except one, grow up.",  # J. M. Barrie
    "The horror! The horror!",  # Joseph Conrad
    "Christmas won't be Christmas without any presents",  # Louisa May Alcott
    "There is no place like home.",  # L. Frank Baum
    "Beware; for I am fearless, and therefore powerful.",  # Mary Shelley
    "There is nothing more deceptive than an obvious fact.",  # Arthur Conan Doyle
    "Longtemps, je me suis couché de bonne heure.",  # Marcel Proust
    "吾輩は猫である。",  # Natsume Sōseki
    "Wonderful",
    "The plot drags, the jokes fall flat, and the ending makes no sense. " * 60,  # Over 512 tokens.
]


@pytest.fixture(scope="module")
def server(frontend, tmp_path_factory):
    folder = models.assemble(tmp_path_factory.mktemp("demo"))
    config = yaml.safe_load((folder / "model-config.yaml").read_text())
    traced = models.traced("embed")
    config["models"] |= {name: {"path": path} for name, path in OTHERS.items()}
    config["models"]["traced"] = {
        "path": str(traced / "model.pt"),
        "task": "text-embedding",
        "tokenizer": str(traced / "tokenizer"),
    }
    for name, length in {"sentiment": 512, "embed": 256, "traced": 512}.items():
        config["models"][name]["max_length"] = length
    (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
    with frontend.serve(folder, tmp_path_factory.mktemp("server")) as server:
        server.wait_until_loaded()
        yield server


@pytest.fixture(scope="module")
def answers(server):
    """Every answer by model and input. They are asked for at once and shuffled, so batches mix models."""

    def ask(question):
        model, body = question
        if isinstance(body, str):
            headers = {"Content-Type": "text/plain; charset=utf-8"}
            answer = server.post(model, data=body.encode(), headers=headers)
        else:
            answer = server.post(model, data=body.read_bytes())
        assert answer.status_code == 200, answer.text
        return answer.json()

    questions = [("resnet", picture) for picture in PICTURES]
    questions += [(model, text) for model in ("sentiment", "embed", "traced") for text in TEXTS]
    random.Random(0).shuffle(questions)
    with ThreadPoolExecutor(16) as clients:
        return dict(zip(questions, clients.map(ask, questions), strict=True))


def assert_same_classes(answer, expected, given):
    assert [one["label"] for one in answer] == [one["label"] for one in expected], given
    scores = [one["score"] for one in expected]
    assert [one["score"] for one in answer] == pytest.approx(scores, abs=TOLERANCE), given


def test_resnet_agrees_with_transformers(answers):
    repository = models.REPOSITORIES["resnet"]
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(repository)
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    for picture in PICTURES:
        image = ImageOps.exif_transpose(Image.open(picture)).convert("RGB")
        with torch.no_grad():
            scores, classes = model(**processor(image, return_tensors="pt")).logits[0].softmax(0).topk(5)
        expected = [
            {"label": model.config.id2label[index], "score": score}
            for index, score in zip(classes.tolist(), scores.tolist(), strict=True)
        ]
        assert_same_classes(answers["resnet", picture], expected, picture.name)


def test_sentiment_agrees_with_transformers(answers):
    classify = transformers.pipeline("text-classification", models.REPOSITORIES["sentiment"], device="cpu")
    for text in TEXTS:
        assert_same_classes(answers["sentiment", text], classify(text, top_k=None, truncation=True), text)


@pytest.mark.parametrize(("name", "max_length"), [("embed", 256), ("traced", 512)])
def test_embeddings_agree_with_transformers(answers, name, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.REPOSITORIES["embed"])
    model = transformers.AutoModel.from_pretrained(models.REPOSITORIES["embed"])
    for text in TEXTS:
        with torch.no_grad():
            ids = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
            tokens = model(**ids).last_hidden_state[0]
        expected = torch.nn.functional.normalize(tokens.mean(0), dim=0).tolist()
        assert answers[name, text] == pytest.approx(expected, abs=TOLERANCE), text


def test_names_agree_with_the_pipeline(server):
    texts = ["Ada Lovelace lived in London.", *TEXTS[:3]]
    pipeline = transformers.pipeline("token-classification", "dslim/bert-base-NER", device="cpu")
    assert_same(server.post("names", json=texts).json(), pipeline(texts, aggregation_strategy="first"))


def test_speech_in_a_wav_file_agrees_with_the_pipeline(server):
    answer = server.post("speech", data=SPEECH.read_bytes()).json()
    pipeline = transformers.pipeline("automatic-speech-recognition", OTHERS["speech"], device="cpu")
    assert answer == pipeline(soundfile.read(SPEECH, dtype="float32")[0])
    assert "today" in answer["text"]


def test_a_name_after_token_512_is_found(server):
    text = "the weather was mild and nothing happened. " * 80 + "Ada Lovelace lived in London."
    found = server.post("names", json=text).json()
    assert [text[one["start"] : one["end"]] for one in found] == ["Ada Lovelace", "London"]


def test_speech_after_30_seconds_is_heard(server):
    speech = soundfile.read(SPEECH, dtype="float32")[0]
    samples = np.concatenate([speech, np.zeros(30 * 16_000, np.float32), speech])
    answer = server.post("speech", data=sound_file(samples, codec="pcm_f32le")).json()
    pipeline = transformers.pipeline("automatic-speech-recognition", OTHERS["speech"], device="cpu")
    wanted = pipeline(samples, return_timestamps=True)
    assert (answer, len(wanted["chunks"]) > 1) == ({"text": wanted["text"]}, True)


def test_a_cross_encoder_finds_the_text_that_answers(server):
    answer = server.post("rank", json={"query": "Who was dead?", "texts": TEXTS[:5]}).json()
    assert [len(answer), answer[0]["index"]] == [5, 1]


def test_one_worker_holds_every_model_and_only_the_truncated_one_fails(server, answers):
    (worker,) = server.get("_status").json()["workers"]
    working = dict.fromkeys(
        ["resnet", "sentiment", "embed", "names", "palette", "album", "traced", *OTHERS], "ready"
    )
    assert worker["models"] == {**working, "truncated": "failed"}
    assert server.get("_ready").status_code == 200
