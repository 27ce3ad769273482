"""A private interface that has gone is a `version_mismatch` that names its package."""

from functools import partial

import pytest

from loadbay.failures import LoadError
from loadbay.models.backends.deepspeed.autotp import autotp
from loadbay.models.backends.deepspeed.native_ops import build_op
from loadbay.models.ranks.rank_group import Place
from tests.support.engines import engine_for
from tests.support.llms import tiny


def assert_mismatch(work, dotted_name):
    with pytest.raises(LoadError) as raised:
        work()
    [failure] = raised.value.failures
    package, *_, name = dotted_name.split(".")
    assert (failure.kind, failure.details["package"]) == ("version_mismatch", package)
    assert name in failure.message + failure.cause


@pytest.mark.parametrize(
    "name",
    ["transformers.core_model_loading.rename_source_key", "transformers.PreTrainedModel._init_weights"],
)
def test_a_load_names_what_transformers_lacks(tmp_path, monkeypatch, name):
    model = tiny(tmp_path / "model")
    monkeypatch.delattr(name)
    assert_mismatch(partial(engine_for, model), name)


def test_the_split_names_what_deepspeed_lacks(monkeypatch):
    monkeypatch.delattr(name := "deepspeed.module_inject.auto_tp.AutoTP.tp_parser")
    assert_mismatch(partial(autotp, {}, None, Place(0, 2)), name)


def test_the_build_of_an_op_names_what_torch_lacks(monkeypatch):
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    monkeypatch.delattr(name := "torch.utils.cpp_extension._get_build_directory")
    assert_mismatch(partial(build_op, ShareMemCommBuilder()), name)
