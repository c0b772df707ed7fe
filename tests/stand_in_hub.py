"""The few routes of the Hugging Face Hub that downloads use, served on the loopback address."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub:
    def __init__(self):
        self.repos, self.requests = {}, []
        self.revisions = {}  # the commit and the files, by kind, repository and tag or commit
        self.faults = []  # what the next requests get: a status, or a float of seconds to wait
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def add(self, kind, repo, files):
        """Publish `files`, a dict from path to bytes, as a "model" or a "dataset"."""
        self.repos[kind, repo] = files

    def tag(self, kind, repo, tag, commit, files):
        """Publish other `files` beside those of the main branch."""
        self.revisions |= {(kind, repo, name): (commit, files) for name in (tag, commit)}

    def at(self, kind, repo, revision):
        """The commit and the files. The main branch also answers for `refs/convert/parquet`."""
        if revision in (None, "main", COMMIT) or revision.startswith("refs"):
            return COMMIT, self.repos[kind, repo]
        return self.revisions.get((kind, repo, revision), (None, None))

    def reset(self):
        self.revisions.clear()
        self.faults.clear()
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
        fault = self.hub.faults.pop(0) if self.hub.faults else None
        if isinstance(fault, float):
            time.sleep(fault)
        elif fault:
            self.send(fault)
        elif api := re.fullmatch(
            r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        ):
            kind, repo, route, revision, folder = api.groups()
            if found := self.find(kind, repo, revision):
                self.answer_api(repo, *found, route, folder)
        elif file := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            if found := self.find("dataset" if file[1] else "model", file[2], file[3]):
                self.answer_file(*found, unquote(file[4]))
        else:
            self.send(404)

    do_HEAD = do_POST = do_GET

    def find(self, kind, repo, revision):
        """The commit and its files; or None, once it has answered that there are none."""
        if (kind, repo) not in self.hub.repos:
            return self.send(404, **{"X-Error-Code": "RepoNotFound"})
        commit, files = self.hub.at(kind, repo, revision)
        return (commit, files) if commit else self.send(404, **{"X-Error-Code": "RevisionNotFound"})

    def answer_api(self, repo, commit, files, route, folder):
        if route in ("tree", "paths-info"):
            body = [_entry(name, data) for name, data in files.items()]
            if folder:
                return self.send(404, **{"X-Error-Code": "EntryNotFound"})
        else:
            body = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.send(200, json.dumps(body).encode())

    def answer_file(self, commit, files, name):
        if name not in files:
            return self.send(404, **{"X-Error-Code": "EntryNotFound"})
        data = files[name]
        headers = {"ETag": f'"{_entry(name, data)["oid"]}"', "X-Repo-Commit": commit}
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
