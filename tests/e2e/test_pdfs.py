"""PDFs in requests, through every wire format and `foveal.LLM`."""

import asyncio
import base64
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import httpx
import openai
import pytest

from foveal import LLM, SamplingParams
from foveal.media.pdf import Pdf, PdfReader
from foveal.records import Chat, Media, Message, Modality, Part, RenderRequest, Size
from foveal.services.encoder.pdfs.documents import Documents
from foveal.services.gateway.backend import GrpcBackend
from support import pdfs
from support.images import image_part, noise, text_part
from support.in_process import InProcessStack
from support.stack import token_ids
from support.waiting import eventually
from support.web import web_server

SQUARE = (256, 256)
QUESTION = "What is this?"
TIMEOUT = 8


def document(*texts):
    return pdfs.pdf(*texts, size=SQUARE)


def coloured(colour, text):
    """A page that a tiny random model can tell from another."""

    def draw(canvas):
        canvas.setFillColor(colour)
        canvas.rect(0, 0, SQUARE[0], 150, fill=True)
        pdfs.write(canvas, [text], SQUARE)

    return draw


FILE = document(coloured("red", "One"), coloured("blue", "Two"))
BASE64 = base64.b64encode(FILE).decode()


def file_part(file, **fields):
    data = "data:application/pdf;base64," + base64.b64encode(file).decode()
    return {"type": "file", "file": {"filename": "report.pdf", "file_data": data}, **fields}


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


def asking(*parts):
    return user(*parts, text_part(QUESTION))


@pytest.fixture(scope="module")
def earlier_readers():
    return pdfs.readers()


@pytest.fixture(scope="module")
def stack(tiny_vlm, earlier_readers):
    limits = {"max_pdf_pages": 4, "limit_mm_per_prompt": {"image": 6}, "pdf_timeout": TIMEOUT, "pdf_page_pixels": 256}
    with InProcessStack(tiny_vlm, dtype="float32", allowed_media_domains=("127.0.0.1",), **limits) as stack:
        yield stack


@pytest.fixture(scope="module")
def messages(stack):
    with anthropic.Anthropic(base_url=stack.root, api_key="none", max_retries=0) as client:
        yield client.messages


@pytest.fixture(scope="module")
def url():
    with web_server({"/report.pdf": FILE}) as port:
        yield f"http://127.0.0.1:{port}/report.pdf"


@pytest.fixture(scope="module")
def expected(stack):
    """The answer to FILE's pages, sent as pictures."""
    with PdfReader() as reader:
        pictures = [reader.draw(Pdf(FILE), page, Size(*SQUARE)) for page in (1, 2)]
    reply = stack.chat(asking(*map(image_part, pictures)), extra_body={"cache_salt": "pictures"})
    swapped = stack.chat(asking(*map(image_part, pictures[::-1])), extra_body={"cache_salt": "pictures"})
    assert swapped.choices[0].message.content != reply.choices[0].message.content
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def answer(stack, *parts):
    reply = stack.chat(asking(*parts))
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def drawn(stack):
    return stack.counters("encoder")["pages_drawn"]


def refusal(stack, *parts):
    with pytest.raises(openai.BadRequestError) as error:
        answer(stack, *parts)
    return error.value.body


def test_chat_answers_a_pdf_as_it_does_the_pictures_of_its_pages(stack, expected, url):
    assert answer(stack, file_part(FILE, uuid="report")) == expected
    assert answer(stack, {"type": "file", "file": {"file_data": BASE64}}) == expected
    assert answer(stack, {"type": "file", "uuid": "report"}) == expected
    assert answer(stack, image_part(url)) == expected


def test_responses_take_an_input_file(stack, expected, url):
    responses = stack.client.responses
    for source in {"file_data": f"data:application/pdf;base64,{BASE64}"}, {"file_data": BASE64}, {"file_url": url}:
        given = user({"type": "input_file", **source}, {"type": "input_text", "text": QUESTION})
        reply = responses.create(model=stack.model, input=given, temperature=0, max_output_tokens=16)
        assert (reply.output_text, reply.usage.input_tokens) == expected
        assert responses.input_tokens.count(model=stack.model, input=given).input_tokens == expected[1]
    given[0]["content"][0]["detail"] = "low"
    assert responses.input_tokens.count(model=stack.model, input=given).input_tokens < expected[1] / 4


def test_messages_take_a_document(stack, messages, expected, url):
    for source in {"type": "base64", "media_type": "application/pdf", "data": BASE64}, {"type": "url", "url": url}:
        given = asking({"type": "document", "source": source})
        reply = messages.create(model=stack.model, messages=given, max_tokens=16, extra_body={"temperature": 0})
        assert (
            reply.content[0].text,
            messages.count_tokens(model=stack.model, messages=given).input_tokens,
        ) == expected
    titled = asking({"type": "document", "source": source, "title": "Report", "context": "From 2020"})
    written = asking(text_part("Report\n"), text_part("From 2020\n"), {"type": "document", "source": source})
    counts = [messages.count_tokens(model=stack.model, messages=each).input_tokens for each in (titled, written)]
    assert counts[0] == counts[1] > expected[1]


def test_grpc_takes_a_pdf_as_an_image_and_numbers_its_pages(stack, expected):
    chat = Chat((Message("user", (Part(media_index=0), Part(QUESTION))),))
    responses = [*stack.chat_over_grpc(RenderRequest(chat, media=(Media(Modality.IMAGE, file=FILE),)), max_tokens=16)]
    assert "".join(response.text for response in responses) == expected[0]
    assert [(item.origin, item.page) for item in responses[-1].media] == [("media[0]", 1), ("media[0]", 2)]
    for page, index, words in (2, 0, "leave out `page`"), (0, 1, "refers to an item past"):
        chat = Chat((Message("user", (Part(media_index=index),)),))
        with pytest.raises(grpc.RpcError, match=words):
            token_ids(stack.chat_over_grpc(RenderRequest(chat, media=(Media(Modality.IMAGE, file=FILE, page=page),))))


def test_the_offline_api_takes_a_pdf(tiny_vlm, expected):
    greedy = SamplingParams(temperature=0, max_tokens=16)
    prompt = f"<|im_start|>User:<image><image>{QUESTION}<end_of_utterance>\nAssistant:"
    others = pdfs.readers()
    with LLM(tiny_vlm.folder, dtype="float32", pdf_page_pixels=256) as llm:
        results = llm.chat(asking(file_part(FILE)), greedy, use_tqdm=False)
        results += llm.generate({"prompt": prompt, "multi_modal_data": {"image": FILE}}, greedy, use_tqdm=False)
    assert [(result.outputs[0].text, len(result.prompt_token_ids)) for result in results] == [expected] * 2
    assert pdfs.readers() == others


def test_pages_are_counted_without_drawing_and_drawn_only_once(stack):
    given = asking(image_part(noise(30, 30)), file_part(document("A", "B", "C")), image_part(noise(40, 40)))
    before = drawn(stack)
    counted = httpx.post(f"{stack.root}/tokenize", json={"messages": given}, timeout=60).json()
    assert drawn(stack) == before
    places = [(item["origin"][-2], item.get("page"), item["width"]) for item in counted["media"]]
    assert places == [("0", None, 30), ("1", 1, 256), ("1", 2, 256), ("1", 3, 256), ("2", None, 40)]
    reply = stack.chat(given, extra_body={"return_details": True})
    assert reply.usage.prompt_tokens == counted["count"]
    assert [item.get("page") for item in reply.choices[0].details["media"]] == [None, 1, 2, 3, None]
    stack.chat([{"role": "system", "content": "Another prefix."}, *given])
    assert drawn(stack) == before + 3


def test_the_text_layer_is_the_prediction_unless_the_client_gives_one(stack, monkeypatch):
    predictions = []
    generate = GrpcBackend.generate
    monkeypatch.setattr(
        GrpcBackend, "generate", lambda *call: predictions.append(call[1].prediction) or generate(*call)
    )
    stack.chat(asking(file_part(FILE), file_part(document(noise(9, 9), "Three"))))
    stack.chat(asking(file_part(FILE)), prediction={"type": "content", "content": "Mine"})
    assert predictions == ["One\nTwo\nThree", "Mine"]


@pytest.mark.parametrize(
    ("forgotten", "deliveries"),
    [(0, [0]), (1, [0, 0]), (99, [0, 0, 1, 2])],
    ids=["kept", "a new encoder", "no room"],
)
def test_a_pdf_goes_to_an_encoder_only_when_that_lacks_it(stack, expected, monkeypatch, forgotten, deliveries):
    """The encoder fails to keep the first `forgotten` copies. A delivery is a page's number, or 0 for a probe."""
    with_file = Documents.with_file
    sent = []

    async def noting(self, media, cache_scope, client):
        if media.file:
            sent.append(media.page)
            await asyncio.sleep(0.3)  # A large file takes this long, and the other pages' calls arrive meanwhile.
        return await with_file(self, media, b"lost" if media.file and len(sent) <= forgotten else cache_scope, client)

    monkeypatch.setattr(Documents, "with_file", noting)
    reply = stack.chat(asking(file_part(FILE)), extra_body={"cache_salt": f"forgotten {forgotten}"})
    assert reply.choices[0].message.content == expected[0]
    assert sorted(sent) == deliveries


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([pdfs.damaged()], "is damaged, or is not a PDF."),
        ([pdfs.numbered(1, password="x")], "is locked with a password. Send a copy that needs none."),
        ([pdfs.without_pages()], "has no pages."),
        ([pdfs.by_hand("", "").replace(b"5 0 R]", b"9 0 R]")], "is damaged at page 2."),
        ([b"PK\x03\x04 A Word file"], "is not a PDF. Send"),
        ([pdfs.numbered(5)], "has 5 pages, and the limit is 4 (--max-pdf-pages)."),
        ([pdfs.numbered(4), pdfs.numbered(3)], "has 3 pages, which take the prompt past 6 images (--limit-mm-per"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_pdf_is_refused_by_its_place_before_any_page_is_drawn(stack, files, words):
    before = drawn(stack)
    error = refusal(stack, *map(file_part, files))
    where = f"messages[0].content[{len(files) - 1}]"
    assert (error["code"], error["param"]) == ("invalid_media", where)
    assert error["message"].startswith(f"The PDF at {where} {words}")
    assert drawn(stack) == before


def test_what_is_not_served_is_refused_by_name(stack, messages):
    assert refusal(stack, {"type": "file", "file": {"file_id": "f"}})["param"] == "messages[0].content[0].file.file_id"
    for fields, words in [
        ({"source": {"type": "file", "file_id": "f"}}, r"source\.file_id: .* stores no files"),
        ({"source": {"type": "text", "media_type": "text/plain", "data": "x"}}, "must be a PDF"),
        ({"source": {"type": "base64", "data": BASE64}, "citations": {"enabled": True}}, r"citations\.enabled"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=words):
            messages.count_tokens(model=stack.model, messages=user({"type": "document", **fields}))


def test_a_page_that_hangs_pdfium_is_named_and_delays_no_other_request(stack, expected, earlier_readers):
    hangs = file_part(document("Hangs"))
    for child in pdfs.readers() - earlier_readers:  # The server must start another, unasked.
        child.kill()
    httpx.post(f"{stack.root}/tokenize", json={"messages": asking(hangs)}, timeout=60).raise_for_status()
    (child,) = pdfs.readers() - earlier_readers
    child.suspend()
    decoded = stack.counters("encoder")["items_decoded"]
    with ThreadPoolExecutor(1) as thread:
        began = time.monotonic()
        refused = thread.submit(refusal, stack, hangs)
        eventually(lambda: stack.counters("encoder")["items_decoded"] > decoded)
        reply = stack.chat(asking(file_part(FILE)), extra_body={"cache_salt": "beside a hang"})
        assert not refused.done()
        message = refused.result()["message"]
    assert reply.choices[0].message.content == expected[0]
    assert TIMEOUT <= time.monotonic() - began < 4 * TIMEOUT
    assert message == (
        f"Page 1 of the PDF at messages[0].content[0] took more than {TIMEOUT} seconds to read. "
        "The limit is --pdf-timeout."
    )
    assert not child.is_running()
    assert answer(stack, hangs)


def test_pages_move_to_a_new_encoder_when_theirs_is_lost(stack, expected, earlier_readers):
    given = {"messages": asking(file_part(FILE)), "cache_salt": "a lost encoder"}
    httpx.post(f"{stack.root}/tokenize", json=given, timeout=60).raise_for_status()
    for child in pdfs.readers() - earlier_readers:
        child.suspend()
    decoded = stack.counters("encoder")["items_decoded"]
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(stack.chat, given.pop("messages"), extra_body=given)
        eventually(lambda: stack.counters("encoder")["items_decoded"] > decoded)
        stack.stop("encoder")
        stack.start("encoder")
        assert reply.result().choices[0].message.content == expected[0]
    assert drawn(stack) == 2
