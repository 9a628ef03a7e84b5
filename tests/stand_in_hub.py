"""A Hugging Face hub on loopback, which this process's huggingface_hub talks to."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
import types
from urllib.parse import unquote

from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http


class Handler(http.server.BaseHTTPRequestHandler):
    """A subclass's `answer` returns the status, the headers and the body."""

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Repositories(Handler):
    """`server.repositories` maps a name to its `files`, and whether it is `private`."""

    def answer(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        if status := server.fails(self.command, path):
            return status, {}, b""
        if path == "/api/validate-yaml":
            return 200, {}, b"{}"
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            is_private = asked.get("visibility") == "private" or asked.get("private", False)
            server.repositories.setdefault(name, {"files": {}, "private": is_private})
            return 200, {}, json.dumps({"url": f"{constants.ENDPOINT}/{name}"}).encode()
        pattern = r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/?(.*))?"
        name, verb, rest = re.fullmatch(pattern, path).groups()
        if name not in server.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        repository = server.repositories[name]
        files = repository["files"]
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        if verb == "resolve":
            body = files.get(re.sub(r"^(refs/convert/parquet|[^/]+)/", "", rest))
            if body is None:
                return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body
        if verb == "tree":
            found = [
                {"type": "file", "path": x, "size": len(y), "oid": hashlib.sha1(y).hexdigest()}
                for x, y in files.items()
            ]
        elif verb == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            found = {"files": [{"path": x["path"]} | modes for x in json.loads(self.body)["files"]]}
        elif verb == "commit":
            for line in map(json.loads, self.body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            found = {"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/{name}/commit/0"}
        else:
            siblings = [{"rfilename": each} for each in files]
            found = {"id": name, "sha": commit, "private": repository["private"]}
            found["siblings"] = siblings
        return 200, {}, json.dumps(found).encode()


@contextlib.contextmanager
def serving(handler, monkeypatch, cache):
    """`server.fails(method, path)` may give a request an error status."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.fails, server.repositories = lambda *_: 0, {}
        address = f"http://127.0.0.1:{server.server_port}"
        url = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_stand_in")
        # The library would wait 23 seconds between its retries.
        clock = types.SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None})
        monkeypatch.setattr(_http, "time", clock)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
