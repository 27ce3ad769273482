"""Each task in plain torch. All the peers run these steps, which also give the expected answers."""

import json
import os
import time
from io import BytesIO
from pathlib import Path

import numpy as np
import orjson
import torch


class OnnxSession:
    def __init__(self, file):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def __call__(self, *tensors):
        feed = {f"input{place}": tensor.numpy() for place, tensor in enumerate(tensors)}
        return torch.from_numpy(self.session.run(None, feed)[0])


class Tensor:
    def __init__(self, folder, dtype="float32", optimize=False, module=None, onnx=None):
        self.folder, self.dtype = Path(folder), getattr(torch, dtype)
        if onnx:
            self.module = OnnxSession(onnx)
            return
        self.module = (torch.jit.load(self.folder / "model.pt") if module is None else module).eval()
        if self.dtype != torch.float32:
            self.module.to(self.dtype)
        if optimize:
            tune = torch.jit.optimize_for_inference if self.dtype == torch.float32 else torch.jit.freeze
            self.module = tune(self.module)

    def decode(self, body):
        return orjson.loads(body)

    def preprocess(self, rows):
        return torch.tensor(rows, dtype=torch.float32)

    @torch.inference_mode()
    def inference(self, inputs):
        return self.module(torch.cat(inputs).to(self.dtype)).float().split(1)

    def postprocess(self, output):
        return output.tolist()

    def __call__(self, payloads):
        return list(map(self.postprocess, self.inference(list(map(self.preprocess, payloads)))))

    def answer(self, bodies):
        """For the servers that hand over each request's bytes."""
        return list(map(orjson.dumps, self(map(self.decode, bodies))))


class Ranked(Tensor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.labels = json.loads((self.folder / "index_to_name.json").read_text())

    def postprocess(self, output):
        scores = output.reshape(-1).softmax(0)
        best, indexes = scores.topk(min(5, len(scores)))
        pairs = zip(indexes.tolist(), best.tolist(), strict=True)
        return [{"label": self.labels[str(index)], "score": score} for index, score in pairs]


class ImageClassification(Ranked):
    MEAN = torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1)
    STD = torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1)

    def decode(self, body):
        return body

    def preprocess(self, file):
        from PIL import Image  # Here, so that a peer's workers hold only what their task needs.

        image = Image.open(BytesIO(file)).convert("RGB")
        width, height = (side * 256 // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        left, top = (width - 224) // 2, (height - 224) // 2
        pixels = np.asarray(image.crop((left, top, left + 224, top + 224))).transpose(2, 0, 1)
        tensor = torch.from_numpy(np.ascontiguousarray(pixels, np.float32))
        return tensor.div_(255).sub_(self.MEAN).div_(self.STD)[None]


class Text(Tensor):
    def __init__(self, *args, **kwargs):
        from tokenizers import Tokenizer

        super().__init__(*args, **kwargs)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer/tokenizer.json"))
        self.tokenizer.no_padding()

    def decode(self, body):
        return body.decode()

    def preprocess(self, text):
        return torch.tensor(self.tokenizer.encode(text).ids)

    @torch.inference_mode()
    def inference(self, inputs):
        ids = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
        mask = (ids != 0).long()  # 0 is [PAD] in BERT's vocabulary.
        return list(self.pool(self.module(ids, mask).float(), mask))

    def pool(self, output, mask):
        return output


class TextClassification(Text, Ranked):
    pass


class TextEmbedding(Text):
    def pool(self, output, mask):
        return torch.nn.functional.normalize((output * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Waiting(Tensor):
    def decode(self, body):
        return body

    def preprocess(self, text):
        return len(text)

    def inference(self, inputs):
        time.sleep(1)
        return inputs

    def postprocess(self, output):
        return [output]


TASKS = {
    "waiting": Waiting,
    "tensor": Tensor,
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
    "text-embedding": TextEmbedding,
}


def steps(task, **options):
    return TASKS[task](**options)
