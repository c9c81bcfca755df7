"""Index a folder of PDFs, and find the pages that answer a question.

Each page is embedded as a picture, so scans, tables and charts are found with no OCR. The vectors are kept in memory
and are gone when the script ends: storing them is the job of a vector database.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pypdfium2
import torch
from samples import write_pdfs

from foveal import LLM
from foveal.errors import InvalidRequest

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, help="searched with its subfolders (default: three sample pages)")
parser.add_argument("questions", nargs="*", default=["How long does the battery last?"])
parser.add_argument("--model", default="Qwen/Qwen3-VL-Embedding-2B", help="or a late-interaction model, like ColQwen2")
parser.add_argument("--top", type=int, default=3, help="how many pages to print for each question")
args = parser.parse_args()


def embed(inputs, role):
    """A matrix for each input. It has one row, or with a late-interaction model a row for each token."""
    results = llm.encode(inputs, role=role, use_tqdm=role == "document")
    return [torch.atleast_2d(result.outputs.data) for result in results]


def max_sim(question, page):
    """Each of the question's vectors takes its best match in the page. With one vector each, that is their cosine."""
    return (question @ page.T).amax(dim=1).sum().item()


samples = tempfile.TemporaryDirectory()
folder = args.folder or write_pdfs(Path(samples.name))
paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".pdf" and path.is_file())
if not paths:
    sys.exit(f"There is no PDF in {folder}.")

llm = LLM(args.model, max_pdf_pages=10_000)  # The default, 256, is for PDFs that go in one prompt.
index = {}  # Each page's vectors, by its file's name and its number.
for path in paths:
    name = repr(str(path.relative_to(folder)))  # A name may hold characters that a terminal would obey.
    try:
        file = path.read_bytes()
        numbers = range(1, len(pypdfium2.PdfDocument(file)) + 1)
        pages = embed([{"multi_modal_data": {"image": file}, "page": number} for number in numbers], "document")
    except (OSError, pypdfium2.PdfiumError, InvalidRequest) as error:
        print(f"Skipped {name}: {error}", file=sys.stderr)
        continue
    index |= {(name, number): vectors for number, vectors in zip(numbers, pages, strict=True)}
samples.cleanup()
if not index:
    sys.exit("No page could be indexed.")

for text, question in zip(args.questions, embed(args.questions, "query"), strict=True):
    print(text)
    scores = {page: max_sim(question, vectors) for page, vectors in index.items()}
    for name, number in sorted(scores, key=scores.get, reverse=True)[: args.top]:
        print(f"{scores[name, number]:10.4f}  {name}, page {number}")
