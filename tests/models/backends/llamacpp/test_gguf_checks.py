import struct
import subprocess
import sys
from contextlib import suppress

import pytest
import transformers  # noqa: F401 (scripts/test-oldest leaves out the files that import it)
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from loadbay.checks.offline import examine
from loadbay.checks.plan import estimate
from loadbay.cli import app
from loadbay.files.formats.gguf import Damaged, Unreadable, read_header
from loadbay.frontends.torchserve.checks import TorchServe
from tests.support.configs import inspect, read_config
from tests.support.ggufs import ascii_model, write_gguf


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ascii_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def sound(source):
    return write_gguf(source, source / "sound.gguf", "Q8_0")


def problems(archive, entry="path: m.gguf"):
    archive.config(f"models: {{m: {{{entry}}}}}")
    return [
        (one.kind, one.message) for one in examine(archive.folder, TorchServe()).failures if one.model == "m"
    ]


def test_the_header_is_read_as_the_gguf_package_reads_it(sound):
    from gguf import GGUFReader

    reference, header = GGUFReader(sound), read_header(sound)
    wanted = {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    assert (header.values.keys(), len(header.tensor_names)) == (wanted.keys(), len(reference.tensors))
    assert header.values["tokenizer.ggml.tokens"].count == len(wanted["tokenizer.ggml.tokens"])
    assert list(header.values["tokenizer.ggml.token_type"]) == wanted["tokenizer.ggml.token_type"]
    assert all(header.values[key] == value for key, value in wanted.items() if not isinstance(value, list))


@given(st.data())
def test_a_file_cut_anywhere_is_damaged(sound, data):
    content = sound.read_bytes()
    length = data.draw(st.integers(4, 8000) | st.integers(4, len(content) - 1))
    sound.with_name("cut.gguf").write_bytes(content[:length])
    with pytest.raises(Damaged):
        read_header(sound.with_name("cut.gguf"))


@given(st.lists(st.tuples(st.integers(0, 6000), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_a_changed_header_raises_only_our_errors(sound, edits):
    content = bytearray(sound.read_bytes())
    for place, new in edits:
        content[place : place + len(new)] = new
    sound.with_name("changed.gguf").write_bytes(content)
    with suppress(Damaged, Unreadable):
        assert read_header(sound.with_name("changed.gguf")).size == len(content)


@pytest.mark.parametrize(
    ("rest", "limit"),
    [
        (struct.pack("<QQ", 0, 2**60), "65,536 keys"),
        (struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**40), "2,000,000 strings"),
        (struct.pack("<QQQ", 0, 1, 100 << 20), "64 MiB"),
    ],
)
def test_a_header_past_a_limit_is_refused(tmp_path, rest, limit):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF\x03\0\0\0" + rest)
        file.truncate(200 << 20)
    with pytest.raises(Unreadable, match=limit):
        read_header(tmp_path / "m.gguf")


def test_a_cut_file_is_named(archive, sound):
    archive.write("m.gguf", sound.read_bytes()[:-1])
    [(kind, message)] = problems(archive)
    assert (kind, "cut short" in message) == ("artifact_corrupt", True)


def test_a_split_set_needs_every_part_and_starts_at_the_first(archive, source):
    write_gguf(source, archive.folder / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(archive.folder.glob("*.gguf"))
    assert problems(archive, f"path: {first.name}") == []
    assert "not the first part" in problems(archive, f"path: {second.name}")[0][1]
    third.write_bytes(third.read_bytes()[:-40])
    assert f"{third.name} is a damaged" in problems(archive, f"path: {first.name}")[0][1]
    second.unlink()
    [(kind, message)] = problems(archive, f"path: {first.name}")
    assert (kind, second.name in message) == ("artifact_missing", True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "llama-of-tomorrow"}, "`llama-of-tomorrow`, which the installed llama.cpp lacks"),
        ({"change": lambda writer: writer.add_type("adapter")}, "an adapter"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(archive, source, options, words):
    write_gguf(source, archive.folder / "m.gguf", **options)
    [(kind, message)] = problems(archive)
    assert (kind, words in message) == ("artifact_format", True)


@pytest.mark.parametrize(
    "key",
    [
        *("dtype: float16", "optimize: true", "isolate: false", "tokenizer: .", "device: cuda"),
        *("max_length: 257", "generation_config: {min_new_tokens: 2}"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(archive, sound, key):
    [(_, message)] = problems(archive, f"path: {sound}, {key}")
    assert key.partition(":")[0].replace("generation_config", "min_new_tokens") in message


def test_the_plan_counts_the_weights_the_cache_and_the_process(archive, sound):
    archive.config(f"batchSize: 3\nmodels: {{m: {{path: {sound}}}}}")
    size = estimate(read_config(archive.folder).specs["m"])
    # 3 sequences of 256 tokens; 2 layers; keys and values; 2 heads of 16 numbers; 2 bytes
    assert (size.weight_bytes, size.cache_bytes) == (sound.stat().st_size, 3 * 256 * 2 * 2 * 2 * 16 * 2)
    assert size.process_bytes > 0


def test_the_check_imports_neither_torch_nor_llama_cpp(archive, sound):
    archive.config(f"models: {{m: {{path: {sound}}}}}")
    command = [sys.executable, "-X", "importtime", "-c", "from loadbay.cli import app; app()", "check", "."]
    run = subprocess.run(command, cwd=archive.folder, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert imported & {"gguf", "torch", "xllamacpp", "transformers"} == {"gguf"}


def test_init_writes_an_entry_for_a_file_of_any_name_and_for_one_on_the_hub(archive, sound, monkeypatch):
    archive.write("blob", sound.read_bytes())
    monkeypatch.chdir(archive.folder)
    assert CliRunner().invoke(app, ["init", "blob", "owner/name/chat.gguf"]).exit_code == 0
    specs = inspect(archive.folder).config.specs
    found = {name: (spec.backend, spec.task) for name, spec in specs.items()}
    assert found == dict.fromkeys(["blob", "chat"], ("llamacpp", "text-generation"))


def test_a_file_without_a_suffix_needs_no_backend(archive, sound):
    archive.write("sha256-0a1b", sound.read_bytes())
    assert problems(archive, "path: sha256-0a1b") == []
