"""The `image-classification` task."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image

from loadbay.answer import Answer, encode
from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import SCORES, checked_parameters
from loadbay.failures import Failure
from loadbay.model import BadRequest, Model, Request
from loadbay.models.tasks.bodies import check_share, noting_a_cut
from loadbay.models.tasks.classification import TopClasses, logit_rows
from loadbay.models.tasks.fields import is_read_by_class
from loadbay.models.tasks.forward import call
from loadbay.models.tasks.image_input import MAX_PIXELS, decode_image, decoding_cost, is_animation, read_image
from loadbay.models.tasks.precision import Precision
from loadbay.models.tasks.signature import parameters, unfilled
from loadbay.models.tasks.task import Task
from loadbay.models.tasks.warmup import batching_agrees, has_default_step, sample_file, verify_model

# A request's parameters pass from step to step as this attribute of its tensors.
_PARAMETERS = "loadbay_parameters"


class ImageClassification(Task):
    calls_forward = True

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._top_classes = TopClasses(spec, self.processing)
        self._sample_file = sample_file(spec)
        self._mean = torch.tensor(spec.mean, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
        self._std = torch.tensor(spec.std, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
        self._can_batch = False
        self._takes_parameters = True
        self._precision = Precision()

    def obstacle(self, module: Any) -> str | None:
        first = [one.name for one in parameters(module)[:1]]
        return unfilled(module, "one tensor, a batch of images", first)

    def adapt_to(self, module: Any) -> None:
        self._precision = Precision(module)

    def warnings(self) -> list[Failure]:
        return self._top_classes.warnings()

    def preprocess(self, request: Request) -> torch.Tensor:
        """A normalised [channels, size, size] tensor."""
        edge, lenient = self.spec.resize or self.spec.size * 256 // 224, is_read_by_class(self, request)
        image, given = read_image(request, edge, lenient=lenient)
        parameters = self._valid(given) if given and not lenient else {}
        check_share(request, decoding_cost(image), MAX_PIXELS, "pixels")
        request.was_cut = is_animation(image)
        pixels = self._to_pixels(decode_image(image, "RGB" if len(self._mean) == 3 else "L"), edge)
        setattr(pixels, _PARAMETERS, parameters)
        return pixels

    def _valid(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise BadRequest("`parameters` is a JSON object.")
        if not self._takes_parameters:
            raise BadRequest("This model's class makes its own scores, so it takes no `parameters`.")
        try:
            return checked_parameters(given, SCORES, f"The task {self.spec.task}")
        except ValueError as error:
            raise BadRequest(str(error)) from None

    def _to_pixels(self, image: Image.Image, edge: int) -> torch.Tensor:
        size = self.spec.size
        if self.processing.to_pixels:
            return self.processing.to_pixels(image).to(self.device)
        width, height = (side * edge // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.Resampling[self.spec.interpolation.upper()])
        left, top = (width - size) // 2, (height - size) // 2
        pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + size, top + size))))
        tensor = torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32))
        return tensor.div_(255).sub_(self._mean).div_(self._std).to(self.device)

    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        """A vector of logits for each image."""
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, image in enumerate(inputs):
            groups[image.shape if self._can_batch else index].append(index)
        outputs: dict[int, torch.Tensor] = {}
        for group in groups.values():
            outputs.update(zip(group, self._run(module, [inputs[index] for index in group]), strict=True))
        for index, image in enumerate(inputs):
            setattr(outputs[index], _PARAMETERS, getattr(image, _PARAMETERS, {}))
        return [outputs[index] for index in range(len(inputs))]

    def postprocess(self, output: Any) -> Any:
        return self._top_classes(output, **getattr(output, _PARAMETERS, {}))

    def answer(self, result: Any, request: Request) -> Answer:
        return noting_a_cut(encode(result), request)

    @torch.inference_mode()
    def warm_up(self, model: Model) -> bool:
        self._takes_parameters = has_default_step(model, "inference") and has_default_step(
            model, "postprocess"
        )
        samples = [_noise(seed) for seed in range(3)]
        verify = partial(verify_model, self, model, self._sample_file, samples[0])
        verified = verify()
        self._top_classes.activation.look_for_sigmoid(model.module, verify)
        if verified and self.spec.batch is not False and callable(model.module):
            images = [self.preprocess(sample) for sample in samples]
            self._can_batch = batching_agrees(partial(self._run, model.module), images, model.module)
        return verified

    def _run(self, module: Any, images: list[torch.Tensor]) -> list[torch.Tensor]:
        # A class's own `preprocess` may already have added the batch dimension.
        batch = torch.cat([image if image.dim() == 4 else image[None] for image in images])
        return logit_rows(self._precision.call(partial(call, module), batch.to(self.device)), len(images))


def _noise(seed: int) -> Request:
    file = BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
        file, "PNG"
    )
    return Request(file.getvalue(), {"content-type": "image/png"})
