"""Fits texts to the number of tokens that the model reads, and bounds the tokens of a whole request."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from loadbay.model import BadRequest
from loadbay.models.backends.settings import usable_positions
from loadbay.models.tasks.fitting.run import MAX_ANSWER_VALUES, Run, refuse_over
from loadbay.models.tasks.fitting.windows import read_in_windows

MAX_TOKENS = 131_072

_TOKENS = "tokens for the model to read"
_NO_LIMIT = 10**9  # transformers writes 1e30 for a limit that it does not know
_LENGTH_IF_UNKNOWN = 2048
# A token that is cut off must still be found, which costs about this part of reading it.
_CUT_TOKEN_COST = 1 / 16
# `fill-mask` writes the whole text again for each candidate, which itself costs as much as some tokens.
_MAX_FILLED_TOKENS, _CANDIDATE_COST = 4_000_000, 32
_USUAL_TOP_K = 5
_MAX_SPOKEN_TOKENS = 4096
_MAX_LABEL_TOKENS = 16_384
_USUAL_DOC_STRIDE = 256


def positions_of(model: Any) -> int | None:
    return usable_positions(getattr(model.config.get_text_config(), "max_position_embeddings", None))


def fit_tagging(run: Run) -> None:
    limit, counts = _limit(run), _counts(run, run.each_input)
    stride = run.parameters.get("stride")
    if stride is None:
        refuse_over(sum(counts), MAX_TOKENS, _TOKENS)
        if max(counts) > limit:
            read_in_windows(run.pipeline, limit)
    else:
        step = _step(limit - run.pipeline.tokenizer.num_special_tokens_to_add(), stride, "stride")
        refuse_over(sum(one if one <= limit else one * limit / step for one in counts), MAX_TOKENS, _TOKENS)


def fit_zero_shot(run: Run) -> None:
    hypotheses = _counts(run, _hypotheses(run, "This example is {}."), special=False)
    special = run.pipeline.tokenizer.num_special_tokens_to_add(pair=True)
    limit = _limit(run)
    if max(hypotheses) + special >= limit:
        raise BadRequest(f"A label has {max(hypotheses):,} tokens, and the model reads {limit:,} in all.")
    texts = _counts(run, run.each_input, special=False)
    _fit(run, [text + one + special for text in texts for one in hypotheses], "A text with its label")


def fit_labels(run: Run, template: str = "This is a photo of {}.") -> None:
    """For a model that compares labels with an image or a sound. A label is never cut."""
    counts, limit = _counts(run, _hypotheses(run, template)), _limit(run)
    if max(counts) > limit:
        raise BadRequest(f"A label has {max(counts):,} tokens, and the model reads {limit:,}.")
    refuse_over(max(counts) * len(counts), _MAX_LABEL_TOKENS, "tokens of padded labels")


def fit_masks(run: Run) -> None:
    tokenizer, parameters = run.pipeline.tokenizer, run.parameters
    counts = _fit(run, _counts(run, run.each_input))
    if run.was_cut:
        parameters["tokenizer_kwargs"] = {"truncation": True}
    targets = parameters.get("targets", [])
    vocabulary = tokenizer.get_vocab() if targets else {}
    for target in targets:  # The pipeline would score the target's first token in its place.
        ids = tokenizer(target, add_special_tokens=False)["input_ids"]
        if target not in vocabulary and (len(ids) != 1 or ids == [tokenizer.unk_token_id]):
            raise BadRequest(f"The target `{target[:80]}` is not one token of the model's vocabulary.")
    top_k = min(parameters.get("top_k", _USUAL_TOP_K), len(targets) or _NO_LIMIT)
    filled = sum(
        min(count, text.count(tokenizer.mask_token)) * top_k * (count + _CANDIDATE_COST)
        for text, count in zip(run.each_input, counts, strict=True)
    )
    refuse_over(filled, _MAX_FILLED_TOKENS, "tokens of filled texts, one for each mask and each of `top_k`")


def fit_features(run: Run) -> None:
    counts = _fit(run, _counts(run, run.each_input))
    width = getattr(run.pipeline.model.config.get_text_config(), "hidden_size", 1)
    refuse_over(sum(counts) * width, MAX_ANSWER_VALUES, "numbers in its answer")
    run.parameters["truncation"] = run.was_cut


def fit_speech(run: Run) -> None:
    semantic = getattr(getattr(run.pipeline.model, "generation_config", None), "semantic_config", None)
    if semantic:  # Bark
        own = getattr(semantic, "max_input_semantic_length", None) or semantic["max_input_semantic_length"]
        run.max_length = min(own, run.max_length or own)
    counts = _fit(run, _counts(run, run.each_input))
    refuse_over(sum(counts), _MAX_SPOKEN_TOKENS, "tokens to speak")
    if run.was_cut and not semantic:  # Bark's processor cuts by itself.
        run.parameters["preprocess_params"] = {"truncation": True, "max_length": _limit(run)}


def fit_table(run: Run) -> None:
    """Its parts are counted one by one, since TAPAS's tokenizer cannot encode a table that is too long."""
    tokenizer, table = run.pipeline.tokenizer, run.inputs["table"]
    texts = [run.inputs["query"], *table, *(cell for column in table.values() for cell in column)]
    count = 2 + sum(max(1, len(tokenizer.tokenize(text))) for text in texts)  # with [CLS] and [SEP]
    _fit(run, [count], "The table with its query")
    run.parameters["truncation"] = run.was_cut


def fit_document(run: Run) -> None:
    """The pipeline reads the words in windows, each of which repeats the question."""
    limit, parameters = _limit(run), run.parameters
    size = parameters.get("max_seq_len", limit)
    if size > limit:
        raise BadRequest(f"`max_seq_len` is {size:,}, and the model reads {limit:,} tokens.")
    tokenizer, words = run.pipeline.tokenizer, [word for word, _ in run.inputs.get("word_boxes", [])]
    question, count = (len(tokenizer.tokenize(text)) for text in (run.inputs["question"], " ".join(words)))
    room = size - question - tokenizer.num_special_tokens_to_add(pair=True)
    if count >= room:
        step = _step(room, parameters.get("doc_stride", min(size // 2, _USUAL_DOC_STRIDE)), "doc_stride")
        refuse_over(count * size / step, MAX_TOKENS, _TOKENS)


def fit_decision(run: Run) -> None:
    """The state may be read again for each question."""
    state, *questions = _counts(run, [str(run.inputs["state"]), *map(str, run.inputs["questions"].values())])
    refuse_over(state * len(questions) + sum(questions), MAX_TOKENS, _TOKENS)
    _check_prompts(run, lambda prepared: [inputs["input_ids"] for inputs, _ in prepared["prompts"]])


def fit_chat(run: Run) -> None:
    """An answer that the model did not end itself counts as cut."""
    _check_prompts(run, lambda prepared: [prepared["input_ids"]] if "input_ids" in prepared else [])
    forward, end = run.pipeline.forward, run.pipeline.model.generation_config.eos_token_id
    ends = end if isinstance(end, list) else [end]

    def noting_the_end(prepared: Any, **parameters: Any) -> Any:
        output = forward(prepared, **parameters)
        tokens = output.get("generated_sequence")
        if hasattr(tokens, "shape") and "stop_sequence" not in run.parameters:
            run.was_cut |= tokens.reshape(-1)[-1].item() not in ends
        return output

    run.pipeline.forward = noting_the_end


def _check_prompts(run: Run, prompts_in: Callable[[Mapping[str, Any]], list[Any]]) -> None:
    """Refuse long prompts in `forward`: only there has the template been applied, and images counted."""
    forward, limit = run.pipeline.forward, min(positions_of(run.pipeline.model) or MAX_TOKENS, MAX_TOKENS)

    def checked(prepared: Mapping[str, Any], **parameters: Any) -> Any:
        longest = max((ids.shape[-1] for ids in prompts_in(prepared)), default=0)
        if longest > limit:
            raise BadRequest(f"The prompt has {longest:,} tokens, and the model reads {limit:,}.")
        return forward(prepared, **parameters)

    run.pipeline.forward = checked


def _limit(run: Run) -> int:
    """The most tokens that the model reads. The run's tokenizer is told, since pipelines cut by its limit."""
    tokenizer = run.pipeline.tokenizer
    own = int(min(tokenizer.model_max_length, positions_of(run.pipeline.model) or _NO_LIMIT))
    limit = run.max_length or (own if own < _NO_LIMIT else _LENGTH_IF_UNKNOWN)
    if limit != tokenizer.model_max_length:
        run.pipeline.tokenizer = copy(tokenizer)
        run.pipeline.tokenizer.model_max_length = limit
    return limit


def _counts(run: Run, texts: Sequence[str], *, special: bool = True) -> list[int]:
    encode = run.pipeline.tokenizer
    return [len(encode(text, add_special_tokens=special, verbose=False)["input_ids"]) for text in texts]


def _fit(run: Run, counts: list[int], what: str = "A text") -> list[int]:
    """The lengths that the model will read."""
    limit = _limit(run)
    if max(counts) > limit:
        run.cut(f"{what} has {max(counts):,} tokens, and the model reads {limit:,}.", "max_length")
    kept = [min(count, limit) for count in counts]
    refuse_over(sum(kept) + (sum(counts) - sum(kept)) * _CUT_TOKEN_COST, MAX_TOKENS, _TOKENS)
    return kept


def _hypotheses(run: Run, usual: str) -> list[str]:
    template = run.parameters.get("hypothesis_template", usual)
    return [template.format(label) for label in run.parameters.get("candidate_labels", [""])]


def _step(room: int, overlap: int, name: str) -> int:
    """How many tokens each window adds."""
    if overlap >= room:
        raise BadRequest(f"A window has room for {max(0, room):,} tokens, and `{name}` is {overlap:,}.")
    return room - overlap
