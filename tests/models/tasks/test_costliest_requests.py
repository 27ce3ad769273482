"""Under a cap of 2 GiB, the costliest request that each task's limits allow leaves the process alive."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from demo.photographs import CAT
from tests.models.backends.transformers.test_pipelines import CASES
from tests.support import faults
from tests.support import hf_models as tiny
from tests.support.sounds import sound_file, video_file

CAP = 2 << 30
MOST_BYTES = 6_500_000  # TorchServe's default `max_request_size`
OVER_MAX_RESPONSE_SIZE = 500
WORKER = """
import json, os, pathlib, sys, time
if sys.argv[2]:
    pathlib.Path(sys.argv[2], "cgroup.procs").write_text(str(os.getpid()))
from loadbay.testing import Client
with Client(sys.argv[1]) as client:
    for line in sys.stdin:
        name, path = json.loads(line)
        start = time.monotonic()
        reply = client.post(name, pathlib.Path(path).read_bytes())
        peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        said = reply.content[:200].decode(errors="replace") if reply.status_code > 200 else ""
        status, reply = reply.status_code, None
        print(json.dumps([name, status, peak, round(time.monotonic() - start), said]), flush=True)
"""


def picture(width, height, mode="1", kind="PNG", **options):
    Image.new(mode, (width, height)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def body(inputs, **parameters):
    request = {"inputs": inputs, "parameters": parameters}
    return json.dumps(request, default=lambda file: base64.b64encode(file).decode()).encode()


def labels(count):
    return [f"a{chr(97 + at % 26)}{chr(97 + at // 26)}" for at in range(count)]


def requests():
    """A model, a body, and the status that it gets."""
    turned = Image.Exif()
    turned[0x0112] = 6
    largest, half = picture(8000, 8000, "RGBA", exif=turned, compress_level=1), picture(8000, 4000)
    Image.open(CAT).resize((8000, 4000)).save(photograph := io.BytesIO(), "JPEG")
    stretched = photograph.getvalue()
    silence = sound_file(np.zeros(1800 * 16_000, np.float32), "flac", "flac")
    page, words = picture(8000, 8000), [["a", [0, 0, 9, 9]]] * 10_000
    yield "tensor", b"[%b0]" % (b"0," * (MOST_BYTES // 2)), OVER_MAX_RESPONSE_SIZE
    yield "tensor", b"[%b[0]]" % (b"[0]," * 800_000), 200
    yield "classifier", largest, 200
    yield "classifier", picture(8000, 8000, "CMYK", "JPEG", progressive=True), 200
    yield "classifier", picture(4000, 4000, "RGBA", "JPEG2000"), 200
    yield "classifier", picture(8000, 8000, "RGBA", "WEBP", lossless=True, method=0), 200
    yield "vit", largest, 200
    yield "object-detection", body([page] * 8), 400
    yield "object-detection", largest, 200
    yield "image-feature-extraction", body([half] * 2), 200
    yield "zero-shot-image-classification", body(page, candidate_labels=labels(256)), 200
    yield (
        "zero-shot-object-detection",
        body(picture(4096, 4096), candidate_labels=labels(64), threshold=0),
        200,
    )
    yield "keypoint-matching", body([stretched] * 2), 200
    yield "image-segmentation", picture(3273, 3273), 200
    yield "many-classes", picture(962, 962), 200
    yield "depth-estimation", picture(3162, 3162), OVER_MAX_RESPONSE_SIZE
    yield (
        "document-question-answering",
        body({"image": page, "question": "a", "word_boxes": words}, top_k=4096),
        200,
    )
    yield (
        "image-text-to-text",
        body({"images": page, "text": "<image>"}, max_new_tokens=400, num_beams=16),
        200,
    )
    yield "video", video_file([np.zeros((1000, 2000, 3), np.uint8)] * 100), 200
    yield "automatic-speech-recognition", silence, 200
    yield "whisper", body(silence, max_new_tokens=2, num_beams=1), 200
    yield "audio-classification", silence, 400
    yield "audio-classification", body(silence, truncation=True), 200
    yield "zero-shot-audio-classification", body(silence, truncation=True, candidate_labels=labels(256)), 200
    yield "token-classification", body("." * 1_000_000), 400
    yield "token-classification", body("." * 131_000), OVER_MAX_RESPONSE_SIZE
    yield (
        "zero-shot-classification",
        body(["." * 1000] * 4, candidate_labels=labels(256), truncation=True),
        200,
    )
    yield "fill-mask", body("[MASK]" * 4000, top_k=4096), 400
    yield "fill-mask", body(["[MASK]" * 62] * 11, top_k=59), OVER_MAX_RESPONSE_SIZE
    yield "feature-extraction", body(["." * 3900] * 256, truncation=True), 200
    yield "text-to-audio", body(["a" * 62] * 64), 200
    question = {"type": "noul", "instructions": "Is it?"}
    yield "decision", body({"state": "a" * 400, "questions": dict.fromkeys(labels(256), question)}), 200


@pytest.fixture
def group(monkeypatch):
    """Where no cgroup can be made, the peak that the process reports must do."""
    monkeypatch.setattr(faults, "MEMORY_LIMIT", CAP)
    yield (made := faults._child_cgroup()) or ""
    if made:
        made.rmdir()


def save_models(folder):
    models = {task: {"path": task, "task": task} for task in CASES}
    for task, case in CASES.items():
        case.save(folder / task)
    tiny.vit(folder / "vit", "ForImageClassification")
    tiny.videomae(folder / "video")
    tiny.whisper(folder / "whisper")
    tiny.segformer(folder / "many-classes", num_labels=150)
    torch.jit.script(torch.nn.Identity()).save(folder / "tensor.pt")
    pooling = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    torch.jit.script(pooling).save(folder / "classifier.pt")
    models |= {name: {"path": name} for name in ("vit", "video", "whisper", "many-classes")}
    models |= {
        "tensor": {"path": "tensor.pt"},
        "classifier": {"path": "classifier.pt", "task": "image-classification"},
    }
    (folder / "model-config.yaml").write_text(yaml.safe_dump({"models": models}))


@pytest.mark.long
def test_the_costliest_requests_are_answered_or_refused_within_the_cap(tmp_path, group):
    save_models(tmp_path / "models")
    lines, wanted = [], []
    for number, (name, content, status) in enumerate(requests()):
        (file := tmp_path / f"{number}.body").write_bytes(content)
        lines.append(json.dumps([name, str(file)]))
        wanted.append([name, status])

    command = [sys.executable, "-c", WORKER, tmp_path / "models", group]
    worker = subprocess.run(command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=False)

    print(worker.stdout)
    assert worker.returncode == 0
    results = [json.loads(line) for line in worker.stdout.splitlines() if line.startswith('["')]
    assert [result[:2] for result in results] == wanted
    assert max(result[2] for result in results) < CAP
