"""OpenVINO behind as much of OpenAI's chat API as the benchmark's client uses: greedy, streamed, and ignoring EOS.

It runs in OpenVINO's own environment, and so imports nothing of Foveal's. `openvino-genai`, on which OpenVINO's own
server is built, cannot run SmolVLM, so this uses `optimum-intel`.
"""

import argparse
import base64
import io
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor

_GATHER_SECONDS = 0.01  # Requests that follow each other this closely run as one batch.


@dataclass(frozen=True, slots=True)
class Job:
    parts: list[dict[str, Any]]
    tokens: int
    output: io.BufferedIOBase
    done: threading.Event = field(default_factory=threading.Event)

    def images(self) -> list[Image.Image]:
        urls = (part["image_url"]["url"] for part in self.parts if part["type"] == "image_url")
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]

    def chat(self) -> list[dict[str, Any]]:
        parts = [part if part["type"] == "text" else {"type": "image"} for part in self.parts]
        return [{"role": "user", "content": parts}]

    def send(self, event: dict[str, Any] | None) -> None:
        """One chunk of the reply's body. None ends the body."""
        data = f"data: {json.dumps(event)}\n\n".encode() if event else b""
        with suppress(OSError):  # The client has gone.
            self.output.write(b"%x\r\n%b\r\n" % (len(data), data))


class OpenVinoEngine:
    def __init__(self, folder: str, threads: int) -> None:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": str(threads), "CACHE_DIR": ""}
        loader = import_module("optimum.intel").OVModelForVisualCausalLM
        self._model = loader.from_pretrained(folder, ov_config=config, compile=False)
        _keep_only_the_last_logits(self._model.language_model.model)
        self._model.compile()
        self._processor = AutoProcessor.from_pretrained(folder, use_fast=True)
        self._processor.tokenizer.padding_side = "left"
        self.jobs = SimpleQueue[Job]()

    def run(self) -> None:
        while True:
            batch = [self.jobs.get()]
            with suppress(Empty):
                while True:
                    batch.append(self.jobs.get(timeout=_GATHER_SECONDS))
            self._answer(batch)

    def _answer(self, batch: list[Job]) -> None:
        """A bare loop, which takes less time for each token than `generate`."""
        texts = [self._processor.apply_chat_template(job.chat(), add_generation_prompt=True) for job in batch]
        images = [job.images() for job in batch]
        inputs = self._processor(text=texts, images=images if any(images) else None, padding=True, return_tensors="pt")
        mask = inputs["attention_mask"]
        prompt_tokens = mask.sum(1).tolist()
        output = self._model.forward(**inputs)
        for step in range(1, max(job.tokens for job in batch) + 1):
            tokens = output.logits[:, -1].numpy().argmax(-1)
            for job, token, prompt in zip(batch, tokens, prompt_tokens, strict=True):
                if step <= job.tokens:
                    job.send({"choices": [{"delta": {"content": self._processor.tokenizer.decode(token)}}]})
                if step == job.tokens:
                    job.send({"usage": {"prompt_tokens": prompt, "completion_tokens": step}})
                    job.send(None)
                    job.done.set()
            if not all(job.done.is_set() for job in batch):
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)
                output = self._model.language_model.forward(
                    torch.from_numpy(tokens)[:, None], mask, output.past_key_values
                )


def _keep_only_the_last_logits(model: Any) -> None:
    """The export applies the LM head to a whole prompt. `openvino-genai` slices its input, and so does this."""
    ops = import_module("openvino.opset13")
    head = model.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    last = ops.slice(head.input_value(0), [-1], [2**31 - 1], [1], [1])
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="what `optimum-cli export openvino` wrote")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    given = parser.parse_args()
    engine = OpenVinoEngine(given.folder, given.threads)

    class ChatHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self._start("Content-Length", "0")

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self._start("Transfer-Encoding", "chunked")
            engine.jobs.put(job := Job(request["messages"][0]["content"], request["max_tokens"], self.wfile))
            job.done.wait()

        def _start(self, header: str, value: str) -> None:
            self.send_response_only(200)
            self.send_header(header, value)
            self.end_headers()

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer((given.host, given.port), ChatHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    engine.run()


if __name__ == "__main__":
    main()
