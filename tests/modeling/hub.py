"""Stand-ins for the Hub: its cache on disk, and a server on localhost that takes uploads."""

import base64
import contextlib
import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import close_session

TOKEN = "stand-in"
COMMIT = "1" * 40
_HOST = "127.0.0.1"


def put_in_hub_cache(folder, cache, name):
    """Lays `folder` out as a download of `name` would, and returns its snapshot of symbolic links."""
    repository = cache / f"models--{name.replace('/', '--')}"
    for part in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for number, path in enumerate(folder.iterdir()):
        shutil.copyfile(path, repository / "blobs" / str(number))
        (repository / "snapshots" / COMMIT / path.name).symlink_to(f"../../blobs/{number}")
    return repository / "snapshots" / COMMIT


class _Handler(BaseHTTPRequestHandler):
    """Every repository is empty to a reader. A commit's files are written under the server's `root`."""

    def do_HEAD(self):
        self.reply(404, None, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        action = re.fullmatch(r"/api/models/(\w+/\w+)/(preupload|commit)/main", self.path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"error": "wrong token"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            self.reply(200, {"url": f"{self.server.url}/{asked['organization']}/{asked['name']}"})
        elif self.path == "/api/validate-yaml":
            self.reply(200, {})
        elif action and action[2] == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply(200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif action:
            repository = self.server.root / action[1]
            repository.mkdir(parents=True, exist_ok=True)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    (repository / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
            self.reply(200, {"commitUrl": f"{self.server.url}/{action[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply(404, {"error": f"the stand-in has no {self.path}"})

    def reply(self, status, content, headers=None):
        body = b"" if content is None else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *unused):
        pass


@contextlib.contextmanager
def stand_in_hub(root, monkeypatch):
    """Points the Hub's client at a server of our own, and lets it reach no other."""
    resolve = socket.getaddrinfo

    def only_ours(host, port, *args, **kwargs):
        assert (host, port) == server.server_address, f"a request was about to go to {host}"
        return resolve(host, port, *args, **kwargs)

    with ThreadingHTTPServer((_HOST, 0), _Handler) as server, monkeypatch.context() as patch:
        server.root, server.url = root, f"http://{_HOST}:{server.server_port}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            patch.setattr(f"huggingface_hub.constants.{name}", value)
        patch.setattr("transformers.utils.hub._hf_api", None)  # it remembers its endpoint
        patch.setattr(socket, "getaddrinfo", only_ours)
        patch.setenv("no_proxy", _HOST)
        close_session()  # and with it any open connection, and the proxies that it read
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            close_session()
