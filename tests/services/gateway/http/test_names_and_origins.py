import httpx
import openai
import pytest

from foveal.services.gateway.http.app import public_name
from support.checkpoints import SMOLVLM
from support.gateway import Gateway

APP = "https://app.example.com"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def gateway(tiny_stack):
    names = "--served-model-name", "first", "second"
    flags = "--allowed-origins", APP, "--api-key", "key", "--limit-mm-per-prompt.video", 0, "--trust-remote-code"
    with Gateway(tiny_stack, *names, *flags) as gateway:
        yield gateway


def preflight(url, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
    return httpx.options(f"{url}/chat/completions", headers={"origin": origin, **asked})


def test_the_model_answers_to_each_name_with_the_first(gateway):
    client = openai.OpenAI(base_url=gateway.url, api_key="key")
    cards = client.models.list().data
    assert [(card.id, card.parent, card.modalities, card.do_sample) for card in cards] == [
        ("first", None, ["image"], False),
        ("second", None, ["image"], False),
    ]
    assert [client.chat.completions.create(model=card.id, **HELLO).model for card in cards] == ["first", "first"]
    with pytest.raises(openai.NotFoundError, match="first, second"):
        client.chat.completions.create(model="third", **HELLO)
    assert "--trust-remote-code has no effect" in gateway.stderr


def test_only_a_listed_origin_may_read_answers_and_errors(gateway):
    allowed = preflight(gateway.url, APP)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, APP)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in preflight(gateway.url, "https://other.example.com").headers
    for key, status in ("key", 200), ("wrong", 401):
        headers = {"origin": APP, "authorization": f"Bearer {key}"}
        reply = httpx.post(f"{gateway.url}/chat/completions", json=HELLO | {"stream": True}, headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, APP)
        assert "x-request-id" in reply.headers["access-control-expose-headers"]


def test_no_origin_is_allowed_by_default(tiny_stack):
    assert "access-control-allow-origin" not in preflight(tiny_stack.url, APP).headers
    assert "access-control-allow-origin" not in httpx.get(f"{tiny_stack.url}/models", headers={"origin": APP}).headers


def test_a_card_names_the_models_hub_id_or_its_folder_and_never_a_path(smolvlm, tmp_path):
    assert public_name(str(smolvlm.folder)) == public_name(SMOLVLM) == SMOLVLM
    assert public_name(f"{tmp_path}/") == tmp_path.name
