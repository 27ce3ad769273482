"""Compares every causal family that can be built tiny with transformers' `generate`, on one rank and on more.

On two ranks it rewrites each family's row in docs/families.csv as it goes. It fails on a wrong or failed one.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

from benchmarks.tiny_families import causal_families, save_tiny
from loadbay.config import CONFIG_NAME
from loadbay.engine.follower import start_ranks
from loadbay.failures import errors, summary
from loadbay.models.backends.deepspeed.loading import load
from loadbay.models.backends.deepspeed.model_check import check_model
from loadbay.models.llm.engine import Engine
from tests.support.configs import read_config

TABLE = Path(__file__).parents[1] / "docs/families.csv"
COLUMNS = ("family", "one_rank", "two_ranks", "transformers")
PROMPTS = [[5, 9, 190, 31, 7, 7, 80, 3, 11, 150, 42, 8, 64, 99], [17, 4]]
NEW_TOKENS = 6
CHUNK = 5
FAULTS = ("WRONG", "FAILS")

Answer = tuple[list[int], torch.Tensor]
"""The new tokens, and the logits that each was chosen from."""


def generated(folder: Path, prompts: list[list[int]] = PROMPTS) -> list[Answer]:
    answers = []
    for prompt in prompts:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA leaves out the cap.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids))
        answers.append((output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)))
    return answers


def served(engine: Engine, prompts: list[list[int]] = PROMPTS) -> list[Answer]:
    """The prompts share steps, and are read in parts, where the engine allows each."""
    chunk = CHUNK if engine.max_step_tokens < engine.max_length else engine.max_step_tokens
    unread = dict(enumerate(prompts))
    rows: dict[int, list[torch.Tensor]] = {key: [] for key in unread}
    while keys := [key for key in unread if len(rows[key]) < NEW_TOKENS][: engine.max_sequences]:
        for key, row in zip(keys, engine.step({key: unread[key][:chunk] for key in keys}), strict=True):
            unread[key] = unread[key][chunk:]
            if not unread[key]:
                unread[key] = [int(row.argmax())]
                rows[key].append(row)
    engine.free(list(unread))
    return [([int(row.argmax()) for row in one], torch.stack(one)) for one in rows.values()]


def outcome(
    folder: Path, ranks: int, expected: list[Answer], prompts: list[list[int]] = PROMPTS, **keys: Any
) -> str:
    """One cell of the table. For several ranks, this process must be rank 0 of as many."""
    entry = {
        "path": str(folder),
        "task": "text-generation",
        "backend": "deepspeed",
        "dtype": "float32",
    } | keys
    launch = {"parallelType": "tp", "torchrun": {"nproc-per-node": ranks}} if ranks > 1 else {}
    (folder / CONFIG_NAME).write_text(yaml.safe_dump({**launch, "models": {"chat": entry}}))
    spec = read_config(folder, CONFIG_NAME, lambda _: {}).specs["chat"]
    try:
        checked = check_model(spec)
        if checked.plan is None:
            return f"refused: {errors(checked.failures)[0].message}"
        engine = load(spec, torch.device("cpu"))
        try:
            answers = served(engine, prompts)
        finally:
            engine.close()
    except Exception as error:
        return f"FAILS: {summary(error)}"
    for (tokens, logits), (right_tokens, right_logits) in zip(answers, expected, strict=True):
        if tokens != right_tokens or (logits - right_logits).abs().max() > 2e-3 * right_logits.abs().max():
            return "WRONG"
    if ranks == 1:
        return f"equal, {checked.plan.runner}"
    split = checked.plan.split
    return f"equal, by {split.by}{' and experts' * split.experts}" if split else "equal, run whole"


def read_rows() -> dict[str, list[str]]:
    """Each family's other columns."""
    with TABLE.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {family: cells for family, *cells in rows}


def read_table() -> dict[str, list[str]]:
    """Each family's outcomes on one rank and on two."""
    return {family: cells[:2] for family, cells in read_rows().items()}


def write_row(family: str, cells: list[str]) -> None:
    """Also drops the families that transformers no longer has."""
    rows = read_rows() | {family: [*cells, transformers.__version__]}
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows([name, *rows[name]] for name in sorted(causal_families()) if name in rows)


def compare(family: str, ranks: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            expected = generated(save_tiny(Path(folder), family))
        except Exception as error:
            print(f"{family} | not built: {summary(error)[:200]}", flush=True)
            return ["not built", "not built"]
        cells = [outcome(Path(folder), count, expected) for count in (1, ranks)]
    print(" | ".join([family, *cells]), flush=True)
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench --families", description=__doc__)
    parser.add_argument("families", nargs="*", help="each a `model_type` (default: all)")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    start_ranks(arguments.ranks)
    has_fault = False
    for family in arguments.families or causal_families():
        cells = compare(family, arguments.ranks)
        has_fault |= any(cell.startswith(FAULTS) for cell in cells)
        if arguments.ranks == 2:
            write_row(family, cells)
    return has_fault


if __name__ == "__main__":
    sys.exit(main())
