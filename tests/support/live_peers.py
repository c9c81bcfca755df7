"""What `foveal watch` talks to, on loopback: a scripted realtime server, and an RTSP camera."""

import base64
import io
import json
import re
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import av
import numpy as np
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from support.videos import numbered


def number_in(jpeg):
    """The number that `numbered` drew."""
    bars = np.array(Image.open(io.BytesIO(jpeg)).convert("L").resize((10, 1), Image.Resampling.NEAREST))[0]
    return sum(int(level > 127) << bit for bit, level in enumerate(bars))


class ScriptedRealtime:
    """Answers with the numbers of the frames that it holds. `intercept` may handle an event itself, and return True."""

    def __init__(self):
        self.events = []
        self.cards = [{"id": "scripted", "modalities": ["image"]}]
        self.refusals = []  # For each handshake in turn, an HTTP status or None.
        self.intercept = lambda event, socket: False
        self.server = serve(self.session, "127.0.0.1", 0, process_request=self.request)
        self.url = f"http://127.0.0.1:{self.server.socket.getsockname()[1]}/v1"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def sent(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def request(self, connection, request):
        if request.path == "/v1/models":
            return connection.respond(200, json.dumps({"data": self.cards}))
        status = self.refusals.pop(0) if self.refusals else None
        return status and connection.respond(status, json.dumps({"error": {"message": "Not now."}}))

    def session(self, socket):
        def send(kind, **fields):
            socket.send(json.dumps({"type": kind, **fields}))

        held = {}
        with suppress(ConnectionClosed):
            for event in map(json.loads, socket):
                self.events.append(event)
                if self.intercept(event, socket):
                    continue
                if event["type"] == "conversation.item.create":
                    name = event["item"]["id"]
                    held[name] = number_in(base64.b64decode(event["item"]["content"][0]["image_url"].split(",")[1]))
                    send("conversation.item.added", item={"id": name})
                    send("conversation.item.done", item={"id": name})
                elif event["type"] == "conversation.item.delete":
                    del held[event["item_id"]]
                    send("conversation.item.deleted", item_id=event["item_id"])
                elif event["type"] == "response.create":
                    send("response.created")
                    send("response.output_text.delta", delta=" \x1b[2J\n")
                    send("response.output_text.delta", delta=json.dumps(list(held.values())))
                    send("response.done", response={"status": "completed"})


class _RtspHandler(socketserver.StreamRequestHandler):
    """RTSP with Basic authentication, and H.264 in RTP packets that are interleaved on the same connection."""

    def handle(self):
        sdp = "v=0\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
        replies = {
            "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(sdp)}\r\n\r\n{sdp}",
            "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
        }
        while request := b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n"), b"")).decode():
            method = request.split()[0]
            status, rest = "200 OK", replies.get(method, "\r\n")
            if base64.b64encode(self.server.login.encode()).decode() not in request:
                status, rest = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n\r\n'
            sequence = re.search(r"CSeq: (\d+)", request)[1]
            self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {sequence}\r\n{rest}".encode())
            if method == "PLAY":
                with suppress(OSError, av.FFmpegError):
                    self.play()
                return

    def play(self):
        def write(packet):
            channel = int(200 <= packet[1] <= 204)  # RTCP has a channel of its own.
            self.wfile.write(bytes([36, channel]) + len(packet).to_bytes(2) + packet)

        with av.open(SimpleNamespace(write=write), "w", "rtp", options={"packetsize": "1400"}) as out:
            stream = out.add_stream("libx264", 25, options={"tune": "zerolatency", "g": "10", "threads": "1"})
            stream.width, stream.height = numbered(0).size
            while not self.server.drop.is_set():
                self.server.number += 1
                out.mux(stream.encode(av.VideoFrame.from_image(numbered(self.server.number))))
                time.sleep(1 / 25)
            self.server.drop.clear()


@contextmanager
def rtsp_camera(login):
    """Its picture shows `number`, which counts up. Setting `drop` ends the current connection."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RtspHandler) as camera:
        camera.daemon_threads = True
        camera.login, camera.number, camera.drop = login, 0, threading.Event()
        camera.host = f"127.0.0.1:{camera.server_address[1]}"
        threading.Thread(target=camera.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield camera
        finally:
            camera.drop.set()
            camera.shutdown()
