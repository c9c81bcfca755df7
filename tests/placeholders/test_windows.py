"""Tokenizing in windows gives the ids and offsets of one call, and never overcounts against the budget."""

import random
import shutil

import pytest
import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from foveal.checkpoint import Checkpoint
from foveal.errors import ContextTooLong, InvalidRequest
from foveal.formats.mistral import MistralTokenizer
from foveal.placeholders import windows
from foveal.placeholders.budget import prompt_budget
from foveal.placeholders.codec import Codec
from foveal.placeholders.repeats import encode_repeats_once
from support.llava import llama_tokenizer
from support.mistral import SHIPPED, save_tekken

# As in Llama 3: digits go in threes from the left, and how white space is split depends on how it ends.
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BITS = [*" \n\t.-=1a猫🙂é", "e\u0301", "the ", " international", "ab", "<image>", "\r\n", "Word "]


def texts(count, length):
    draw = random.Random(0)
    for _ in range(count):
        text = ""
        while len(text) < length:
            text += draw.choice(BITS) * draw.choice([1] * 12 + [2, 3, 7, 20])
        yield text


@pytest.fixture(scope="module", params=["bytes", "pattern", "sentencepiece", "older sentencepiece"])
def codec(request, smolvlm):
    source = llama_tokenizer() if "sentencepiece" in request.param else smolvlm.tokenizer
    backend = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if request.param == "pattern":
        backend.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(PATTERN), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    if "older" in request.param:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    return Codec(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 700)
    monkeypatch.setattr(windows, "_MARGIN", 256)


@pytest.mark.parametrize("opening", [True, False])
def test_stitched_windows_equal_one_call_and_fit_a_context_with_no_token_to_spare(
    codec, opening, small_windows, monkeypatch
):
    monkeypatch.setattr(windows, "_LONGEST_WHOLE", 0)
    for text in [*texts(12, 4000), *("x" + bit * 2001 + "y" for bit in BITS)]:
        whole = codec.encode(text, opening)
        with prompt_budget(len(whole.ids) + 1):
            assert codec.encode_prompt(text, opening) == whole


@pytest.mark.parametrize("opening", [True, False])
def test_runs_of_a_control_token_are_counted_without_being_read_and_equal_one_call(codec, opening):
    control = next(text for text in codec.controls.values() if text.startswith("<"))
    draw = random.Random(0)
    for _ in range(40):
        bits = draw.choices([*BITS, control, control, "<b>", "<", ">", "[x]"], k=12)
        text = "".join(bit * draw.choice([1, 2, 7, 8, 9, 64]) for bit in bits)
        whole = codec.encode(text, opening)
        with prompt_budget(len(whole.ids) + 1):
            assert codec.encode_prompt(text, opening) == whole
        with prompt_budget(len(whole.ids)), pytest.raises(ContextTooLong):
            codec.encode_prompt(text, opening)
    read = []
    tokens = encode_repeats_once(lambda text: read.append(text) or codec.encode(text), control * 5000, lambda _: True)
    assert (len(tokens.ids), read) == (len(codec.encode(control * 5000).ids), [control * 3])


def test_a_word_that_is_split_by_how_it_ends_keeps_its_ids(codec, small_windows):
    text = "a\n" + " " * 5001 + "\nb"
    assert codec.encode_prompt(text, opening=True) == codec.encode(text, opening=True)


@pytest.mark.parametrize("name", ["tekken", "tokenizer.model.v1"])
def test_mistrals_windows_equal_one_call(name, tmp_path, small_windows, monkeypatch):
    save_tekken(tmp_path, "v7") if name == "tekken" else shutil.copy(SHIPPED / name, tmp_path)
    tokenizer = MistralTokenizer(Checkpoint(tmp_path))
    monkeypatch.setattr("foveal.formats.mistral.WINDOW", 700)
    monkeypatch.setattr(windows, "_LONGEST_WHOLE", 0)
    monkeypatch.setattr(windows, "_LARGEST_WINDOW", 1400)  # So the test fails if no cuts are found.
    for text in [*texts(12, 4000), *("x" + bit * 2001 + "y" for bit in BITS)]:
        whole = tokenizer._encode_whole(text, False, False)
        with prompt_budget(len(whole) + 1):
            assert tokenizer.encode(text, add_special_tokens=False) == whole


def test_a_run_of_characters_that_make_no_tokens_is_served_up_to_the_largest_window(smolvlm, monkeypatch):
    codec = Codec(smolvlm.tokenizer)
    monkeypatch.setattr(windows, "_LARGEST_WINDOW", 2**16)
    assert codec.encode_prompt("\x04" * 60_000, opening=True).ids == ()
    with pytest.raises(InvalidRequest, match="over 65536 characters in a row"):
        codec.encode_prompt("\x04" * 3_000_000, opening=True)


def test_a_text_with_too_many_words_is_refused_without_being_tokenized(codec, monkeypatch):
    lengths = []
    encode = codec.encode
    monkeypatch.setattr(codec, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k))
    with prompt_budget(30_000), pytest.raises(ContextTooLong):
        codec.encode_prompt("the cat " * 20_000)
    assert sum(lengths) < 1000


@pytest.mark.parametrize("change", ["none", "a token of several words", "no spaces"])
def test_counting_words_refuses_no_text_that_fits(smolvlm, change):
    backend = Tokenizer.from_str(smolvlm.tokenizer.backend_tokenizer.to_str())
    if change == "a token of several words":
        backend.add_tokens(["a a a a "])
    if change == "no spaces":
        backend.normalizer = normalizers.Replace(" ", "")
    codec = Codec(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    whole = codec.encode(text := "a " * 17_000, opening=True)
    with prompt_budget(len(whole.ids) + 1):
        assert codec.encode_prompt(text, opening=True) == whole
