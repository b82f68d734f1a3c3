"""A Hub on loopback, which answers for files as the real one does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_good"


class MockHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # For each name, each revision's commit and files.
        self.gated = set()
        self.is_mirror = False  # A mirror lists nothing, and does not say what it has not found.
        self.drops_listings = False  # It then closes the connection with no answer.
        self.requests = 0
        self.downloads = []
        self.stalled = threading.Event()  # Set once half of the file `stalls_in` has been sent.
        self.stalls_in = None
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        """Gives the new commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.models.setdefault(name, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit

    def stall(self):
        self.stalled.set()
        self._closing.wait()

    def close(self):
        self._closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", file=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if file:
            self.server.downloads.append(file)
        if file and file == self.server.stalls_in:
            self.wfile.write(body[: len(body) // 2])
            self.server.stall()
        else:
            self.wfile.write(body)

    def refuse(self, status, code, **headers):
        if self.server.is_mirror:
            self.reply(404)
        else:
            self.reply(status, X_Error_Code=code, **headers)

    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        lists = path.startswith("/api/models/")
        name, found, rest = path.removeprefix("/api/models")[1:].partition(
            "/tree/" if lists else "/resolve/"
        )
        if not found:
            return self.reply(404)
        hub.requests += 1
        if lists and hub.drops_listings:
            return None
        revision, _, file = map(unquote, rest.partition("/"))
        token = self.headers.get("Authorization")
        if name not in hub.models:
            return self.refuse(404 if token else 401, "RepoNotFound")
        if name in hub.gated and token != f"Bearer {TOKEN}":
            return self.refuse(403 if token else 401, "GatedRepo")
        if revision not in hub.models[name]:
            return self.refuse(404, "RevisionNotFound")
        commit, files = hub.models[name][revision]
        listed = [
            {"type": "file", "path": one, "size": len(files[one]), "oid": commit}
            for one in files
            if lists and one.startswith(f"{file}/")
        ]
        if listed and not hub.is_mirror:
            return self.reply(200, json.dumps(listed).encode())
        if file not in files:
            return self.refuse(404, "EntryNotFound", X_Repo_Commit=commit)
        tag = hashlib.sha1(files[file]).hexdigest()
        return self.reply(200, files[file], file, X_Repo_Commit=commit, ETag=f'"{tag}"')

    do_HEAD = do_GET
