"""A server that streams scripted transcripts over a real socket, and the DocTags to script it with."""

import base64
import io
import json
import re
import select
import threading
from http.server import ThreadingHTTPServer

from PIL import Image

from support.commands import Handler

GRANITE = "ibm-granite/granite-docling-258M"


def element(tag, text, box=(50, 50, 450, 60)):
    return f"<{tag}>{''.join(f'<loc_{value}>' for value in box)}{text}</{tag}>\n"


def table(*rows, box=(50, 100, 450, 400)):
    return element("otsl", "".join("".join(f"<fcel>{cell}" for cell in row) + "<nl>" for row in rows), box)


def text_layer(body):
    return body.get("prediction", {}).get("content", "")


def picture(body):
    (url,) = [part["image_url"]["url"] for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def page_number(body):
    """For the pages of `pdfs.numbered`."""
    return int(re.search(r"page (\d+)", text_layer(body))[1])


class _StreamingHandler(Handler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.bodies.append(body)
        answer = server.answer(body)
        if isinstance(answer, tuple):
            return self.send(*answer)
        self.send(200, b"")
        reason = "stop"
        for piece in [answer] if isinstance(answer, str) else answer:
            if isinstance(piece, dict):
                reason = piece["finish_reason"]
            elif select.select([self.connection], [], [], 0 if isinstance(answer, str) else 0.001)[0]:
                server.hang_ups += 1
                return None
            else:
                self.event({"delta": {"content": piece}})
        self.event({"delta": {}, "finish_reason": reason})
        return self.wfile.write(b"data: [DONE]\n\n")

    def event(self, choice):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


class OcrServer(ThreadingHTTPServer):
    """`answer` gives a text, an iterable of its pieces and maybe a `{"finish_reason": ...}`, or a status and a body."""

    request_queue_size = 128
    healthy = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _StreamingHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.cards = [{"id": GRANITE, "max_model_len": 8192}]
        self.bodies = []
        self.hang_ups = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, body):
        return "<doctag>" + element("text", text_layer(body) or "A picture.")

    def handle_error(self, *_):
        """Ignore connection errors, since clients hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()
