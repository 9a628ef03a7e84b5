"""Enough of Cloud Storage's JSON API, on loopback, for gcsfs.

As in a real bucket, objects appear whole, and there is no append, rename or lock.
"""

import base64
import hashlib
import http.server
import itertools
import json
import re
import sys
import threading
import time
from urllib.parse import parse_qsl, unquote, urlsplit

UNAVAILABLE = 503, {"error": {"code": 503, "message": "Backend Error"}}, {}


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads = {}, {}  # name: (content, generation)
        self.numbers, self.lock = itertools.count(1), threading.Lock()
        self.logins = []  # Each request's Authorization header
        self.moved_to = ""  # The address that every request is redirected to
        # Each takes a request's method and object. `fails` may also stall.
        self.fails = self.loses_answer = self.cuts_answer = lambda method, name: False
        self.byte_seconds = lambda: 0  # The pause before an answer's next byte
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # Clients cancel their reads.
            super().handle_error(*arguments)

    def environment(self):
        """Sends every client here, its search for credentials included."""
        host = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
            "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
        }

    def put(self, name, content):
        self.objects[name] = (bytes(content), next(self.numbers))
        return self.describe(name)

    def contents(self, prefix=""):
        return {
            name: each[0] for name, each in self.objects.copy().items() if name.startswith(prefix)
        }

    def describe(self, name):
        content, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            **dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z"),
        }

    def listing(self, prefix="", delimiter="", startOffset="", endOffset="\U0010ffff", **_):
        items, prefixes = [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and startOffset <= name < endOffset:
                if delimiter and delimiter in name[len(prefix) :]:
                    prefixes.add(prefix + name[len(prefix) :].partition(delimiter)[0] + delimiter)
                else:
                    items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        path, query = url.path, dict(parse_qsl(url.query))
        name = unquote(path.rpartition("/o/")[2]) if "/o/" in path else query.get("name", "")
        if query.get("uploadType") == "multipart":
            parts = re.fullmatch(rb"(--\S+)\n.*?\n\n(.*?)\n\1\n.*?\n\n(.*)\n\1--", body, re.DOTALL)
            if not parts:  # Its sender was killed.
                return
            name, body = json.loads(parts[2])["name"], parts[3]
        self.server.logins.append(self.headers["Authorization"])
        status, content, headers = UNAVAILABLE
        if self.server.moved_to:
            status, content, headers = 307, b"", {"Location": self.server.moved_to + self.path}
        elif not self.server.fails(self.command, name):
            with self.server.lock:
                answer = self.answer(path, query, name, body)
            if not self.server.loses_answer(self.command, name):
                status, content, headers = answer
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = self.server.cuts_answer(self.command, url.path)
        content = content[:-1] if self.close_connection else content
        while (pause := self.server.byte_seconds()) and content:
            time.sleep(pause)
            self.wfile.write(content[:1])
            content = content[1:]
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def answer(self, path, query, name, body):
        bucket = self.server
        generation = str(bucket.objects.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition Failed"}}, {}
        if path.startswith("/upload"):
            return self.upload(name, query, body)
        if "/rewriteTo/" in path:
            source = unquote(path.partition("/o/")[2].partition("/rewriteTo/")[0])
            return 200, {"done": True, "resource": bucket.put(name, bucket.objects[source][0])}, {}
        if path.endswith(("/b/bucket/o", "/b/bucket/o/")):
            return 200, bucket.listing(**query), {}
        if path.rstrip("/").endswith("/b/bucket"):
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if name not in bucket.objects:
            return 404, {"error": {"code": 404, "message": "Not Found"}}, {}
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, bucket.describe(name), {}
        content, headers = bucket.objects[name][0], {"x-goog-generation": generation}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        if start >= len(content):
            return 416, b"Request range not satisfiable", {}
        part = content[start : int(last) + 1 if first and last else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, headers

    def upload(self, name, query, body):
        bucket = self.server
        if "upload_id" in query:
            name, content = bucket.uploads[query["upload_id"]]
            content += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
            return 200, bucket.put(name, content), {}
        if query["uploadType"] == "resumable":
            number = str(next(bucket.numbers))
            bucket.uploads[number] = (name or json.loads(body)["name"], bytearray())
            return (
                200,
                b"",
                {"Location": f"http://{self.headers['Host']}/upload?upload_id={number}"},
            )
        return 200, bucket.put(name, body), {}
