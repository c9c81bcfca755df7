"""Converts a PDF with docling's VLM pipeline and its `granite_docling` preset. It runs in docling's own environment.

It prints "Ready" once its models are loaded, and then writes each page's Markdown and stop reason as JSON.
"""

import argparse
import json
import sys
from pathlib import Path

from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat, VlmStopReason
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.settings import settings
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.models.utils.generation_utils import DocTagsRepetitionStopper, TailRepetitionStopper
from docling.pipeline.vlm_pipeline import VlmPipeline

_CUT_SHORT = (VlmStopReason.LENGTH, VlmStopReason.STOP_SEQUENCE)
_CHECK_EVERY = 31  # Calls. The pages of a batch share one count, and with a prime each has its turn.
_LONGEST_UNIT = 32  # Characters. With the default of 64, a table's equal rows would count as a loop.


class _DocTagsStopper(DocTagsRepetitionStopper):  # type: ignore[misc]
    """docling's ignores its own `lookback_tokens` and `N`, and searches the whole prompt and answer at every token.

    That takes longer than the model does, so this one searches the tail, every so often.
    """

    def lookback_tokens(self) -> int:
        return int(self._lookback_tokens)

    def should_stop(self, s: str) -> bool:
        self._call_count += 1
        return self._call_count % _CHECK_EVERY == 0 and bool(super().should_stop(s))


def _options(given: argparse.Namespace) -> VlmConvertOptions:
    if given.url:
        params = {"model": given.model, "skip_special_tokens": False}
        engine = ApiVlmEngineOptions(url=given.url, params=params, concurrency=given.concurrency, timeout=86400)
        settings.perf.page_batch_size = sys.maxsize  # Otherwise every four pages wait for the slowest of them.
        lookback = 800  # For a server, docling counts it in characters.
    else:
        engine = TransformersVlmEngineOptions(torch_dtype=given.dtype)
        lookback = 200
    options = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    options.model_spec.max_new_tokens = given.max_tokens
    options.model_spec.extra_generation_config["custom_stopping_criteria"] = [
        _DocTagsStopper(lookback_tokens=lookback),
        TailRepetitionStopper(max_unit=_LONGEST_UNIT),
    ]
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdf", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--dtype", help="for transformers")
    parser.add_argument("--url", help="a server's chat completions. Without it, the model runs on transformers")
    parser.add_argument("--model", help="the server's name for the model")
    parser.add_argument("--concurrency", type=int, default=1, help="the server's requests at once")
    given = parser.parse_args()

    pipeline = VlmPipelineOptions(
        vlm_options=_options(given),
        enable_remote_services=bool(given.url),
        accelerator_options=AcceleratorOptions(device="cpu"),
        generate_page_images=False,
    )
    converter = DocumentConverter(
        format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=pipeline)}
    )
    converter.initialize_pipeline(InputFormat.PDF)
    print("Ready", flush=True)

    result = converter.convert(given.pdf)
    cut = [page.page_no for page in result.pages if page.predictions.vlm_response.stop_reason in _CUT_SHORT]
    # A server that refuses pages, or drops their tags, would otherwise look fast.
    if errors := [
        f"page {error.page_no}: {error.error_message}" for error in result.errors if error.page_no not in cut
    ]:
        sys.exit("\n".join(errors))
    pages = [result.document.export_to_markdown(page_no=page.page_no) for page in result.pages]
    tags = [page.predictions.vlm_response.text for page in result.pages]
    given.output.write_text(json.dumps({"pages": pages, "cut": cut, "doctags": tags}, indent=1))


if __name__ == "__main__":
    main()
