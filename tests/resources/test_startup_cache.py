import json
import os
import shutil
from dataclasses import replace

import pytest

from foveal.checkpoint import Checkpoint
from foveal.formats.tokenizer import load_tokenizer
from foveal.resources import startup_cache
from foveal.resources.cache_dir import CacheDir, code_fingerprint
from foveal.services.encoder import profile
from foveal.services.encoder.encoder import Encoder
from foveal.settings import Settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(startup_cache, "_folder", CacheDir(tmp_path / "cache"))
    return tmp_path / "cache" / "startup"


def test_a_value_comes_back_with_its_types_unless_it_is_damaged(folder):
    value = {0: (1.5, b"two"), "three": [None]}
    assert startup_cache.get(b"key", lambda: value) == startup_cache.get(b"key", pytest.fail) == value
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes().replace(b"two", b"six"))
    assert not startup_cache.has(b"key")
    assert startup_cache.get(b"key", lambda: "new") == startup_cache.get(b"key", pytest.fail) == "new"


def test_old_values_are_removed_but_not_the_users_own_files(folder):
    startup_cache.get(b"key", lambda: 1)
    own = {folder / name for name in ("run.sh", "0" * 32, "foveal-start.sh", "download.partial")}
    for path in (*own, *folder.iterdir()):
        path.touch()
        os.utime(path, (0, 0))
    startup_cache.enable(CacheDir(folder.parent))
    assert set(folder.iterdir()) == own


def test_a_value_of_another_type_is_not_kept(folder):
    assert startup_cache.get(b"key", lambda: folder) == folder
    assert not startup_cache.has(b"key")


def test_the_config_and_the_tokenizer_follow_their_files(tiny_vlm, tmp_path, folder):
    model = shutil.copytree(tiny_vlm.folder, tmp_path / "model")
    first, second = Checkpoint(model), Checkpoint(model)
    assert first.config == second.config
    assert (
        load_tokenizer(first).to_str() == load_tokenizer(second).to_str() == first.tokenizer.backend_tokenizer.to_str()
    )
    assert "tokenizer" not in vars(second)
    assert len(list(folder.iterdir())) == 2

    (model / "config.json").write_text(json.dumps(first.declared | {"scale_factor": 4}))
    first.tokenizer.add_tokens("<okapi>")
    first.tokenizer.save_pretrained(model)
    assert Checkpoint(model).config["scale_factor"] == 4
    assert "<okapi>" in load_tokenizer(Checkpoint(model)).get_vocab()


def test_the_tower_is_profiled_again_only_for_other_settings(tiny_vlm, monkeypatch):
    settings = Settings("", device="cpu", dtype="float32")
    first = Encoder(tiny_vlm, settings).limits
    monkeypatch.setattr(profile, "largest_tile", lambda *_: 1 / 0)
    second = Encoder(tiny_vlm, settings).limits
    assert (second.costs, second.batch_tokens) == (first.costs, first.batch_tokens)
    for other in {"dtype": "bfloat16"}, {"mm_processor_kwargs": {"do_image_splitting": False}}:
        with pytest.raises(ZeroDivisionError):
            Encoder(tiny_vlm, replace(settings, **other))


def test_an_edit_anywhere_in_a_package_changes_its_fingerprint(tmp_path, monkeypatch):
    (tmp_path / "plugin" / "parts").mkdir(parents=True)
    (tmp_path / "plugin" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for bits in (4, 5, 4):
        (tmp_path / "plugin" / "parts" / "model.py").write_text(f"BITS = {bits}")
        found.append(code_fingerprint("plugin"))
    assert found[0] == found[2] != found[1]
