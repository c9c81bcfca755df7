"""docling's own client, with its stock presets and only the URL changed.

Some presets allow 24,000 tokens, and a random model would write them all. So the model here recites one short answer
in granite-docling's tokens, where the tags are special tokens.
"""

import runpy
from functools import partial
from pathlib import Path

import pytest
import requests
from docling.datamodel import vlm_model_specs
from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import ConversionStatus, InputFormat, ItemAndImageEnrichmentElement, VlmStopReason
from docling.datamodel.chart_extraction_options import ChartExtractionVlmEngineOptions
from docling.datamodel.pipeline_options import (
    CodeFormulaVlmOptions,
    PictureDescriptionApiOptions,
    PictureDescriptionVlmEngineOptions,
    VlmConvertOptions,
    VlmPipelineOptions,
)
from docling.datamodel.pipeline_options_vlm_model import ApiVlmOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.models.inference_engines.vlm import VlmEngineInput, VlmEngineType
from docling.models.stages.chart_extraction.granite_vision import ChartExtractionVlmEngineModel
from docling.models.stages.code_formula.code_formula_vlm_model import CodeFormulaVlmModel
from docling.models.stages.picture_description.picture_description_api_model import PictureDescriptionApiModel
from docling.models.stages.picture_description.picture_description_vlm_engine_model import (
    PictureDescriptionVlmEngineModel,
)
from docling.models.stages.vlm_convert.vlm_convert_model import VlmConvertModel
from docling.models.utils.generation_utils import DocTagsRepetitionStopper, GenerationStopper
from docling.models.vlm_pipeline_models.api_vlm_model import ApiVlmModel
from docling.pipeline.vlm_pipeline import VlmPipeline
from docling_core.types.doc import (
    DoclingDocument,
    PictureClassificationMetaField,
    PictureClassificationPrediction,
    PictureMeta,
)
from PIL import Image
from pydantic import AnyUrl

from foveal.checkpoint import Checkpoint
from foveal.services.gateway.dialects.openai.bodies import ChatBody
from support import pdfs
from support.stack import Stack

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # docling says so of its older options.

GRANITE = "ibm-granite/granite-docling-258M"
PIECES = (
    *("<doctag>", "<text>", "<loc_50><loc_40><loc_450><loc_60>Pears are in stock at the café.", "</text>"),
    *("<otsl>", "<loc_50><loc_80><loc_450><loc_160>", "<ched>", "Fruit<ched>Price", "<nl>"),
    *("<fcel>", "Pear<fcel>0.75<nl>", "</otsl>", "</doclang>", "</doctag>"),
)
ANSWER = "".join(PIECES)
PICTURE = Image.new("RGB", (96, 64), "teal")
STAGE = {"enabled": True, "enable_remote_services": True, "artifacts_path": None}
STAGE |= {"accelerator_options": AcceleratorOptions()}
LEGACY = {name: value for name, value in vars(vlm_model_specs).items() if isinstance(value, ApiVlmOptions)}
STAGES = (VlmConvertOptions, PictureDescriptionVlmEngineOptions, CodeFormulaVlmOptions, ChartExtractionVlmEngineOptions)


def remote_engines(preset):
    """The kinds of server that a preset supports. Those that get the same request as an earlier one are left out."""
    spec, kinds = preset.model_spec, {}
    for kind in VlmEngineType:
        if VlmEngineType.is_api_variant(kind) and spec.is_engine_supported(kind):
            kinds.setdefault(repr((spec.get_api_params(kind), spec.get_runtime_input_extra_config(kind))), kind)
    return list(kinds.values())


def each_preset(options):
    cases = [(preset.preset_id, kind) for preset in options.list_presets() for kind in remote_engines(preset)]
    return pytest.mark.parametrize(("preset", "kind"), cases, ids=[f"{name}-{kind.value}" for name, kind in cases])


def url_of(stack):
    return f"{stack.url}/chat/completions"


def stock(options, preset, stack, kind=VlmEngineType.API):
    return options.from_preset(preset, engine_options=ApiVlmEngineOptions(engine_type=kind, url=url_of(stack)))


def legacy(name, stack, **changes):
    return LEGACY[name].model_copy(update={"url": AnyUrl(url_of(stack)), **changes})


def convert(options, path):
    pipeline = VlmPipelineOptions(vlm_options=options, enable_remote_services=True)
    formats = {InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=pipeline)}
    result = DocumentConverter(format_options=formats).convert(path)
    assert (result.status, result.errors) == (ConversionStatus.SUCCESS, [])
    return result.document


def enrich(model, add):
    """Pass one new item of a document through an enrichment stage."""
    document = DoclingDocument(name="test")
    (item,) = model(document, [ItemAndImageEnrichmentElement(item=add(document), image=PICTURE)])
    return item


GRANITE_PRESETS = pytest.mark.parametrize(
    "options",
    [partial(stock, VlmConvertOptions, "granite_docling"), partial(legacy, "GRANITEDOCLING_VLLM_API")],
    ids=["granite_docling", "GRANITEDOCLING_VLLM_API"],
)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """It answers to every model's name that a preset sends."""
    write_reciter = runpy.run_path(Path(__file__).parents[3] / "benchmarks/documents/reciter.py")["write_reciter"]
    decoder = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    decoder |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    folder = write_reciter(Checkpoint.find(GRANITE).folder, tmp_path_factory.mktemp("reciter"), PIECES, 512, **decoder)
    presets = [preset for options in STAGES for preset in options.list_presets()]
    names = {preset.model_spec.get_api_params(kind)["model"] for preset in presets for kind in remote_engines(preset)}
    names |= {options.params["model"] for options in LEGACY.values()}
    with Stack(folder, "--served-model-name", *sorted(names)) as stack:
        yield stack
        assert "Traceback" not in stack.stderr


@pytest.fixture
def sent(stack, monkeypatch):
    """The bodies that docling posts. All go to this server, are served, and have no field that it would ignore."""
    bodies, statuses, post = [], [], requests.Session.post

    def recording(session, url, *, json, **options):
        assert url == url_of(stack)
        bodies.append(json)
        response = post(session, url, json=json, **options)
        statuses.append(response.text if not response.ok else "served")
        return response

    monkeypatch.setattr(requests.Session, "post", recording)
    yield bodies
    assert set(statuses) == {"served"}
    assert {field for body in bodies for field in body} <= set(ChatBody.model_fields)


def expected(body):
    """The answer, as far as the request's first stop string."""
    stop = min((stop for stop in body.get("stop", ()) if stop in ANSWER), key=ANSWER.index, default=None)
    if stop is None:
        return ANSWER
    return ANSWER[: ANSWER.index(stop) + (len(stop) if body.get("include_stop_str_in_output") else 0)]


@GRANITE_PRESETS
def test_granite_doclings_presets_convert_a_pdf_with_its_tables(options, stack, sent, tmp_path):
    """Neither preset asks for special tokens, and without the tags docling finds nothing on a page."""
    (path := tmp_path / "fruit.pdf").write_bytes(pdfs.numbered(2))
    document = convert(options(stack), path)
    assert [(text.prov[0].page_no, text.text) for text in document.texts] == [
        (page, "Pears are in stock at the café.") for page in (1, 2)
    ]
    rows = [[[cell.text for cell in row] for row in table.data.grid] for table in document.tables]
    assert rows == [[["Fruit", "Price"], ["Pear", "0.75"]]] * 2
    assert [body.get("skip_special_tokens", True) for body in sent] == [True, True]


def test_granite_doclings_preset_asks_for_the_whole_context(stack, sent):
    model = VlmConvertModel(options=stock(VlmConvertOptions, "granite_docling", stack), **STAGE)
    (answer,) = model.process_images([PICTURE], model.options.page_prompt())
    assert sent[0]["max_tokens"] == stack.client.models.list().data[0].max_model_len
    assert answer.stop_reason is VlmStopReason.END_OF_SEQUENCE


@each_preset(VlmConvertOptions)
def test_each_preset_for_pages_is_served(preset, kind, stack, sent):
    model = VlmConvertModel(options=stock(VlmConvertOptions, preset, stack, kind), **STAGE)
    (answer,) = model.process_images([PICTURE], model.options.page_prompt())
    assert (answer.error_message, answer.text) == (None, expected(sent[0]))
    assert answer.stop_reason is VlmStopReason.END_OF_SEQUENCE
    assert answer.num_tokens == answer.usage["prompt_tokens"] + answer.usage["completion_tokens"]


@pytest.mark.parametrize("name", LEGACY)
def test_each_older_preset_is_served(name, stack, sent):
    model = ApiVlmModel(enabled=True, enable_remote_services=True, vlm_options=legacy(name, stack))
    (answer,) = model.process_images([PICTURE], LEGACY[name].prompt)
    assert (answer.error_message, answer.text, answer.stop_reason) == (None, ANSWER, VlmStopReason.END_OF_SEQUENCE)


@each_preset(PictureDescriptionVlmEngineOptions)
def test_each_preset_for_pictures_is_served(preset, kind, stack, sent):
    options = stock(PictureDescriptionVlmEngineOptions, preset, stack, kind)
    picture = enrich(PictureDescriptionVlmEngineModel(options=options, **STAGE), DoclingDocument.add_picture)
    assert picture.meta.description.text == ANSWER


def test_a_picture_is_described_with_no_model_named(stack, sent):
    model = PictureDescriptionApiModel(options=PictureDescriptionApiOptions(url=url_of(stack)), **STAGE)
    assert enrich(model, DoclingDocument.add_picture).meta.description.text == ANSWER
    assert list(sent[0]) == ["messages"]


@each_preset(CodeFormulaVlmOptions)
def test_each_preset_for_code_and_formulas_is_served(preset, kind, stack, sent):
    model = CodeFormulaVlmModel(options=stock(CodeFormulaVlmOptions, preset, stack, kind), **STAGE)
    assert enrich(model, lambda document: document.add_formula("")).text == ANSWER


def test_the_prompt_for_a_formula_is_one_token_as_in_transformers(stack):
    def count(prompt):
        return stack.client.chat.completions.create(
            model=GRANITE, messages=[{"role": "user", "content": prompt}], max_tokens=1
        ).usage.prompt_tokens

    assert count("<formula>") == count("<code>") == count("a")


@each_preset(ChartExtractionVlmEngineOptions)
def test_each_preset_for_charts_is_served(preset, kind, stack, sent):
    def add_chart(document):
        chart = document.add_picture()
        predictions = [PictureClassificationPrediction(class_name="bar_chart")]
        chart.meta = PictureMeta(classification=PictureClassificationMetaField(predictions=predictions))
        return chart

    options = stock(ChartExtractionVlmEngineOptions, preset, stack, kind)
    options.chart2summary = True
    assert enrich(ChartExtractionVlmEngineModel(options=options, **STAGE), add_chart).meta.description.text == ANSWER


class AtTheTable(GenerationStopper):
    def should_stop(self, s):
        return "<otsl>" in s


@pytest.mark.parametrize("stopper", [DocTagsRepetitionStopper(), AtTheTable()], ids=lambda each: type(each).__name__)
def test_a_stopper_reads_a_stream_and_can_end_it(stopper, stack, sent):
    options = legacy("GRANITEDOCLING_VLLM_API", stack, custom_stopping_criteria=[stopper])
    model = ApiVlmModel(enabled=True, enable_remote_services=True, vlm_options=options)
    (answer,) = model.process_images([PICTURE], options.prompt)
    assert sent[0]["stream"]
    if isinstance(stopper, AtTheTable):
        assert answer.stop_reason is VlmStopReason.STOP_SEQUENCE
        assert "café.</text><otsl>" in answer.text
        assert ANSWER.startswith(answer.text)
    else:
        assert (answer.text, answer.stop_reason) == (ANSWER, VlmStopReason.END_OF_SEQUENCE)


def test_an_answer_that_docling_begins_is_continued(stack, sent):
    engine = VlmConvertModel(options=stock(VlmConvertOptions, "granite_docling", stack), **STAGE).engine
    (answer,) = engine.predict_batch([VlmEngineInput(image=PICTURE, prompt="Read.", response_prefix="<doctag><text>")])
    assert sent[0]["continue_final_message"]
    assert answer.text == ANSWER


@pytest.fixture(scope="module")
def granite():
    with Stack(GRANITE) as stack:
        yield stack


@pytest.mark.exhaustive
@GRANITE_PRESETS
def test_the_real_model_reads_a_page_for_docling(options, granite, tmp_path):
    """The page is one row of tiles, so that two cores read it within the presets' time limits."""
    title = "Report on the northern bridge"
    sentence = "The harbour office repaired the northern bridge before the winter storms began."

    def draw(canvas):
        canvas.setFont("Helvetica-Bold", 16)
        canvas.drawString(50, 105, title)
        canvas.setFont("Helvetica", 11)
        canvas.drawString(50, 75, sentence)

    (path := tmp_path / "report.pdf").write_bytes(pdfs.pdf(draw, size=(612, 150)))
    assert convert(options(granite), path).export_to_markdown() == f"## {title}\n\n{sentence}"
