"""What each kind of quantization loses against float32, on real weights, and how many bits it spends."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import skimage.data
import torch
from PIL import Image
from torch import Tensor

from benchmarks import weight_sizes
from benchmarks.entrants import default_peers, gguf_files, sixteen_bits
from benchmarks.llama_logits import LlamaDecoder
from benchmarks.results import Verdict
from benchmarks.weight_sizes import WeightSizes
from foveal import LLM, SamplingParams
from foveal.checkpoint import Checkpoint
from foveal.records import digest
from foveal.services.llm.sampling import head as sampling_head
from foveal.services.llm.sampling.logits import Row

PICTURES = ("astronaut", "chelsea", "coffee", "rocket", "camera", "page", "coins", "hubble_deep_field")
QUESTIONS = ("Describe this image in detail.", "Write a short story about it.", "What stands out most here, and why?")
TEXTS = (
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper who finds a letter.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Give a recipe for lentil soup.",
    "What caused the French Revolution?",
    "Write an email that asks a landlord to repair a heater.",
    "Compare cats and dogs as pets.",
    "Plan three days in Rome for a family.",
    "How does a vaccine train the immune system?",
    "Write a poem about the first snow.",
    "Describe what a database index is, and when it helps.",
)
FOVEAL_KINDS: dict[str, dict[str, Any]] = {
    "default": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "kv-int8": {"kv_cache_dtype": "int8"},
}
LLAMA_KINDS = {"llama-16": sixteen_bits(), "llama-q4": "q4_k_m"}
KINDS = [*FOVEAL_KINDS, *LLAMA_KINDS]
_ANSWER_TOKENS, _CONTEXT = 96, 2048
_INT8_TOP_1 = 0.95


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    picture: str | None = None  # The name of one of scikit-image's pictures.

    def chat(self) -> list[Any]:
        parts: list[Any] = [{"type": "text", "text": self.text}]
        if self.picture:
            image = Image.fromarray(getattr(skimage.data, self.picture)())
            parts.insert(0, {"type": "image_pil", "image_pil": image})
        return [{"role": "user", "content": parts}]


@dataclass(frozen=True, slots=True)
class Reference:
    """Greedy answers in float32. Each list has an entry for each prompt."""

    prompts: list[Prompt]
    logits: list[Tensor]  # [answer tokens, vocabulary]
    token_ids: list[list[int]]  # The prompt's, with -1 for each of an image's embeddings.
    embeddings: dict[str | None, Tensor]  # By picture.


@dataclass(frozen=True, slots=True)
class Agreement:
    tokens: int
    top_1: float  # The share of steps at which both pick the same most likely token.
    divergence: float  # The mean KL divergence, in nats.

    def __str__(self) -> str:
        return f"top-1 {self.top_1:.1%} of {self.tokens:,} tokens, KL {self.divergence:.3g}"


@dataclass(frozen=True, slots=True)
class Loss:
    overall: Agreement
    images: Agreement
    texts: Agreement
    sizes: WeightSizes

    def __str__(self) -> str:
        sizes = self.sizes
        bits = f"{sizes.decoder.bits:.2f} bits in the decoder ({sizes.matrices.bits:.2f} without its embeddings)"
        agreements = f"{self.overall}; on images {self.images}; on text {self.texts}"
        return f"{agreements}; {bits}, {sizes.tower.bits:.2f} in the tower"


def prompts_of(pictures: Iterable[str] = PICTURES, texts: Iterable[str] = TEXTS) -> list[Prompt]:
    return [*(Prompt(question, picture) for picture in pictures for question in QUESTIONS), *map(Prompt, texts)]


def answer_in_float32(model: str, prompts: list[Prompt]) -> Reference:
    slot = Checkpoint.find(model).config.get("image_token_id")
    embeddings: dict[str | None, Tensor] = {}
    with _open(model, dtype="float32") as llm:
        for picture in dict.fromkeys(prompt.picture for prompt in prompts if prompt.picture):
            embeddings[picture] = _encode(llm, picture)
        logits, token_ids = _answer(llm, prompts)
    return Reference(prompts, logits, [[-1 if id_ == slot else id_ for id_ in ids] for ids in token_ids], embeddings)


def foveal_loss(model: str, reference: Reference, **settings: Any) -> Loss:
    with _open(model, **settings) as llm:
        logits, _ = _answer(llm, reference.prompts, reference.logits)
        return _loss(reference, logits, weight_sizes.of_foveal(llm._runtime.services()))


def llama_loss(source: Path, decoder: Path, tower: Path, reference: Reference) -> Loss:
    """llama.cpp gets float32's image embeddings, so only its decoder loses anything."""
    with closing(LlamaDecoder(source, decoder, _CONTEXT)) as llama:
        logits = [
            llama.logits(ids, reference.embeddings.get(prompt.picture), exact.argmax(-1).tolist(), exact.shape[1])
            for prompt, ids, exact in zip(reference.prompts, reference.token_ids, reference.logits, strict=True)
        ]
    return _loss(reference, logits, weight_sizes.of_gguf(decoder, tower))


def agreement(pairs: Iterable[tuple[Tensor, Tensor]]) -> Agreement:
    """Over all rows of these pairs of exact and other logits."""
    tokens, same, divergence = 0, 0.0, 0.0
    for exact, other in pairs:
        tokens += len(exact)
        same += (exact.argmax(-1) == other.argmax(-1)).sum().item()
        divergence += (exact.softmax(-1) * (exact.log_softmax(-1) - other.log_softmax(-1))).sum().item()
    return Agreement(tokens, same / max(tokens, 1), divergence / max(tokens, 1))


def measure(model: str, kinds: Iterable[str], prompts: list[Prompt], peers: Path, out: Path) -> dict[str, Loss]:
    """The float32 side is kept in `out` for later runs. A kind whose GGUF files are absent is skipped."""
    key = f"{Checkpoint.find(model).fingerprint} {prompts} {_ANSWER_TOKENS}"
    kept = out / f"float32-{digest(key.encode()).hex()[:12]}.pt"
    if not kept.exists():
        made = answer_in_float32(model, prompts)
        out.mkdir(parents=True, exist_ok=True)
        torch.save((made.logits, made.token_ids, made.embeddings), unfinished := kept.with_suffix(".part"))
        unfinished.rename(kept)
    reference = Reference(prompts, *torch.load(kept, mmap=True))
    losses = {}
    for kind in kinds:
        if kind in FOVEAL_KINDS:
            losses[kind] = foveal_loss(model, reference, **FOVEAL_KINDS[kind])
        else:
            decoder, tower = gguf_files(peers, model, LLAMA_KINDS[kind])
            if not (decoder.exists() and tower.exists()):
                print(f"Skipping {kind}: it needs {decoder} and {tower}. See benchmarks/README.md.", flush=True)
                continue
            losses[kind] = llama_loss(peers / "llama.cpp", decoder, tower, reference)
        print(f"{kind}: {losses[kind]}", flush=True)
    return losses


def verdicts(losses: dict[str, Loss]) -> list[Verdict]:
    found = []
    for kind, loss in losses.items():
        target, met = "", None
        if kind == "int8":
            target, met = f"top-1 at least {_INT8_TOP_1:.0%}", loss.overall.top_1 >= _INT8_TOP_1
        elif kind == "int4":
            target = "top-1, KL and the decoder's bits no worse than llama-q4's"
            if peer := losses.get("llama-q4"):
                met = (
                    loss.overall.top_1 >= peer.overall.top_1
                    and loss.overall.divergence <= peer.overall.divergence
                    and loss.sizes.decoder.bits <= peer.sizes.decoder.bits
                )
        found.append(Verdict(f"{kind} against float32", target, str(loss), met))
    return found


def _open(model: str, **settings: Any) -> LLM:
    one_tile = {"do_image_splitting": False}
    return LLM(model, device="cpu", max_model_len=_CONTEXT, mm_processor_kwargs=one_tile, **settings)


def _encode(llm: LLM, picture: str) -> Tensor:
    """The tower's output, as [tokens, width]. The encoder caches it, so the picture's prompts do not run the tower."""
    tower = llm._runtime.services().encoder.tower
    assert tower
    forward, outputs = tower.forward, list[Tensor]()

    def recorded(tiles: Any) -> Tensor:
        embeddings = forward(tiles)
        outputs.append(embeddings.flatten(1).clone())
        return embeddings

    with patch.object(tower, "forward", recorded):
        llm.chat(Prompt(QUESTIONS[0], picture).chat(), SamplingParams(max_tokens=1), use_tqdm=False)
    return torch.cat(outputs)


def _answer(llm: LLM, prompts: list[Prompt], led_by: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[list[int]]]:
    """The logits of greedy answers, and the prompts' tokens. With `led_by`, each step takes those logits' choice."""
    answers: list[list[Tensor]] = [[] for _ in prompts]

    def sample(logits: Tensor, rows: list[Row]) -> list[int]:
        tokens = []
        for row, (sequence, _) in zip(logits.to(torch.float32, copy=True), rows, strict=True):
            index = sequence.request.sampling.seed  # All prompts run as one batch, and their seeds tell them apart.
            assert index is not None
            tokens.append(int((led_by[index][sequence.generated] if led_by else row).argmax()))
            answers[index].append(row)
        return tokens

    params = [SamplingParams(max_tokens=_ANSWER_TOKENS, seed=index) for index in range(len(prompts))]
    with patch.object(sampling_head, "sample", sample):
        results = llm.chat([prompt.chat() for prompt in prompts], params, use_tqdm=False)
    return list(map(torch.stack, answers)), [list(result.prompt_token_ids) for result in results]


def _loss(reference: Reference, logits: list[Tensor], sizes: WeightSizes) -> Loss:
    pairs = list(zip(reference.logits, logits, strict=True))
    images = [pair for pair, prompt in zip(pairs, reference.prompts, strict=True) if prompt.picture]
    texts = [pair for pair, prompt in zip(pairs, reference.prompts, strict=True) if not prompt.picture]
    return Loss(agreement(pairs), agreement(images), agreement(texts), sizes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("model", help="the Hugging Face id or the folder of a SmolVLM model")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="default: all")
    parser.add_argument("--pictures", type=int, default=len(PICTURES), help="how many (default: %(default)s)")
    parser.add_argument("--texts", type=int, default=len(TEXTS), help="how many (default: %(default)s)")
    parser.add_argument("--peers", type=Path, default=default_peers(), help="the peers' folder (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="build/bench", help="keeps float32's logits (default: %(default)s)")
    given = parser.parse_args()
    prompts = prompts_of(PICTURES[: given.pictures], TEXTS[: given.texts])
    for verdict in verdicts(measure(given.model, given.kinds, prompts, given.peers, given.out)):
        if verdict.met is not None:
            print(f"{verdict.subject}, {verdict.target}: {'met' if verdict.met else 'missed'}")


if __name__ == "__main__":
    main()
