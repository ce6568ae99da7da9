"""Local stand-ins for a package index and a git host."""

import contextlib
import hashlib
import http.server
import io
import os
import subprocess
import tarfile
import threading


@contextlib.contextmanager
def serve(answer):
    """Serve `answer(request)` on loopback. The server's `requests` lists the paths asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            with contextlib.suppress(ConnectionError):
                answer(self)

        do_POST = do_GET

        def reply(self, body, kind, length=None, status=200):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def git_host(root, token=None):
    """git's own smart HTTP backend over the repositories in `root`, for those with `token`."""

    def answer(request):
        if token and request.headers.get("Authorization") != f"Bearer {token}":
            request.send_error(403)
            return
        path, _, query = request.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        output = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, body = output.partition(b"\r\n\r\n")
        request.reply(body, head.decode().partition("Content-Type: ")[2].splitlines()[0])

    return serve(answer)


def release_archive(files):
    """A source release whose vendored tree has `files`; a `str` value is a symbolic link."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(f"release/vendor/llama.cpp/{path}")
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


class Index:
    """Set `trouble` to `drop` or `stall` to spoil the downloads."""

    def __init__(self, releases):
        self.files = {
            f"llama_cpp_python-{v}.tar.gz": release_archive(files) for v, files in releases.items()
        }
        self.trouble, self.stalled = None, threading.Event()

    def __call__(self, request):
        data = self.files.get(request.path.rpartition("/")[2])
        if data is None:
            links = (
                f'<a href="/{n}#sha256={hashlib.sha256(d).hexdigest()}">{n}</a>'
                for n, d in self.files.items()
            )
            request.reply("".join(links).encode(), "text/html")
            return
        trouble = self.trouble
        request.reply(data[: len(data) // 2] if trouble else data, "application/gzip", len(data))
        if trouble == "stall":
            self.stalled.set()
            request.rfile.read(1)  # until the client goes away
