"""Finds how to run and split a model, by comparing its twin's logits with those of transformers' `generate`.

A wrong split or cache often has the right shapes, so nothing but numbers can show it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.models.llm.checks.architecture import Architecture, without_numbers
from loadbay.models.llm.checks.twin import copy_of, random_model, twin_configs
from loadbay.models.llm.imports import import_transformers
from loadbay.models.llm.load_plan import Proof, RunnerName, Split
from loadbay.models.llm.packed_runner import make_runner
from loadbay.models.llm.rope import depends_on_length
from loadbay.models.llm.split_experts import expert_modules
from loadbay.models.llm.split_rows import split_head
from loadbay.models.llm.splitting import SplitByHeads, layer_splitter, layers_of
from loadbay.models.ranks.all_reduce import recording, replaying
from loadbay.models.ranks.rank_group import Place
from loadbay.models.ranks.simulated_ranks import run_as_ranks

log = logging.getLogger("loadbay")

_PROMPT = (11, 5, 29, 7, 7, 23, 3, 17, 13)
_NEW_TOKENS = 3
_FIRST_CHUNK = 6
_TOLERANCE = 3e-4  # of the largest logit


@dataclass(frozen=True)
class _Twin:
    model: Any
    """Never run or split, since either may change it."""
    tokens: list[int]
    """The prompt, and what `generate` wrote."""
    logits: torch.Tensor


def prove(architecture: Architecture, ranks: int, by_heads: SplitByHeads) -> Proof:
    """Raises `LoadError` for a model that cannot be run right."""
    if (twin := _make_twin(architecture, ranks)) is None:
        return Proof(has_twin=False)
    runners: list[RunnerName] = [] if depends_on_length(architecture.config) else ["packed", "chunked"]
    runners += ["stepwise", "uncached"]
    runner = next((one for one in runners if _is_right(twin, one, lambda: [copy_of(twin.model)])), None)
    if runner is None:
        family = architecture.config.model_type
        message = f"A small random {family} model gives other text here than in `generate`."
        raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint="Load it in a `class` of your own."))
    for split in _splits(twin, architecture, ranks):
        parts: list[Any] = []
        if _is_right(twin, runner, partial(_split, twin, split, ranks, by_heads, parts)):
            tensors = _smaller_tensors(twin.model, parts[0])
            if any(".*." in name for name in tensors):
                return Proof(runner, replace(split, tensors=tensors))
    return Proof(runner)


def prove_loaded(model: Any, runner: RunnerName) -> None:
    """For a model that has no twin: the same comparison on its real weights. Raises `LoadError`."""
    expected = _generate(model)
    logits = _run(expected, runner, model).float()
    tolerance = max(_TOLERANCE, 4 * torch.finfo(model.dtype).eps)
    if (logits - expected.logits).abs().max() > tolerance * expected.logits.abs().max():
        message = f"This {model.config.model_type} model gives other text here than in `generate`."
        raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint="Load it in a `class` of your own."))


def _make_twin(architecture: Architecture, ranks: int) -> _Twin | None:
    names = {without_numbers(name) for name in architecture.tensors}
    for config in twin_configs(architecture, ranks):
        try:
            model = random_model(config)
            if model is None or {without_numbers(name) for name in model.state_dict()} != names:
                continue
            twin = _generate(model)
        except LoadError:
            raise
        except Exception as error:  # Each family rejects a config in its own way.
            log.debug("loadbay: a twin does not run: %s", summary(error))
            if config is not architecture.config:
                continue
            message = f"transformers cannot generate text with this {config.model_type} config."
            hint = "Restore the model's own config.json, or load it in a `class` of your own."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, cause=summary(error))) from None
        if twin.logits.isfinite().all():
            return twin
    return None


def _generate(model: Any) -> _Twin:
    running = copy_of(model)
    vocabulary = running.get_input_embeddings().weight.shape[0]
    prompt = torch.tensor([_PROMPT], device=running.device) % vocabulary
    running.generation_config = import_transformers().GenerationConfig(
        max_new_tokens=_NEW_TOKENS, use_cache=True, output_logits=True, return_dict_in_generate=True
    )
    output = running.generate(prompt, attention_mask=torch.ones_like(prompt))
    return _Twin(model, output.sequences[0].tolist(), torch.cat(output.logits))


def _splits(twin: _Twin, architecture: Architecture, ranks: int) -> Iterator[Split]:
    """The splits to try, best first."""
    if ranks == 1:
        return
    counts = [one.num_experts for one in expert_modules(twin.model)]
    for experts in (True, False) if counts and min(counts) >= ranks else (False,):
        if ranks <= architecture.kv_heads:
            yield Split("heads", experts)
        yield Split("rows", experts, _linears_run_once(twin))


def _linears_run_once(twin: _Twin) -> frozenset[str]:
    """The linear modules, by their names within a layer, through which a step passes each token once."""
    model, owned, used = copy_of(twin.model), Counter[str](), Counter[str]()

    def count(name: str, linear: Any, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> None:
        # A subclass may do more than its matrix does.
        is_plain = inputs and isinstance(output, torch.Tensor) and output.shape[:-1].numel() == len(_PROMPT)
        is_plain = is_plain and torch.allclose(torch.nn.Linear.forward(linear, inputs[0]), output, atol=1e-5)
        used[name] += 1 if is_plain else len(owned) * 1000

    for _, layer in layers_of(model):
        for name, module in layer.named_modules():
            if isinstance(module, torch.nn.Linear) and not any(part.isdigit() for part in name.split(".")):
                owned[name] += 1
                module.register_forward_hook(partial(count, name))
    with torch.inference_mode():
        model(input_ids=torch.tensor([twin.tokens[: len(_PROMPT)]]))
    return frozenset(name for name in owned if owned[name] == used[name])


def _split(twin: _Twin, split: Split, ranks: int, by_heads: SplitByHeads, parts: list[Any]) -> list[Any]:
    for rank in range(ranks):
        model, place = copy_of(twin.model), Place(rank, ranks)
        split_layer = layer_splitter(model, split, place, by_heads)
        for _, layer in layers_of(model):
            split_layer(layer)
        split_head(model, place)
        parts.append(model)
    return parts


def _smaller_tensors(whole: Any, part: Any) -> frozenset[str]:
    sizes = {name: tensor.numel() for name, tensor in whole.named_parameters()}
    smaller = (name for name, tensor in part.named_parameters() if tensor.numel() < sizes.get(name, 0))
    return frozenset(map(without_numbers, smaller))


def _is_right(twin: _Twin, runner: RunnerName, make_parts: Callable[[], list[Any]]) -> bool:
    try:
        logits, *_ = run_as_ranks([partial(_run, twin, runner, part) for part in make_parts()])
        error = float((logits - twin.logits).abs().max() / twin.logits.abs().max())
    except LoadError:
        raise
    except (Exception, SystemExit) as raised:  # DeepSpeed calls `exit` on some shapes.
        log.debug("loadbay: the twin fails as %s: %s", runner, summary(raised))
        return False
    log.debug("loadbay: the twin differs by %g as %s", error, runner)
    return error < _TOLERANCE


def _run(twin: _Twin, name: RunnerName, model: Any) -> torch.Tensor:
    """The logits from which each new token was chosen, found by the steps that a scheduler would take."""
    runner = make_runner(name, model, model.device)
    prompt, written = twin.tokens[: len(_PROMPT)], twin.tokens[len(_PROMPT) : -1]
    chunks = [prompt[:_FIRST_CHUNK], prompt[_FIRST_CHUNK:]] if name in ("packed", "chunked") else [prompt]
    rows = []
    with torch.inference_mode():
        with recording(2) as reductions:
            runner.step({0: prompt[:2]})
        for chunk in [*chunks, *([token] for token in written)]:
            tokens = {0: prompt[2:4], 1: chunk} if runner.max_sequences > 1 else {1: chunk}
            with replaying(reductions, runner.tokens_to_run(tokens), len(tokens), model.device):
                rows.append(runner.step(tokens)[-1])
    return torch.stack(rows[-_NEW_TOKENS:])
