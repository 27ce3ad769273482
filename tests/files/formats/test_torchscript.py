from contextlib import suppress
from io import BytesIO
from zipfile import ZipFile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadbay.files.formats.pickles import Pickle
from loadbay.files.formats.torchscript import DamagedArchive, read_index
from loadbay.files.formats.zips import OverLimit

LINEAR = torch.nn.Linear(4, 4)
FILE = torch.jit.script(LINEAR).save_to_buffer()
PICKLE = ZipFile(BytesIO(FILE)).read("archive/data.pkl")


def damaged(original):
    edits = st.dictionaries(st.integers(0, len(original) - 1), st.integers(0, 255), min_size=1, max_size=4)
    return edits.map(lambda new: bytes(new.get(place, byte) for place, byte in enumerate(original)))


def test_the_index_gives_the_place_of_each_weight():
    index = read_index(BytesIO(FILE))
    record = index.records["data/0"]
    assert FILE[record.offset :][: record.size] == LINEAR.weight.detach().numpy().tobytes()
    assert (index.version, index.weight_bytes) == (3, 80)


def test_a_record_that_claims_its_neighbours_bytes_is_refused():
    buffer = BytesIO(FILE)
    with ZipFile(buffer, "a") as archive:
        entry = archive.getinfo("archive/data/0")
        entry.file_size = entry.compress_size = 256
        archive.comment = b"rewrites the directory"
    with pytest.raises(DamagedArchive, match="data/0"):
        read_index(buffer)


@given(st.sampled_from([torch.bool, torch.bfloat16, torch.int32, torch.complex128]), st.data())
def test_a_view_needs_the_bytes_up_to_its_last_element(dtype, data):
    start, step = data.draw(st.integers(0, 299)), data.draw(st.integers(1, 400))
    module = torch.nn.Identity()
    module.register_buffer("view", torch.zeros(300, dtype=dtype)[start::step])
    [(_, tensor)] = read_index(BytesIO(torch.jit.script(module).save_to_buffer())).tensors()
    assert tensor.needed_bytes == (range(start, 300, step)[-1] + 1) * module.view.element_size()


@given(damaged(FILE))
def test_a_damaged_file_is_refused_or_its_records_lie_within_it(data):
    with suppress(DamagedArchive, OverLimit):
        records = read_index(BytesIO(data)).records.values()
        assert all(record.compressed or record.offset + record.size <= len(data) for record in records)


@given(damaged(PICKLE))
def test_a_damaged_pickle_is_refused_or_keeps_its_tensors_when_renamed(data):
    try:
        pickle = Pickle(data)
    except ValueError:
        return
    renamed = Pickle(pickle.with_key_prefix("x/"))
    assert [tensor.key for tensor in renamed.tensors] == [f"x/{tensor.key}" for tensor in pickle.tensors]
