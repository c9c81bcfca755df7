import json
import re
import sqlite3
import threading
import time
from contextlib import closing
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from foveal.cli.convert.store import FILE_NAME
from support import pdfs
from support.images import noise, saved
from support.ocr_server import element, page_number, picture, table, text_layer
from support.stack import Process
from support.waiting import eventually

OPENING = "The first paragraph of this page is read well, and it has enough words to count."
CLOSING = "The second one comes after the place where things go wrong, and must not be lost."
GOOD = "<doctag>" + element("text", OPENING)
WHOLE = GOOD + element("text", CLOSING, (50, 70, 450, 80))

# Low pages are quick to draw.
strip = partial(pdfs.pdf, size=(900, 100))
numbered = partial(pdfs.numbered, size=(900, 100))


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def outputs():
    return sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("[!.]*") if path.is_file())


def read(name):
    return Path("out", name).read_text()


def numbered_text(*numbers):
    return "\n".join(f"<!-- page {number} -->\n\nThis is page {number}.\n" for number in numbers)


def looping(_=None):
    return chain([GOOD], repeat(element("text", "Over and over again", (50, 70, 450, 80))))


@pytest.fixture
def page(convert):
    put("page.pdf", pdfs.pdf(f"{OPENING}\n{CLOSING}"))
    return "page.pdf"


def test_pages_are_written_in_order_whatever_order_they_finish_in(convert, server):
    put("report.pdf", numbered(5))

    def answer(body):
        yield "<doctag>"
        if page_number(body) == 1:
            eventually(lambda: len(server.bodies) == 5)
        yield element("text", text_layer(body))

    server.answer = answer
    done = convert("report.pdf")
    assert done.failure is None
    assert read("report.md") == numbered_text(1, 2, 3, 4, 5)
    assert "5/5" in done.err
    assert done.err.endswith("out: 5 page(s) of 1 file(s) converted, 0 failed.\n")


def test_only_a_few_pages_wait_for_their_first_token(convert, server):
    put("report.pdf", numbered(8))
    answer = server.answer
    seen = []

    def slow(body):
        if not seen:
            eventually(lambda: len(server.bodies) >= 4)
            time.sleep(0.5)
            seen.append(sorted(map(page_number, server.bodies)))
        return answer(body)

    server.answer = slow
    assert convert("report.pdf").failure is None
    assert seen[0] == [1, 2, 3, 4]


def test_html_and_json_come_from_the_same_reading(convert, server):
    put("report.pdf", numbered(2))

    def answer(body):
        number = page_number(body)
        letterhead = element("page_header", "Invoice 20240117") if number == 1 else ""
        margins = element("page_header", f"A manual {number}") + element("page_footer", str(number))
        return letterhead + margins + element("title", "A & B", (50, 100, 250, 125)) + table(["x"], ["1"])

    server.answer = answer
    assert convert("report.pdf").failure is None
    assert convert("report.pdf", "--format", "html,json").failure is None
    assert len(server.bodies) == 2
    assert read("report.md").startswith("<!-- page 1 -->\n\nInvoice 20240117\n\nA manual 1\n\n# A & B\n\n|")
    assert read("report.md").count("manual") == read("report.html").count("manual") == 1
    assert read("report.html").count("<h1>A &amp; B</h1>") == 2
    document = json.loads(read("report.json"))
    assert (document["version"], document["source"]) == (1, "report.pdf")
    blocks = document["pages"][1]["blocks"]
    assert [block["label"] for block in blocks] == ["page_header", "page_footer", "title", "table"]
    assert blocks[2] == {"label": "title", "box": [0.1, 0.2, 0.5, 0.25], "markdown": "# A & B"}


def test_pages_chooses_pages_and_a_wider_choice_reads_only_the_new_ones(convert, server):
    put("report.pdf", numbered(6))
    assert convert("report.pdf", "--pages", "5-,2").failure is None
    assert read("report.md") == numbered_text(2, 5, 6)
    assert convert("report.pdf", "--pages", "1-2,6-9").failure is None
    assert read("report.md") == numbered_text(1, 2, 6)
    assert sorted(map(page_number, server.bodies)) == [1, 2, 5, 6]
    done = convert("report.pdf", "--pages", "7")
    assert "has 6 page(s)" in done.err
    assert "no page to convert" in done.failure
    assert convert("report.pdf", "--pages", "3-1").failure == 2


def test_a_locked_pdf_needs_its_password(convert):
    put("in/locked.pdf", strip("A secret.", password="sésame"))
    put("in/open.pdf", strip("No secret."))
    done = convert("in")
    assert done.failure == 1
    assert "in/locked.pdf is locked with a password. Give its password in --password." in done.err
    assert "password is wrong" in convert("in", "--password", "other").err
    assert convert("in", "--password", "sésame").failure is None
    assert (read("locked.md"), read("open.md")) == ("A secret.\n", "No secret.\n")


def test_pictures_reach_the_model_as_a_person_sees_them(convert, server):
    server.cards = [{"id": "any"}]
    server.answer = lambda body: "{}x{} {}".format(*picture(body).size, picture(body).convert("L").getpixel((0, 0)))
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = Image.new("RGBA", (40, 30))
    clear.putpixel((20, 20), (0, 0, 0, 255))
    deep = Image.fromarray(np.tile(np.linspace(32896, 0, 40).astype(np.uint16), (30, 1)))
    put("in/phone.JPG", saved(noise(40, 30), "JPEG", exif=exif))
    put("in/clear.png", saved(clear))
    put("in/deep.tif", saved(deep, "TIFF"))
    put("in/fax", saved(noise(40, 30).convert("1"), "TIFF", dpi=(200, 100), compression="group4"))
    put("in/scan.tiff", saved(noise(40, 30), "TIFF", save_all=True, append_images=[noise(20, 50)]))
    put("in/large.webp", saved(noise(32, 8).resize((3080, 770)), "WEBP"))
    put("in/blank.png", saved(Image.new("RGB", (40, 30), "white")))
    sideways = {"tiffinfo": {274: 6}, "dpi": (200, 100), "save_all": True, "append_images": [noise(9, 9).convert("L")]}
    put("in/turned\x1b.tif", saved(noise(40, 30).convert("L"), "TIFF", **sideways))
    assert convert("in", "--format", "md,html").failure is None
    assert "\n30x20 " in read("turned\x1b.md")
    assert "\x1b" not in read("turned\x1b.html")
    assert read("phone.md").startswith("30x40")
    assert read("clear.md") == "40x30 255\n"
    assert read("deep.md") == "40x30 128\n"
    assert read("fax.md").startswith("40x60")
    assert [line.split()[0] for line in read("scan.md").split("\n\n")[1::2]] == ["40x30", "20x50"]
    assert read("large.md").startswith("1540x385")
    assert read("blank.md") == ""


def test_bad_files_are_named_and_harm_no_other(convert):
    put("in/good.pdf", numbered(1))
    put("in/broken.pdf", pdfs.damaged())
    put("in/cut.png", saved(noise(40, 30))[:200])
    put("in/empty.jpg", b"")
    put("in/notes.txt", b"Some notes.")
    done = convert("in")
    assert done.failure == 1
    for words in ("broken.pdf is damaged", "empty.jpg is damaged", "cut.png: page 1 failed", "such as in/notes.txt"):
        assert words in done.err
    assert outputs() == ["cut.md", "good.md"]
    assert "missing.pdf: No such file" in convert("missing.pdf").failure


def test_names_never_collide_and_stay_as_they_were(convert):
    names = ["one/a.pdf", "one/report.pdf", "one/deep/b.pdf", "two/report.pdf", "two/mine.pdf"]
    for name in names:
        put(name, strip(name))
    put("one/a.png", saved(noise(40, 30)))
    put("out/mine.md", b"Written by hand.")
    assert convert("one", "two", "one/a.pdf").failure is None
    first = ["a.pdf.md", "a.png.md", "deep/b.md", "mine.md", "mine.pdf.md", "one/report.md", "two/report.md"]
    assert outputs() == first
    assert (read("two/report.md"), read("mine.md")) == ("two/report.pdf\n", "Written by hand.")
    put("one/deep/b.png", saved(noise(40, 30)))
    assert convert("one").failure is None
    assert outputs() == sorted([*first, "deep/b.png.md"])


def test_a_later_run_does_not_replace_another_file_s_output(convert):
    for name in ("one/report.pdf", "two/report.pdf"):
        put(name, strip(name))
        assert convert(name).failure is None
        Path(name).unlink()
    assert (read("report.md"), read("report.pdf.md")) == ("one/report.pdf\n", "two/report.pdf\n")


def test_the_output_may_be_inside_the_input(convert, server):
    put("spec.pdf", strip("A file starts with %PDF-1.7"))
    for _ in range(2):
        done = convert(".", "--format", "md,html,json")
        assert done.failure is None
        assert "Passing over" not in done.err
    assert outputs() == ["spec.html", "spec.json", "spec.md"]
    assert len(server.bodies) == 1


def test_a_killed_run_resumes_and_pays_for_no_finished_page(convert, server):
    put("report.pdf", numbered(4))
    answer = server.answer
    killed = threading.Event()
    server.answer = lambda body: answer(body) if page_number(body) < 3 or killed.wait(60) else None
    with Process("convert", "report.pdf", "-o", "out", "--url", server.url, "--concurrency", 1) as run:
        eventually(lambda: len(server.bodies) == 3, 60)
        assert "Another `foveal convert` is writing to out" in convert("report.pdf").failure
        run.process.kill()
    killed.set()
    assert outputs() == []
    assert convert("report.pdf").failure is None
    assert sorted(map(page_number, server.bodies)) == [1, 2, 3, 3, 4]
    assert read("report.md") == numbered_text(1, 2, 3, 4)


def test_a_changed_input_or_model_is_read_again_and_an_edited_output_is_kept(convert, server):
    put("a.pdf", strip("Before."))
    convert("a.pdf")
    put("out/a.md", b"Corrected.")
    convert("a.pdf")
    assert (read("a.md"), len(server.bodies)) == ("Corrected.", 1)
    put("a.pdf", strip("After."))
    assert "has been edited" in convert("a.pdf").err
    assert read("a.md") == "Corrected."
    Path("out/a.md").unlink()
    convert("a.pdf")
    assert read("a.md") == "After.\n"
    server.cards[0]["root"] = "someone/granite-docling-258M-tuned"
    convert("a.pdf")
    Path("out/a.md").unlink()
    convert("a.pdf")
    assert (read("a.md"), len(server.bodies)) == ("After.\n", 3)


def test_a_finished_run_starts_no_server(convert, foveal, page):
    convert(page)
    done = foveal("convert", page, "-o", "out", "--format", "json")
    assert done.failure is None
    assert "Starting" not in done.err
    assert outputs() == ["page.json", "page.md"]


def test_a_store_that_is_newer_or_damaged_is_refused_with_a_remedy(convert, page):
    convert(page)
    with closing(sqlite3.connect(Path("out", FILE_NAME))) as database:
        database.execute("PRAGMA user_version = 2")
    assert "from a later Foveal" in convert(page).failure
    put(Path("out", FILE_NAME), b"not a database" * 100)
    assert "Delete it to start afresh" in convert(page).failure


def test_a_failed_page_is_named_marked_and_tried_again(convert, server):
    put("report.pdf", numbered(3))
    answer = server.answer
    server.answer = lambda body: (400, {"error": {"message": "No <room>."}}) if page_number(body) == 2 else answer(body)
    done = convert("report.pdf", "--format", "md,html,json")
    assert done.failure == 1
    assert "report.pdf: page 2 failed. No <room>." in done.err
    assert "<!-- page 2: failed -->\n\n> **Page 2 failed.** No \\<room>." in read("report.md")
    assert "<b>Page 2 failed.</b> No &lt;room&gt;." in read("report.html")
    assert [page["failure"] for page in json.loads(read("report.json"))["pages"]] == [None, "No <room>.", None]
    server.answer = answer
    assert convert("report.pdf").failure is None
    assert read("report.md") == numbered_text(1, 2, 3)
    assert sorted(map(page_number, server.bodies)) == [1, 2, 2, 3]


def test_a_server_that_goes_away_ends_the_run_with_what_is_left(convert, server, page):
    def die(_):
        server.healthy = False
        return 503, {}

    server.answer = die
    assert "gone away.\n1 of 1 pages are left" in convert(page, "--wait", "0").failure


def test_endless_dots_are_cut_and_the_answer_goes_on_from_the_good_text(convert, server, page):
    begun = GOOD + "<text><loc_50><loc_70><loc_450><loc_80>Contents"
    server.answer = lambda body: f" {CLOSING}</text>" if len(body["messages"]) > 1 else chain([begun], repeat(" ."))
    assert convert(page).failure is None
    first, second = server.bodies
    assert second["messages"] == [*first["messages"], {"role": "assistant", "content": begun}]
    assert second["continue_final_message"]
    assert read("page.md") == f"{OPENING}\n\nContents {CLOSING}\n"
    eventually(lambda: server.hang_ups == 1)


@pytest.mark.parametrize("is_scan", [False, True])
def test_a_table_of_contents_is_made_to_end_its_first_leader_with_a_number(convert, server, is_scan):
    put("toc.pdf", strip(noise(90, 10) if is_scan else "One . . . . . . 7 Two . . . . . . 9"))
    begun = "<otsl><loc_50><loc_70><loc_450><loc_80><fcel>One"

    def answer(body):
        so_far = body["messages"][-1]["content"]
        if "structured_outputs" in body:
            return ["7", {"finish_reason": "length"}]
        if so_far == f"{begun} . . .<fcel>7":
            return "<nl><fcel>Two<fcel>9<nl></otsl>"
        return repeat(" ." * 10 + "<fcel>") if so_far == begun else chain([begun], repeat(" ."))

    server.answer = answer
    assert convert("toc.pdf").failure is None
    assert re.findall(r"\w+", read("toc.md")) == ["One", "7", "Two", "9"]
    assert len(server.bodies) == 3 + is_scan


def test_a_retry_that_leaves_out_much_of_the_page_is_not_a_success(convert, server, page):
    server.answer = lambda body: looping() if picture(body).height == 2048 else GOOD
    assert convert(page).failure == 1
    assert CLOSING in read("page.md")


def test_a_page_that_loops_is_read_at_another_size(convert, server, page):
    server.answer = lambda body: WHOLE if picture(body).height < 2048 else looping()
    assert convert(page).failure is None
    assert [picture(body).size for body in server.bodies] == [(1583, 2048), (1187, 1536)]
    assert read("page.md") == f"{OPENING}\n\n{CLOSING}\n"


def test_a_table_without_cells_is_read_again_and_fails_the_page_if_it_stays_empty(convert, server, page):
    server.answer = lambda body: WHOLE + table()
    assert convert(page).failure
    assert "Page 1 failed." in read("page.md")
    server.answer = lambda body: WHOLE + (table(["Apples", "12"]) if picture(body).height < 2048 else table())
    assert convert(page).failure is None
    assert "Apples" in read("page.md")


@pytest.mark.parametrize(("extra", "is_read_again"), [("", True), (element("picture", ""), False)])
def test_a_page_that_lacks_half_its_text_is_read_again_unless_a_figure_may_have_it(
    convert, server, page, extra, is_read_again
):
    server.answer = lambda body: WHOLE if picture(body).height < 2048 else GOOD + extra
    assert convert(page).failure is None
    assert (CLOSING in read("page.md")) == is_read_again


def test_a_page_too_long_for_the_context_is_read_in_halves(convert, server):
    put("page.pdf", pdfs.pdf(lambda canvas: (canvas.drawString(72, 700, OPENING), canvas.drawString(72, 99, CLOSING))))
    answers = iter([[GOOD, "<text><loc_", {"finish_reason": "length"}], GOOD, element("text", CLOSING)])
    server.answer = lambda _: next(answers)
    assert convert("page.pdf", "--format", "json").failure is None
    blocks = json.loads(read("page.json"))["pages"][0]["blocks"]
    assert [block["markdown"] for block in blocks] == [OPENING, CLOSING]
    assert [block["box"][1] for block in blocks] == pytest.approx([0.05, 0.55], abs=0.01)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (looping, "The model repeated itself."),
        (lambda _: [GOOD, "<text><loc_", {"finish_reason": "length"}], "The answer reached the end of the context."),
    ],
    ids=["loop", "context"],
)
def test_a_page_that_no_reading_finishes_keeps_its_good_text_and_gets_the_text_layer(
    convert, server, page, answer, reason
):
    server.answer = answer
    done = convert(page)
    assert done.failure == 1
    assert f"page.pdf: page 1 failed. {reason}" in done.err
    before, after = read("page.md").split(f"> **Page 1 failed.** {reason} The rest of the page is the PDF's own text")
    assert (before + after).count(OPENING) == 1
    assert OPENING in before
    assert before.count("Over and over") <= 1
    assert "loc_" not in before
    assert CLOSING in after


@pytest.mark.parametrize("is_scan", [False, True])
@pytest.mark.parametrize(
    "answers",
    [["<doctag>"], [element("page_footer", "3")], [looping, element("text", "Screenshot")]],
    ids=["nothing", "a footer", "a word after a loop"],
)
def test_an_answer_with_next_to_nothing_is_a_failure(convert, server, answers, is_scan):
    text = partial(pdfs.pdf, f"{OPENING}\n{CLOSING}", size=(900, 150))
    put("page.pdf", strip(noise(90, 10)) if is_scan else text())
    script = chain(answers, repeat(answers[-1]))
    server.answer = lambda _: answer() if callable(answer := next(script)) else answer
    assert convert("page.pdf").failure == 1
    assert "Screenshot" not in read("page.md")


def test_a_rerun_that_does_worse_keeps_the_good_text_and_repairs_by_hand(convert, server):
    put("scan.png", saved(noise(90, 10)))
    server.answer = looping
    convert("scan.png", "--format", "md,json")
    put("out/scan.md", b"Repaired.")
    server.answer = lambda _: (400, {})
    assert "has been edited" in convert("scan.png", "--format", "md,json").err
    assert read("scan.md") == "Repaired."
    assert OPENING in read("scan.json")


def test_only_page_numbers_and_repeats_leave_the_margins(convert, server):
    put("a.pdf", numbered(2))

    def answer(body):
        n = page_number(body)
        margins = [f"Invoice 100{n}", f"1{n}/2024", f"$ 45{n}", "IBAN DE89", f"Page {n} of 2", f"- {n} -"]
        return "".join(element("page_footer", text) for text in margins) + element("text", "Body")

    server.answer = answer
    convert("a.pdf")
    assert [page.split("\n\n")[1:-1] for page in read("a.md").split("Body")[:2]] == [
        ["Invoice 1001", "11/2024", "$ 451", "IBAN DE89"],
        ["<!-- page 2 -->", "Invoice 1002", "12/2024", "$ 452"],
    ]


@pytest.mark.parametrize(("is_scan", "readings"), [(False, 1), (True, 2)])
def test_a_table_of_zeros_survives(convert, server, is_scan, readings):
    lines = "\n".join(["0 0 0 0"] * 40)
    scan = Image.new("RGB", (600, 800), "white")
    ImageDraw.Draw(scan).text((60, 40), lines, "black", font_size=14)
    put("zeros.pdf", pdfs.pdf(scan if is_scan else lines, font_size=7))
    server.answer = lambda _: table(["a", "b", "c", "d"], *[["0"] * 4] * 40, box=(10, 10, 490, 490))
    assert convert("zeros.pdf").failure is None
    assert read("zeros.md").count("0") == 160
    assert len(server.bodies) == readings


@pytest.mark.parametrize(
    ("card", "prompt", "pixels"),
    [
        ({"id": "docling-project/SmolDocling-256M-preview"}, "Convert this page to docling.", 2048),
        ({"id": "ocr", "root": "granite-docling-258M"}, "Convert this page to docling.", 2048),
        ({"id": "tuned", "markup": "doctags"}, "Convert this page to docling.", 2048),
        ({"id": "ocr", "model_type": "glm_ocr"}, "Text Recognition:", 1600),
        ({"id": "PaddlePaddle/PaddleOCR-VL"}, "OCR:", 1600),
        ({"id": "lightonai/LightOnOCR-2-1B", "model_type": "mistral3"}, "", 1540),
        ({"id": "allenai/olmOCR-2-7B-1025"}, "Attached is one page", 1288),
        ({"id": "Qwen/Qwen3-VL-8B-Instruct", "model_type": "qwen3_vl"}, "Transcribe this page as Markdown", 1540),
    ],
    ids=lambda value: value["id"] if isinstance(value, dict) else "",
)
def test_each_model_gets_its_recipe(convert, server, page, card, prompt, pixels):
    server.cards = [card]
    convert(page)
    (body,) = server.bodies
    texts = [part["text"] for part in body["messages"][0]["content"] if part["type"] == "text"]
    assert [text[: len(prompt)] for text in texts] == ([prompt] if prompt else [])
    assert picture(body).height == pixels
    assert (body["model"], body["temperature"]) == (card["id"], 0)
    assert body.get("skip_special_tokens", True) is ("docling" not in prompt)
    assert text_layer(body).split() == f"{OPENING} {CLOSING}".split()


def test_deepseek_gets_its_ban_unless_the_page_repeats_and_gives_boxes(convert, server):
    put("a.pdf", strip("No repeats here.", "0 0 0 0 0 0"))
    server.cards = [{"id": "ocr", "model_type": "deepseek_ocr2"}]
    server.answer = lambda _: "<|ref|>title<|/ref|><|det|>[[0, 333, 999, 666]]<|/det|>\n# Title\n\n"
    assert convert("a.pdf", "--format", "json", "--concurrency", 1).failure is None
    assert [body.get("vllm_xargs", {}).get("ngram_size") for body in server.bodies] == [20, None]
    blocks = json.loads(read("a.json"))["pages"][0]["blocks"]
    assert blocks == [{"label": "title", "box": [0, 0.3333, 1, 0.6667], "markdown": "# Title"}]


def test_a_model_that_cannot_read_pages_is_refused_at_once(convert, server, page):
    server.cards = [{"id": "chat", "modalities": []}]
    assert "chat takes no images" in convert(page).failure
    assert "has chat. Give one of its names" in convert(page, "--model", "other").failure
    assert not server.bodies
