"""Which files a tag chooses, among names in the styles of the best-known publishers."""

import pytest

from foveal.checkpoint.gguf.selection import choose_model, choose_projector, splits
from foveal.errors import StartupError

FILES = [
    *(f"Qwen3.5-9B-{tag}.gguf" for tag in ("BF16", "F16", "IQ4_XS", "Q4_K_M", "Q4_K_S", "Q8_0", "UD-Q4_K_XL")),
    *(f"Q6_K/Qwen3.5-9B-Q6_K-0000{i}-of-00002.gguf" for i in (2, 1)),
    *(f"mmproj-{tag}.gguf" for tag in ("F32", "BF16", "F16", "Q8_0")),
    "imatrix_unsloth.gguf",
    "mtp-Qwen3.5-9B-Q4_K_M.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "Qwen3.5-9B-Q4_K_M.gguf"),
        ("q4_k_s", "Qwen3.5-9B-Q4_K_S.gguf"),
        ("F16", "Qwen3.5-9B-F16.gguf"),
        ("Q4_K_XL", "Qwen3.5-9B-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "Qwen3.5-9B-UD-Q4_K_XL.gguf"),
        ("Q6_K", "Q6_K/Qwen3.5-9B-Q6_K-00001-of-00002.gguf"),
        ("Qwen3.5-9B-Q8_0.gguf", "Qwen3.5-9B-Q8_0.gguf"),
    ],
)
def test_a_tag_chooses_the_models_first_file(tag, chosen):
    assert choose_model("repo", FILES, tag) == chosen
    assert choose_projector("repo", FILES, chosen) == "mmproj-F16.gguf"


def test_without_q4_k_m_the_default_is_q8_0_and_then_any_file():
    assert choose_model("repo", ["a-f16.gguf", "a-Q8_0.gguf", "mmproj-a-Q8_0.gguf"], None) == "a-Q8_0.gguf"
    assert choose_model("repo", ["a.q5_0.gguf", "mmproj-a-Q8_0.gguf"], None) == "a.q5_0.gguf"


def test_a_tag_must_match_whole_and_the_refusal_lists_the_files():
    with pytest.raises(StartupError, match=r"repo has no GGUF file with the tag Q4_K\. It has: .*9B-IQ4_XS.gguf"):
        choose_model("repo", FILES, "Q4_K")


def test_a_folder_of_several_models_is_not_guessed_at():
    files = ["gemma-3-4b-it-Q4_K_M.gguf", "gemma-3-12b-it-Q4_K_M.gguf", "other.gguf"]
    files += ["mmproj-gemma-3-4b-it-f16.gguf", "gemma-3-12b-it.mmproj-Q8_0.gguf", "elsewhere/mmproj-other.gguf"]
    with pytest.raises(StartupError, match="has several GGUF models"):
        choose_model("models", files, None)
    assert [choose_projector("models", files, model) for model in files[:2]] == files[3:5]
    with pytest.raises(StartupError, match="has several mmproj files"):
        choose_projector("models", files, "other.gguf")


@pytest.mark.parametrize("draft", ["MTP/gemma-Q8_0-MTP.gguf", "gemma-Q8_0-MTP.gguf", "MTP/gemma-small-Q8_0.gguf"])
def test_a_draft_is_no_rival_to_its_model(draft):
    assert choose_model("repo", [draft, "gemma-Q8_0.gguf"], "Q8_0") == "gemma-Q8_0.gguf"
    with pytest.raises(StartupError, match="no GGUF file with the tag Q8_0"):
        choose_model("repo", [draft, "gemma-Q4_0.gguf"], "Q8_0")


@pytest.mark.parametrize("name", ["X-NEO-Imatrix-Q4_K_M.gguf", "X-MTP-Q4_K_M.gguf", "X-Q4_K_M-MTP.gguf"])
def test_a_model_may_have_imatrix_or_mtp_in_its_name(name):
    files = [name, "X.imatrix.gguf", "X-BF16-imatrix.gguf"]
    assert {choose_model("repo", files, tag) for tag in (name, "Q4_K_M", None)} == {name}
    with pytest.raises(StartupError, match="has no GGUF model"):
        choose_model("repo", files[1:], None)


def test_an_exact_name_is_never_passed_over():
    assert choose_model("repo", ["X-Imatrix-F16.gguf"], "X-Imatrix-F16.gguf") == "X-Imatrix-F16.gguf"


def test_any_part_of_a_split_model_names_all():
    assert splits("a-00002-of-00002.gguf") == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
