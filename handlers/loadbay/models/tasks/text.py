"""The `text-classification` and `text-embedding` tasks."""

import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch.nn.functional import normalize

from loadbay.answer import Answer, Counted
from loadbay.config import ModelSpec
from loadbay.failures import Failure, listed
from loadbay.model import BadRequest, Model, Request
from loadbay.models.backends.settings.pooling import Pooling
from loadbay.models.tasks.activations import require_finite
from loadbay.models.tasks.bodies import noting_a_cut
from loadbay.models.tasks.classification import TopClasses, logit_rows, main_output
from loadbay.models.tasks.fields import is_read_by_class, known_fields
from loadbay.models.tasks.forward import call, refuse_meta
from loadbay.models.tasks.signature import takes_one_dict, unfilled
from loadbay.models.tasks.task import Task
from loadbay.models.tasks.text_options import INPUT_OPTIONS, NO_OPTIONS, TextOptions
from loadbay.models.tasks.texts import NAMES, Text, content_of, split_options, texts_in
from loadbay.models.tasks.tokens import FIELDS, Encoder, Tokens, arguments, length_of
from loadbay.models.tasks.trees import describe
from loadbay.models.tasks.warmup import (
    batching_agrees,
    has_default_step,
    probe_passes,
    sample_file,
    verify_model,
)

_TEXTS_PER_CALL = 32
# Attention may take memory by the square of a call's width.
_SQUARED_TOKENS_PER_CALL = 16 * 512**2
_MOST_SCORES = 1 << 18
_HUGGING_FACE_CLIENT = re.compile(r"\bhf_hub/|@huggingface/inference")


@dataclass(frozen=True)
class Asked:
    """What `postprocess` needs to know of a request."""

    options: TextOptions = NO_OPTIONS
    texts: Sequence[Text] = ()
    is_one: bool = False
    """Its text was not in a list."""
    compares: bool = False
    """It wants the similarity of its first text to each of the others."""


_PLAIN = Asked()


class _OneText(dict[str, torch.Tensor]):
    asked = _PLAIN


class _Texts(list[Tokens]):
    asked = _PLAIN


class _Vectors(Counted):
    asked = _PLAIN


def asked_of(value: Any) -> Asked:
    """What the request behind an input or an output asked for. One that a class made has the defaults."""
    return value.asked if isinstance(value, _OneText | _Texts | _Vectors) else _PLAIN


class TextTask(Task):
    """An input is one text's tokens and its output is one vector. A list of texts gives lists of them."""

    calls_forward = True
    sample: ClassVar[Mapping[str, Any]] = {"text": "This sentence warms the model up."}
    input_names: tuple[str, ...] = NAMES
    extras: tuple[str, ...] = ("prompt_name",)
    """The fields that it reads with each text."""
    output_options: tuple[str, ...] = ()

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._sample_file = sample_file(spec)
        # The warm-up finds out whether the module takes batches and padding, or needs one length.
        self._can_batch = self._can_pad = False
        self._fixed_length = 0

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.spec, self.device, self.processing)

    @abstractmethod
    def _vectors(self, output: Any, mask: torch.Tensor) -> list[torch.Tensor]:
        """One call's output as a vector for each text."""

    @abstractmethod
    def _results(self, vectors: list[torch.Tensor], asked: Asked) -> list[Any]:
        """One request's vectors as its results."""

    def obstacle(self, module: Any) -> str | None:
        if takes_one_dict(module):
            return None
        given = arguments(module, dict.fromkeys(FIELDS, torch.empty(0)))
        return unfilled(module, f"tensors: {listed(FIELDS)}", given if isinstance(given, dict) else ())

    def preprocess(self, request: Request) -> Tokens | list[Tokens]:
        lenient, names = is_read_by_class(self, request), (*INPUT_OPTIONS, *self.output_options)
        content = self._content(request, lenient, (*names, "parameters"))
        data, given = split_options(content, (*self.input_names, *self.extras), names, lenient)
        asked = self._asked(data, TextOptions.read(given) if given else NO_OPTIONS, lenient)
        tokens, request.was_cut = self._encoder.encode(asked.texts, asked.options)
        found = _OneText(tokens[0]) if asked.is_one else _Texts(tokens)
        found.asked = asked
        return found

    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        texts = [
            self._encoder.encode([Text(one)], NO_OPTIONS)[0][0] if isinstance(one, str) else one
            for given in inputs
            for one in (given if isinstance(given, list) else [given])
        ]
        lengths = list(map(length_of, texts))
        found: dict[int, torch.Tensor] = {}
        for group in self._groups(lengths):
            found.update(zip(group, self._run(module, [texts[index] for index in group]), strict=True))
        outputs, start = [], 0
        for one in inputs:
            own = range(start, start + (len(one) if isinstance(one, list) else 1))
            vectors = _Vectors((found[index] for index in own), sum(lengths[index] for index in own))
            vectors.asked = asked_of(one)
            has_options = not vectors.asked.options.model_fields_set.isdisjoint(self.output_options)
            outputs.append(vectors if isinstance(one, list) or has_options else vectors[0])
            start = own.stop
        return outputs

    def postprocess(self, output: Any) -> Any:
        refuse_meta(output)
        if not isinstance(output, list) or not all(isinstance(one, torch.Tensor) for one in output):
            return self._results([flat(output)], _PLAIN)[0]
        asked = asked_of(output)
        results = self._results(list(map(flat, output)), asked)
        return results[0] if asked.is_one else counted_as(output, results)

    def answer(self, result: Any, request: Request) -> Answer:
        return noting_a_cut(super().answer(result, request), request)

    @torch.inference_mode()
    def warm_up(self, model: Model) -> bool:
        if not (has_default_step(model, "inference") and has_default_step(model, "postprocess")):
            self.output_options = ()  # They would not get through the class's own steps.
        if callable(model.module):
            self._probe(model.module)
        return self._verify(model)

    def _content(self, request: Request, lenient: bool, options: Sequence[str]) -> Any:
        return content_of(request, (*self.input_names, *self.extras), lenient, options)

    def _asked(self, data: Any, options: TextOptions, lenient: bool) -> Asked:
        found = texts_in(data, self.extras, lenient)
        return Asked(options, found) if isinstance(found, list) else Asked(options, [found], is_one=True)

    def _verify(self, model: Model) -> bool:
        sample = {**self.sample, "truncate": True}  # A model may read fewer tokens than the sample has.
        return verify_model(self, model, self._sample_file, Request(sample))

    def _probe(self, module: Any) -> None:
        run = partial(self._run, module)
        even = [self._encoder.random(7, seed) for seed in range(3)]
        uneven = [self._encoder.random(length, length) for length in (2, 33, 12)]
        if not probe_passes(lambda: [run([one]) for one in uneven]):
            # A trace can fix the length too, and then takes only texts padded to it.
            self._fixed_length = self._encoder.max_length
            if not probe_passes(lambda: run(even[:1])):
                self._fixed_length = 0
        self._can_batch = self.spec.batch is not False and batching_agrees(run, even, module)
        self._can_pad = self._can_batch and batching_agrees(run, uneven, module)

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """The texts of each call. Sorting puts similar lengths together, so that there is little to pad."""
        group: list[int] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            width = max(lengths[index], self._fixed_length)
            room = min(_TEXTS_PER_CALL, _SQUARED_TOKENS_PER_CALL // width**2) if self._can_batch else 1
            if group and (len(group) >= room or not (self._can_pad or lengths[group[0]] == lengths[index])):
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def _run(self, module: Any, texts: list[Tokens]) -> list[torch.Tensor]:
        batch = self._encoder.padded(texts, self._fixed_length)
        mask = batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
        if self._encoder.gives_types:
            batch.setdefault("token_type_ids", torch.zeros_like(mask))
        return self._vectors(call(module, arguments(module, batch)), mask)


def flat(vector: Any) -> torch.Tensor:
    return torch.as_tensor(vector, dtype=torch.float32, device="cpu").detach().reshape(-1)


def counted_as(output: Any, results: list[Any]) -> list[Any]:
    """The results with the output's count of tokens, which a class's own `inference` does not give."""
    return Counted(results, output.tokens) if isinstance(output, Counted) else results


class TextClassification(TextTask):
    extras = ("text_pair", "prompt_name")
    output_options = ("top_k", "function_to_apply", "raw_scores")

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._top_classes = TopClasses(spec, self.processing)

    @torch.inference_mode()
    def warm_up(self, model: Model) -> bool:
        verified = super().warm_up(model)
        self._top_classes.activation.look_for_sigmoid(model.module, partial(self._verify, model))
        return verified

    def warnings(self) -> list[Failure]:
        return self._top_classes.warnings()

    def _vectors(self, output: Any, mask: torch.Tensor) -> list[torch.Tensor]:
        return logit_rows(output, len(mask))

    def _results(self, vectors: list[torch.Tensor], asked: Asked) -> list[Any]:
        options = asked.options
        top_k = (options.top_k or sys.maxsize) if "top_k" in options.model_fields_set else self.spec.top_k
        if len(vectors) > 1 and sum(min(top_k, len(one)) for one in vectors) > _MOST_SCORES:
            raise BadRequest(
                f"An answer holds at most {_MOST_SCORES:,} scores. Lower `top_k`, or send fewer texts."
            )
        return [self._top_classes(one, top_k, options.activation) for one in vectors]

    def answer(self, result: Any, request: Request) -> Answer:
        """Hugging Face's clients take the first of a list of results, even for one text."""
        is_one = isinstance(result, list) and bool(result) and isinstance(result[0], Mapping)
        nests = is_one and _HUGGING_FACE_CLIENT.search(request.headers.get("user-agent", ""))
        return super().answer([result] if nests else result, request)


class TextEmbedding(TextTask):
    output_options = ("normalize", "dimensions", "encoding_format")
    _module_normalizes = False

    @cached_property
    def _pooling(self) -> Pooling:
        return Pooling(self.processing.settings.sentence)

    def _asked(self, data: Any, options: TextOptions, lenient: bool) -> Asked:
        inputs = data.get("inputs") if isinstance(data, Mapping) else None
        if not isinstance(inputs, Mapping) or "source_sentence" not in inputs or not self.output_options:
            return super()._asked(data, options, lenient)
        fields = known_fields(inputs, ["source_sentence", "sentences"], lenient=lenient)
        others = fields.get("sentences")
        if not isinstance(others, list) or not others:
            raise BadRequest("`sentences` lists the texts to compare with `source_sentence`.")
        joined = super()._asked({**data, "inputs": [inputs["source_sentence"], *others]}, options, lenient)
        return Asked(options, joined.texts, compares=True)

    def _probe(self, module: Any) -> None:
        super()._probe(module)
        samples = [self._encoder.random(7, seed) for seed in range(2)]
        self._module_normalizes = probe_passes(
            lambda: all(abs(float(self._run(module, [one])[0].norm()) - 1) < 5e-3 for one in samples)
        )

    def _vectors(self, output: Any, mask: torch.Tensor) -> list[torch.Tensor]:
        pooled, by_token = ("sentence_embedding", "text_embeds"), ("last_hidden_state", "token_embeddings")
        names = (*by_token, *pooled) if "pooling" in self.spec.model_fields_set else (*pooled, *by_token)
        states = main_output(output, *names).float()
        if states.dim() not in (2, 3) or states.shape[:-1] != mask.shape[: states.dim() - 1]:
            raise TypeError(
                f"An embedder returns [texts, width] or [texts, tokens, width], not {describe(states)}."
            )
        if states.dim() == 2:
            return list(states)
        return list(self._pooling.to(states.device)(states, mask.to(states.device)))

    def _results(self, vectors: list[torch.Tensor], asked: Asked) -> list[Any]:
        vectors = [self._finished(one, asked.options) for one in vectors]
        if asked.compares:
            return _similarities(
                vectors[0], torch.stack(vectors[1:]), self.processing.settings.sentence.similarity
            )
        return [one.tolist() for one in vectors]

    def _finished(self, vector: torch.Tensor, options: TextOptions) -> torch.Tensor:
        require_finite(vector, "embeddings")
        sentence = self.processing.settings.sentence
        if options.normalize is False and self._module_normalizes:
            raise BadRequest("`normalize` cannot be false, since this model's own graph scales its vectors.")
        if options.normalize is None and "normalize" not in self.spec.model_fields_set:
            # As in sentence-transformers, a vector that is cut after its last layer stays shorter than 1.
            vector = (normalize(vector, dim=0) if sentence.normalize else vector)[: sentence.width]
        else:
            vector = vector[: sentence.width]
            if sentence.normalize if options.normalize is None else options.normalize:
                vector = normalize(vector, dim=0)
        if options.dimensions not in (None, len(vector)):
            raise BadRequest(f"`dimensions`: this model's vectors have {len(vector)}, and are not shortened.")
        return vector


def _similarities(source: torch.Tensor, others: torch.Tensor, kind: str) -> list[float]:
    if kind == "cosine":
        return (normalize(others, dim=1) @ normalize(source, dim=0)).tolist()
    if kind.startswith("dot"):
        return (others @ source).tolist()
    distances: torch.Tensor = torch.linalg.vector_norm(
        others - source, 1 if kind == "manhattan" else 2, dim=1
    )
    return (-distances).tolist()
