"""The settings that `foveal serve` gives its children, once it has found the model."""

from foveal.checkpoint import Checkpoint
from foveal.launcher.serve import _resolved
from foveal.settings import Settings


def test_children_open_a_hub_model_that_is_also_named_as_the_tokenizer(tiny_vlm):
    child = _resolved(Settings("maker/tiny", tokenizer="maker/tiny", revision="v1"), tiny_vlm)
    assert Checkpoint.find(child.model, child.revision, tokenizer=child.tokenizer).folder == tiny_vlm.folder
    assert list(child.names) == ["maker/tiny"]
