import errno
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal.checkpoint import Checkpoint
from foveal.kernels.choice import choose_kernels
from foveal.kernels.cpu import memory
from foveal.kernels.matrix import CompositeMatrix, Matrix
from foveal.layers import weight_cache, weight_file
from foveal.layers.weight_cache import WeightCache
from foveal.layers.weights import Weights
from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.encoder.encoder import Encoder
from foveal.services.llm.engine import Engine
from foveal.settings import MIB, Settings
from support.conformance import BUILDERS
from support.encoding import embeddings, encode_request
from support.images import noise

PACKAGE = "foveal.families.smolvlm"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(tiny_vlm, folder):
    """A new cache on the same folder, as each start makes."""

    def start(checkpoint=tiny_vlm, quantization="int8"):
        kernels = choose_kernels("cpu", "float32", quantization=quantization)
        return WeightCache.of(str(folder), checkpoint, PACKAGE, "decoder", kernels)

    return start


def numbers(size=3000):
    return torch.arange(size, dtype=torch.int32)


def never(*_):
    raise AssertionError("The value should have come from the disk")


def entries(folder):
    return sorted(path for path in folder.glob("weights/*/*/*"))


def resident_bytes(tensor):
    """Of the mapping that starts at the tensor, which must be a file's."""
    mappings = Path("/proc/self/smaps").read_text()
    found = re.search(rf"^{tensor.data_ptr():x}-.* /.*\n(?:.*\n)*?Rss: +(\d+)", mappings, re.MULTILINE)
    return int(found[1]) * 1024


def forbid_reading_matrices(monkeypatch):
    read = Weights._read

    def guarded(self, source, index):
        tensor = read(self, source, index)
        assert tensor.dim() < 2 or "position" in source.name, f"{source.name} was read again"
        return tensor

    monkeypatch.setattr(Weights, "_read", guarded)


def answer(checkpoint, settings):
    engine = Engine(checkpoint, settings, fetch=None)
    sampling = Sampling(temperature=0, max_tokens=6, logprobs=2)
    engine.scheduler.add(engine.prepare(GenerateRequest(Prompt(tuple(range(100, 120))), sampling=sampling)))
    return [(out.token_ids, out.logprobs) for outputs in iter(engine.step, None) for _, out in outputs]


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
def test_a_second_start_reads_no_matrix_and_answers_as_one_without_a_cache(
    tiny_vlm, folder, monkeypatch, caplog, quantization
):
    settings = Settings("", device="cpu", quantization=quantization, cache_dir=str(folder), kv_cache_mb=8)
    with monkeypatch.context() as patch:
        patch.setattr(WeightCache, "of", lambda *_: None)
        expected = answer(tiny_vlm, settings)
    assert len(expected) == 6
    assert answer(tiny_vlm, settings) == expected
    forbid_reading_matrices(monkeypatch)
    assert answer(tiny_vlm, settings) == expected
    assert not [record for record in caplog.records if record.levelname == "WARNING"]  # Such as of unread tensors.


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "gemma4_moe" else pytest.mark.exhaustive) for name in BUILDERS]
)
def test_every_family_loads_from_the_cache_alone(name, tmp_path, folder, monkeypatch, caplog):
    (tmp_path / name).mkdir()
    checkpoint = BUILDERS[name](folder=tmp_path / name)
    sizes = {"kv_cache_mb": 2, "state_cache_mb": 4, "max_num_seqs": 8, "max_model_len": 512}
    settings = Settings("", device="cpu", quantization="int4", cache_dir=str(folder), **sizes)
    with monkeypatch.context() as patch:
        patch.setattr(WeightCache, "of", lambda *_: None)
        expected = answer(checkpoint, settings), Encoder(checkpoint, settings).tower_fingerprint
    for _ in range(2):
        assert (answer(checkpoint, settings), Encoder(checkpoint, settings).tower_fingerprint) == expected
        monkeypatch.setattr(weight_file, "encode", never)
    warnings = [record for record in caplog.records if record.levelname == "WARNING"]
    assert not [record for record in warnings if record.name.startswith(("foveal.families", "foveal.layers"))]


async def test_a_second_encoder_reads_no_matrix_even_for_its_fingerprint(tiny_vlm, folder, monkeypatch):
    settings = Settings("", device="cpu", dtype="float32", quantization="int8", cache_dir=str(folder))
    plain = Encoder(tiny_vlm, replace(settings, quantization=None))
    assert not entries(folder)
    first = Encoder(tiny_vlm, settings)
    rounding = Encoder(tiny_vlm, replace(settings, dtype="auto"))  # On a CPU with bfloat16, it packs its own matrices.
    forbid_reading_matrices(monkeypatch)
    second = Encoder(tiny_vlm, settings)
    request = encode_request(tiny_vlm, noise(64, 64), True)
    assert torch.equal(await embeddings(first, request), await embeddings(second, request))
    assert plain.tower_fingerprint == first.tower_fingerprint == second.tower_fingerprint
    assert plain.keys.item(request) != first.keys.item(request) == second.keys.item(request)
    assert rounding.keys.item(request) != first.keys.item(request)


def test_values_keep_their_types_strides_and_shared_tensors(start, folder):
    large = torch.randn(512, 512).to(torch.float8_e4m3fn).t()
    parts = Matrix(large, None, 512, 512), Matrix(large, torch.randn(9).bfloat16()[2::3], 512, 512)
    value = CompositeMatrix(torch.empty(0), torch.tensor(True), 1, 2, parts), [(3, "four", torch.half)]
    start().get("layer", lambda: value, set(), False)
    matrix, others = start().get("layer", never, set(), False)
    assert (type(matrix), others) == (CompositeMatrix, value[1])
    for found, given in zip((matrix, *matrix.parts), (value[0], *parts), strict=True):
        assert (found.inputs, found.outputs, found.bias is None) == (given.inputs, given.outputs, given.bias is None)
        for a, b in (found.weight, given.weight), (found.bias, given.bias):
            if b is not None:
                assert (a.dtype, a.stride(), a.data_ptr() % 64) == (b.dtype, b.stride(), 0)
                assert torch.equal(a.float(), b.float())
    assert entries(folder)[0].stat().st_size < 1.1 * large.nbytes


def test_a_hit_reports_the_tensors_that_were_read(start):
    first, second = {"earlier"}, set()
    start().get("layer", lambda: first.add("weight"), first, False)
    start().get("layer", never, second, False)
    assert second == {"weight"}


def test_a_key_that_is_asked_for_twice_has_two_values(start):
    cache = start()
    assert [cache.get("layer", lambda n=n: n, set(), False) for n in (1, 2)] == [1, 2]
    cache = start()
    assert [cache.get("layer", never, set(), False) for _ in range(2)] == [1, 2]


def test_the_first_start_maps_its_files_too_and_only_a_table_stays_on_disk(start, monkeypatch):
    monkeypatch.setattr(memory, "_has_huge_pages", lambda: False)
    descriptors = psutil.Process().num_fds()
    for make in (lambda: numbers(5 * MIB), never):
        cache = start()
        dense, table = (cache.get(f"{is_sparse}", make, set(), is_sparse) for is_sparse in (False, True))
        assert resident_bytes(dense) >= dense.nbytes
        assert resident_bytes(table) < table.nbytes / 4
        assert torch.equal(dense, numbers(5 * MIB))
        assert torch.equal(table, dense)
        assert psutil.Process().num_fds() <= descriptors


@pytest.mark.skipif(not memory._has_huge_pages(), reason="needs transparent huge pages")
def test_a_map_in_small_pages_is_copied(tmp_path):
    expected = numbers(2 * MIB).view(torch.uint8)
    with (tmp_path / "file").open("wb", buffering=0) as file:
        for page in expected.numpy().reshape(-1, 4096):
            file.write(page.data)
    with (tmp_path / "file").open("rb") as file:
        small = memory.map_file(file.fileno(), expected.nbytes, is_sparse=False)
    copy = memory.in_fastest_pages(small)
    assert copy.data_ptr() != small.data_ptr()
    assert copy.data_ptr() % memory.HUGE_PAGE == 0
    assert torch.equal(copy, expected)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-100],
    "less a block": lambda data: data[4096:],
    "a flipped bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "a block of zeros": lambda data: bytes(4096) + data[4096:],
    "swapped blocks": lambda data: data[4096:8192] + data[:4096] + data[8192:],
    "another structure": lambda data: data.replace(b"int32", b"int64"),
}


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(start, folder, caplog, damage, is_sparse):
    start().get("layer", numbers, set(), is_sparse)
    (path,) = entries(folder)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert torch.equal(start().get("layer", numbers, set(), is_sparse), numbers())
    assert "is damaged" in caplog.text
    assert torch.equal(start().get("layer", never, set(), is_sparse), numbers())


def test_a_file_under_another_entrys_name_is_not_read(start, folder):
    def load():
        cache = start()
        return [cache.get(key, lambda key=key: key, set(), False) for key in "ab"]

    load()
    shutil.copy(*entries(folder))
    assert load() == ["a", "b"]


def test_only_the_kernels_dataclasses_are_written_or_built(start, folder, caplog, monkeypatch):
    value = Sampling()
    assert start().get("layer", lambda: value, set(), False) is value
    assert "cannot be kept on disk" in caplog.text
    assert not entries(folder)
    with monkeypatch.context() as patch:
        patch.setattr(weight_file, "_is_allowed", lambda kind: True)
        start().get("layer", lambda: value, set(), False)
    assert entries(folder)
    assert start().get("layer", lambda: 1, set(), False) == 1


def test_new_weights_or_new_code_replace_the_old_entries(start, folder, tiny_vlm, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_vlm.folder, tmp_path / "model")
    old = start(Checkpoint(model)).get("layer", numbers, set(), False)
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].index_fill(0, torch.tensor(9000), 1)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    assert Checkpoint(model).fingerprint == tiny_vlm.fingerprint
    assert start(Checkpoint(model)).get("layer", lambda: 2, set(), False) == 2
    monkeypatch.setattr(weight_cache, "model_code", lambda package: b"edited")
    assert start(Checkpoint(model)).get("layer", lambda: 3, set(), False) == 3
    assert len(entries(folder)) == 1
    assert torch.equal(old, numbers())  # As in a server that still runs.


def test_each_quantization_keeps_its_own_entries_until_they_go_unused(start, folder):
    start(quantization="int4").get("layer", lambda: 4, set(), False)
    start(quantization="int8").get("layer", lambda: 8, set(), False)
    assert start(quantization="int4").get("layer", never, set(), False) == 4
    (folder / "peers").mkdir()
    for entry in entries(folder):
        entry.with_name("foveal-killed00.partial").touch()
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    assert start(quantization="int8").get("layer", never, set(), False) == 8
    assert len(entries(folder)) == 1
    assert (folder / "peers").exists()


def test_the_users_own_files_are_never_removed(start, folder):
    start().get("layer", numbers, set(), False)
    (entry,) = entries(folder)
    names = "llama", "0" * 32, "decoder-0123456789abcdef", "foveal-notes", "download.partial"
    own = [parent / name for parent in entry.parents[:3] for name in names]
    for path in own:
        path.touch()
        os.utime(path, (0, 0))
    start()
    assert all(path.exists() for path in own)


@pytest.mark.parametrize("name", ["save", "Tensor", "nn", "absent"])
def test_an_entry_may_name_nothing_of_torch_but_a_dtype(start, monkeypatch, caplog, name):
    with monkeypatch.context() as patch:
        patch.setattr(weight_file._Pickler, "persistent_id", lambda _, value: name if value == 7 else None)
        assert start().get("layer", lambda: 7, set(), False) == 7
    assert start().get("layer", lambda: 1, set(), False) == 1
    assert "is damaged" in caplog.text


def test_concurrent_starts_all_get_whole_values(start, folder, caplog):
    def load(cache):
        return all(torch.equal(cache.get(f"{n}", lambda n=n: numbers(n), set(), False), numbers(n)) for n in sizes)

    sizes = range(1000, 400_000, 20_000)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(load, [start() for _ in range(4)]))
    assert len(entries(folder)) == len(sizes)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("fault", ["Not a directory", "No space left on device"])
def test_a_folder_that_takes_no_file_gives_one_warning(start, folder, caplog, monkeypatch, fault):
    def fill_the_disk(*_):
        yield b"some"
        raise OSError(errno.ENOSPC, fault)

    if fault == "Not a directory":
        folder.touch()
    else:
        monkeypatch.setattr(weight_file, "encode", fill_the_disk)
    cache = start()
    for key in "abc":
        assert torch.equal(cache.get(key, numbers, set(), False), numbers())
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert fault in warning
    assert "--cache-dir" in warning
    assert not entries(folder)
