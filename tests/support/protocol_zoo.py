"""A small model of each kind that the Open Inference Protocol and gRPC treat differently."""

import io

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.archives import Archive

CLASSES = """
    from loadbay import Response

    class Shout(Model):
        def preprocess(self, request):
            return request.body

        def postprocess(self, body):
            if body == b"refuse":
                return Response("Not that.", status=422)
            if body == b"refuse at length":
                raise BadRequest("\\N{SNOWMAN}" * 4000)
            return body.decode().upper() if body.isascii() else body[::-1]

    class Echo(Model):
        def preprocess(self, request):
            return {"body": request.text, "headers": dict(request.headers), "files": list(request.files)}

    class Count(Model):
        def preprocess(self, request):
            return int(request.body)

        def postprocess(self, last):
            for number in range(abs(last)):
                yield f"{number};"
            if last < 0:
                raise ValueError("It cannot count backwards.")

    class Gate(Model):
        '''Notes each request in `entered`, and holds it until the file that it names exists.'''

        def preprocess(self, request):
            with open(self.options["entered"], "a") as entered:
                print(request.text, file=entered)
            while not os.path.exists(request.text):
                time.sleep(0.01)
            return "passed"
"""
HANDLER = """
    def handle(rows, context):
        return rows and [{"got": str(row.get("body") or row["data"].decode())} for row in rows]
"""
MODELS = {
    "double": "{path: double.pt, warmup: {shape: [1, 2]}}",
    "same": "{path: same.pt}",
    "pair": "{path: pair.pt, warmup: [{shape: [1, 3]}, {shape: [1], dtype: int64}]}",
    "mood": "{path: mood.pt, task: text-classification, tokenizer: tokenizer.json, labels: [bad, good]}",
    "colour": "{path: colour.pt, task: image-classification, size: 8, labels: [red, green, blue]}",
    "shout": "{class: 'mine:Shout'}",
    "echo": "{class: 'mine:Echo'}",
    "count": "{class: 'mine:Count'}",
    "gate": "{class: 'mine:Gate', options: {entered: ENTERED}}",
    "old": "{handler: old.py}",
    "either": "{split: {double: 1}}",
    "broken": "{path: broken.pt, required: false}",
}


class Pair(torch.nn.Module):
    def forward(self, values, times):
        return {"scaled": values * times[:, None], "next": times + 1}


class Mood(torch.nn.Module):
    def forward(self, input_ids, attention_mask):
        return torch.stack([((input_ids == word) * attention_mask).sum(1) for word in (2, 3)], 1).float()


class Colour(torch.nn.Module):
    def forward(self, pixels):
        return pixels.mean((2, 3))


def build(folder, *names, head=""):
    """With these models of `MODELS`, or with all."""
    archive = Archive(folder)
    archive.scaler("double.pt")
    archive.truncated("broken.pt")
    for name, module in {
        "same": torch.nn.Identity(),
        "pair": Pair(),
        "mood": Mood(),
        "colour": Colour(),
    }.items():
        torch.jit.script(module.eval()).save(str(folder / f"{name}.pt"))
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "bad": 2, "good": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    archive.classes(CLASSES)
    archive.write("old.py", HANDLER)
    entries = "".join(f"  {name}: {MODELS[name]}\n" for name in names or MODELS)
    archive.config(f"{head}\nmodels:\n{entries}".replace("ENTERED", str(folder.parent / "entered")))
    return folder


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), colour).save(file, "PNG")
    return file.getvalue()
