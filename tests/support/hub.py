"""A small Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def sha(data):
    return hashlib.sha1(data).hexdigest()


def content(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api/models)?/maker/([\w-]+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        found = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not found or found[1] not in self.server.repositories:
            return self.answer(404, {}, b"")
        name, action, revision, path = found.groups()
        for branch, files in self.server.repositories[name].items():
            commit = sha(branch.encode())
            if (revision or "main") not in (branch, commit):
                continue
            if action == "resolve":
                body = content(files[path])
                if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                    start = body[: int(wanted[1]) + 1]
                    return self.answer(206, {"Content-Range": f"bytes 0-{len(start) - 1}/{len(body)}"}, start)
                self.server.requested.append((name, path))
                return self.answer(200, {"X-Repo-Commit": commit, "ETag": sha(path.encode() + body)}, body)
            tree = [{"type": "file", "path": key, "size": len(content(files[key])), "oid": commit} for key in files]
            info = {"id": f"maker/{name}", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return self.answer(200, {}, content(tree if action == "tree" else info))
        return self.answer(404, {"X-Error-Code": "RevisionNotFound"}, b"{}")

    do_HEAD = do_GET

    def answer(self, status, headers, body):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(repositories, home):
    """`repositories` has the files of each branch of each model of the user `maker`.

    Yields a process's environment for using the hub, and the list of the whole files that are then requested.
    """
    env = {name: value for name, value in os.environ.items() if not re.match(r"(?i)HF_|.*_proxy", name)}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.repositories = repositories
        hub.requested = []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield env | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}, hub.requested
        finally:
            hub.shutdown()
