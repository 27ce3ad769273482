"""The `text-ranking` task: a cross-encoder scores each text together with the query."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.model import BadRequest, Model, Request
from loadbay.models.tasks.activations import Activation
from loadbay.models.tasks.bodies import require_body
from loadbay.models.tasks.classification import logit_rows, main_output
from loadbay.models.tasks.forward import refuse_meta
from loadbay.models.tasks.text import Asked, TextTask, asked_of, counted_as, flat
from loadbay.models.tasks.text_options import TextOptions
from loadbay.models.tasks.texts import Text, check_texts

_FORM = 'Send JSON such as {"query": "a question", "texts": ["one answer", "another"]}.'


class TextRanking(TextTask):
    """An input is a list of pairs' tokens, and its output a list of their logits."""

    sample = {"query": "What is this?", "texts": ["A sample.", "It warms the model up."]}  # noqa: RUF012
    input_names = ("query", "texts")
    output_options = ("top_n", "return_text", "raw_scores")

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._activation = Activation(spec, self.processing)
        self._score_tokens = list(self.processing.settings.sentence.score_tokens)

    def postprocess(self, output: Any) -> list[dict[str, Any]]:
        refuse_meta(output)
        return counted_as(output, self._results(list(map(flat, output)), asked_of(output)))

    @torch.inference_mode()
    def warm_up(self, model: Model) -> bool:
        verified = super().warm_up(model)
        self._activation.look_for_sigmoid(model.module, partial(self._verify, model))
        return verified

    def _probe(self, module: Any) -> None:
        super()._probe(module)
        if self._score_tokens and not self.processing.is_built_from_settings:
            self._can_batch = False  # An exported language model gives a whole vocabulary for each token.

    def _content(self, request: Request, lenient: bool, options: Sequence[str]) -> Any:
        if len(request.files) > 1:
            raise BadRequest(_FORM)
        require_body(request)
        return request.json()

    def _asked(self, data: Any, options: TextOptions, lenient: bool) -> Asked:
        if not isinstance(data, Mapping):
            raise BadRequest(_FORM)
        query, texts, prompt_name = data.get("query"), data.get("texts"), data.get("prompt_name")
        if (
            not isinstance(query, str)
            or not isinstance(texts, list)
            or not all(isinstance(one, str) for one in texts)
        ):
            raise BadRequest(_FORM)
        if not isinstance(prompt_name, str | None):
            raise BadRequest("`prompt_name` should be a string.")
        check_texts(texts, [query] * len(texts), may_be_blank=True)
        return Asked(options, [Text(query, text, prompt_name) for text in texts])

    def _vectors(self, output: Any, mask: torch.Tensor) -> list[torch.Tensor]:
        if not self._score_tokens:
            return logit_rows(output, len(mask))
        logits = main_output(output, "logits")
        if logits.dim() == 3:
            lasts = (mask.sum(1) - 1).clamp(max=logits.shape[1] - 1).tolist()
            logits = torch.stack([row[last] for row, last in zip(logits, lasts, strict=True)])
        # A graph may have picked the tokens itself.
        return logit_rows(logits if logits[0].numel() <= 2 else logits[:, self._score_tokens], len(mask))

    def _results(self, vectors: list[torch.Tensor], asked: Asked) -> list[Any]:
        options = asked.options
        scored = [self._scored(vector, options.activation) for vector in vectors]
        # Sorted by the logits, since a sigmoid rounds high ones to the same score.
        order = sorted(range(len(scored)), key=lambda index: -scored[index][0])[: options.top_n]
        results: list[dict[str, Any]] = [{"index": index, "score": scored[index][1]} for index in order]
        for result in results if options.return_text else ():
            result["text"] = asked.texts[result["index"]].text_pair
        return results

    def _scored(self, vector: torch.Tensor, activation: str | None) -> tuple[float, float]:
        """A pair's relevance before and after the activation. Of two classes, the second means relevant."""
        if len(vector) > 2:
            message = f"A ranker gives a pair one score or two, but this model gives {len(vector)}."
            hint = "Use a cross-encoder, or send `text_pair` to the task text-classification."
            where = self.spec.where("task")
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, stage="warmup", hint=hint, where=where))
        if not self._activation.are_scores(vector):
            vector = vector.double() if len(vector) == 1 else vector.double().diff()
        return float(vector[-1]), float(self._activation(vector, activation)[-1])
