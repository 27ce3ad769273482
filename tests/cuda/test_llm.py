"""Language models on a real GPU."""

import pytest
import torch

from loadbay.models.backends.deepspeed.communication import join_group
from loadbay.models.ranks.all_reduce import Reduction, all_reduce, replaying
from loadbay.models.ranks.process_group import open_store
from loadbay.models.ranks.rank_calls import RankState
from loadbay.models.ranks.rank_group import RankGroup
from tests.support.engines import assert_equals_transformers, engine_for
from tests.support.llms import tiny


@pytest.mark.parametrize("family", ["llama", "opt", "gpt_neox", "gpt2"])
def test_one_rank_equals_transformers(tmp_path, family):
    model = tiny(tmp_path / "model", family)
    before = torch.cuda.memory_allocated()
    engine = engine_for(model, device="cuda:0")
    assert torch.cuda.memory_allocated() - before >= engine.weight_bytes
    assert_equals_transformers(engine, model)
    engine.close()


def test_a_group_of_one_reduces_over_nccl(llm_extra):
    device, group = torch.device("cuda", 0), RankGroup()
    join_group(RankState(group, device), open_store(group), shm=False)
    values = torch.arange(4.0, device=device)
    with replaying([Reduction(4, torch.float32, True)] * 2, 1, 1, device):
        all_reduce(values)
        all_reduce(values)
    assert values.tolist() == [0, 1, 2, 3]
    assert "nccl" in torch.distributed.get_backend()
