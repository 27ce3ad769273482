"""Small servers on loopback that speak as a web server, S3 and the Hugging Face hub do, and can fail."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote


class Answers(BaseHTTPRequestHandler):
    """The server's `files` are bytes by path. Its `fault` may give a request another answer."""

    def do_GET(self):
        path, _, self.query = self.path.partition("?")
        self.name = unquote(path).lstrip("/")
        self.server.requests.append((self.command, self.path))
        answer = self.server.fault(self) or self.answer()
        status, body, headers = (answer, b"", {}) if isinstance(answer, int) else answer
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def file(self, name, **headers):
        if (content := self.server.files.get(name)) is None:
            return self.server.absent
        return 200, content, {"ETag": etag(content), **headers}

    def below(self, prefix):
        return sorted(name for name in self.server.files if name.startswith(prefix))

    def log_message(self, *_):
        pass


def etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


def page(html):
    return 200, html.encode(), {"Content-Type": "text/html; charset=utf-8"}


class Web(Answers):
    """The server's `link` writes a listing's links."""

    def answer(self):
        if not self.name.endswith("/"):
            is_folder = self.below(self.name + "/")
            return (301, b"", {"Location": f"/{quote(self.name)}/"}) if is_folder else self.file(self.name)
        inside = {"".join(name.removeprefix(self.name).partition("/")[:2]) for name in self.below(self.name)}
        links = [
            self.server.link.format(name=quote(name), folder=self.path.partition("?")[0]) for name in inside
        ]
        anchors = "".join(f'<a href="{link}">link</a>' for link in ["../", "?C=N;O=D", *links])
        return page(f"<title>Index of /{self.name}</title>{anchors}") if inside else self.server.absent


class Bucket(Answers):
    """S3 with one bucket, `models`."""

    def answer(self):
        if "list-type" not in self.query:
            return self.file(self.name.removeprefix("models/"))
        if self.server.absent != 404:
            return self.server.absent
        files, names = self.server.files, self.below(parse_qs(self.query).get("prefix", [""])[0])
        keys = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(files[name])}</Size><ETag>{etag(files[name])}</ETag></Contents>"
            for name in names
        )
        return (
            200,
            f"<ListBucketResult><KeyCount>{len(names)}</KeyCount>{keys}</ListBucketResult>".encode(),
            {},
        )


class Hub(Answers):
    """It has one model, under any name. As the real one does, it redirects to signed URLs."""

    def answer(self):
        commit, files = self.server.commit, self.server.files
        if "/tree/" in self.name:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            return 200, json.dumps(tree).encode(), {}
        if self.name.startswith("api/"):
            return 200, json.dumps({"id": "acme/embed", "sha": commit}).encode(), {}
        if self.name.startswith("cdn/"):
            return self.file(self.name.removeprefix("cdn/"), **{"X-Repo-Commit": commit})
        name = self.name.split("/", 4)[4]
        headers = {
            "X-Repo-Commit": commit,
            "X-Linked-ETag": etag(files[name]),
            "X-Linked-Size": len(files[name]),
        }
        return (
            302,
            b"",
            headers | {"Location": f"{self.server.url}/cdn/{quote(name)}?Signature=it%27s-secret"},
        )


@contextmanager
def site(answers):
    with ThreadingHTTPServer(("127.0.0.1", 0), answers) as server:
        server.url, server.files, server.requests = f"http://127.0.0.1:{server.server_port}", {}, []
        server.fault, server.absent, server.link, server.commit = lambda _: None, 404, "{name}", "a" * 40
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
