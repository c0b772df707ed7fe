"""The few routes of the Hugging Face Hub that downloads use, served on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub:
    def __init__(self):
        self.repos, self.requests = {}, []
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def add(self, kind, repo, files):
        """Publish `files`, a dict from path to bytes, as a "model" or a "dataset"."""
        self.repos[kind, repo] = files

    def reset(self):
        self.repos.clear()
        self.requests.clear()


def _entry(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        self.hub.requests.append(unquote(path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if api := re.fullmatch(
            r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path
        ):
            self.answer_api(*api.groups())
        elif file := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            self.answer_file("dataset" if file[1] else "model", file[2], unquote(file[3]))
        else:
            self.send(404)

    do_HEAD = do_POST = do_GET

    def answer_api(self, kind, repo, route, folder):
        files = self.hub.repos.get((kind, repo))
        if files is None:
            return self.send(404, **{"X-Error-Code": "RepoNotFound"})
        if route in ("tree", "paths-info"):
            body = [_entry(name, data) for name, data in files.items()]
            if folder:
                return self.send(404, **{"X-Error-Code": "EntryNotFound"})
        else:
            body = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.send(200, json.dumps(body).encode())

    def answer_file(self, kind, repo, name):
        files = self.hub.repos.get((kind, repo))
        if files is None or name not in files:
            return self.send(404, **{"X-Error-Code": "EntryNotFound" if files else "RepoNotFound"})
        data = files[name]
        headers = {"ETag": f'"{_entry(name, data)["oid"]}"', "X-Repo-Commit": COMMIT}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.send(206, data[int(span[1]) : int(span[2] or len(data)) + 1], **headers)
        return self.send(200, data, **headers)

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
