import pytest
from tokenizers import Tokenizer

from foveal.records import FinishReason, GenerateRequest, GenerateResponse, Prompt
from foveal.services.gateway.outputs.choice import Choice
from foveal.services.gateway.request import Request

CONTROLS = "<image><row_1_col_2><global-img><fake_token_around_image><end_of_utterance><|im_start|>"
PAGE = "<doctag><otsl><fcel>猫 1<nl></otsl><key_1>a</key_1></doctag>"
TAGS = ["<otsl>", "</otsl>", "<fcel>", "<nl>", "<key_", "</key_", "</doctag>"]


def text_of(smolvlm, tags, text, **fields):
    tokenizer = Tokenizer.from_str(smolvlm.tokenizer.backend_tokenizer.to_str())
    tokenizer.add_special_tokens(tags)
    ids = tuple(tokenizer.encode(text, add_special_tokens=False).ids)
    choice = Choice(Request("", **fields), GenerateRequest(Prompt(())), None, tokenizer, None)
    return choice.add(GenerateResponse(ids, FinishReason.LENGTH), 0).text


def test_doctags_are_text_and_other_special_tokens_are_skipped(smolvlm):
    assert text_of(smolvlm, ["<doctag>", *TAGS], CONTROLS + PAGE) == PAGE
    assert text_of(smolvlm, TAGS, "<otsl><fcel>a") == "a"  # A model that does not write DocTags.


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_string_may_be_a_tag_and_may_stay_in_the_text(smolvlm, keeps_stop):
    text = text_of(smolvlm, ["<doctag>", *TAGS], PAGE + "more", stop=("</doctag>",), keeps_stop=keeps_stop)
    assert text == (PAGE if keeps_stop else PAGE.removesuffix("</doctag>"))
