"""A mirror of upstream's releases, or of conda-forge, on loopback."""

import bz2
import contextlib
import gzip
import hashlib
import io
import json
import re
import stat
import tarfile
import time
import zipfile
from urllib.parse import parse_qs, urlsplit

from support.servers import serve

# Each era's variant, extension and folder, as (Linux, Windows).
LAYOUTS = {
    "2024": (("ubuntu-x64", ".zip", "build/bin/"), ("win-avx2-x64", ".zip", "")),
    "2025": (("ubuntu-x64", ".zip", "build/bin/"), ("win-cpu-x64", ".zip", "")),
    "2026": (("ubuntu-x64", ".tar.gz", "llama-{tag}/"), ("win-cpu-x64", ".zip", "")),
}


def archive(extension, files):
    """`files` gives bytes for a file, and a `str` for a link."""
    data = io.BytesIO()
    if extension == ".zip":
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                if isinstance(content, str):
                    member.external_attr = stat.S_IFLNK << 16
                packed.writestr(member, content)
        return data.getvalue()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as packed:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return data.getvalue()


def contents(prefix):
    """A build's libraries and programs, and its headers, each by name."""

    def read(*patterns):
        paths = [path for pattern in patterns for path in prefix.glob(pattern) if path.is_file()]
        return {p.name: str(p.readlink()) if p.is_symlink() else p.read_bytes() for p in paths}

    return read("lib/*", "bin/*"), read("include/*.h")


def _answer(request, status, headers):
    request.send_response(status)
    for name, value in {**headers, "Content-Length": "0"}.items():
        request.send_header(name, value)
    request.end_headers()


class Mirror:
    """It is as strict as GitHub's documents say that GitHub is.

    `files` holds what it serves, by path. `spoil` may answer a request in its place. `left` has the
    requests that each limit still allows, and `counted` all that went against any. `parents` is the
    history that the API tells of.
    """

    def __init__(self):
        self.files, self.tags, self.listings, self.parents = {}, {}, {}, {}
        self.has_api, self.has_sources, self.spoil, self.seen = True, True, None, []
        self.left, self.counted, self.retry_after = {"api": 60, "files": 60}, [], 3600
        self.releases = {}

    def tag(self, number, commit=None):
        tag = f"b{number}"
        self.tags.setdefault(tag, commit or hashlib.sha1(tag.encode()).hexdigest())
        self.listings.setdefault(tag, [])
        return tag

    def release(self, name, number):
        """A proper release is an annotated tag on a build's commit, and has no binaries."""
        self.releases[name] = self.tags[self.tag(number)]
        self.listings[name] = [{"name": "nightly-tag.txt", "digest": None}]

    def upload(self, number, name, data):
        tag = self.tag(number)
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.listings[tag].append({"name": name, "digest": digest})
        path = f"/releases/download/{tag}/{name}"
        self.files[path] = data
        return path

    def publish(self, number, build, layout=LAYOUTS["2026"][0], commit=None):
        """`build` is what `contents` gives. Returns the archive's path."""
        tag, (binaries, headers) = self.tag(number, commit), build
        variant, extension, folder = layout
        for name, text in headers.items():
            place = "include/" if name == "llama.h" else "ggml/include/"
            if "ggml.h" in headers and "ggml-cpu.h" not in headers:  # all was at the top then
                place = ""
            self.files[f"/raw/{tag}/{place}{name}"] = text
        files = {folder.format(tag=tag) + name: data for name, data in binaries.items()}
        return self.upload(
            number, f"llama-{tag}-bin-{variant}{extension}", archive(extension, files)
        )

    def __call__(self, request):
        path = request.path.partition("?")[0]
        if request.headers["Host"].startswith("localhost"):  # where a redirect has led
            request.path = path = request.path.removeprefix("/stored")
            self.seen.append((path, dict(request.headers)))
            return (self.spoil and self.spoil(request)) or self._send(request, path)
        is_a_download = path.startswith("/releases/download/")
        if is_a_download and path in self.files:
            place = f"http://localhost:{request.server.server_port}/stored{path}"
            return _answer(request, 302, {"Location": place})
        self.seen.append((request.path, dict(request.headers)))
        if self.spoil and self.spoil(request):
            return None
        if not is_a_download and not path.startswith("/conda-forge/"):
            is_api = path.startswith(("/releases", "/commits"))
            if self._refuses(request, "api" if is_api else "files"):
                return None
            if is_api:
                return self._api(request, path)
        if path == "/info/refs":
            return request.reply(self._refs().encode(), "text/plain")
        return self._send(request, path)

    def _refuses(self, request, limit):
        self.counted.append(request.path)
        self.left[limit] -= 1
        if self.left[limit] >= 0:
            return False
        if limit == "api":
            reset = str(int(time.time()) + self.retry_after)
            _answer(request, 403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": reset})
        else:
            _answer(request, 429, {"Retry-After": str(self.retry_after)})
        if self.retry_after < 60:  # whoever waits as they are told finds the limit gone
            self.left[limit] = 60
        return True

    def _refs(self):
        refs = [(commit, tag) for tag, commit in self.tags.items()]
        for name, commit in self.releases.items():
            refs += [(hashlib.sha1(name.encode()).hexdigest(), name), (commit, name + "^{}")]
        return "".join(f"003d{commit} refs/tags/{name}\n" for commit, name in refs)

    def _api(self, request, path):
        tag, query = path.removeprefix("/releases/tags/"), parse_qs(urlsplit(request.path).query)
        if self.has_api and tag in self.listings:
            answer = {"assets": self.listings[tag]}
        elif self.has_api and path == "/commits":
            line = [commit for commit in self.parents if commit.startswith(query["sha"][0])]
            if not line:
                return request.reply(b"{}", "application/json", status=404)
            while line[-1] in self.parents:
                line.append(self.parents[line[-1]])
            page = min(100, int(query.get("per_page", [30])[0]))
            answer = [{"sha": commit} for commit in line[:page]]
        else:
            return request.send_error(404)
        return request.reply(json.dumps(answer).encode(), "application/json")

    def _sources(self, tag):
        """In git's order, in which large files come after the headers."""
        start = f"/raw/{tag}/"
        paths = sorted(path for path in self.files if path.startswith(start))
        files = {f"llama.cpp-{tag}/{path.removeprefix(start)}": self.files[path] for path in paths}
        return files and archive(".tar.gz", files | {f"llama.cpp-{tag}/models/large": bytes(99999)})

    def _send(self, request, path):
        data = self.files.get(path)
        if self.has_sources and (tag := re.fullmatch(r"/archive/(\w+)\.tar\.gz", path)):
            data = self._sources(tag[1]) or None
        if data is None:
            request.send_error(404)
        elif wanted := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", "")):
            request.reply(data[int(wanted[1]) :], "application/octet-stream", status=206)
        else:
            request.reply(data, "application/octet-stream")

    def asked_for(self, start):
        return [path for path, _ in self.seen if path.startswith(start)]


@contextlib.contextmanager
def mirrored(monkeypatch):
    mirror = Mirror()
    with serve(mirror) as server:
        mirror.url, handler = server.url, server.RequestHandlerClass
        handler.do_HEAD = handler.do_GET  # or rattler tries again for seconds
        monkeypatch.setenv("LLAMA_BISECT_RELEASES_MIRROR", server.url)
        yield mirror


def conda_channel(system, builds):
    """The files, by path, of a conda-forge whose llama.cpp builds all need one other package.

    A build is a version, or that with its build string.
    """
    files, records = {}, {}
    for name, build in [("runtime", 1), *(("llama.cpp", build) for build in builds)]:
        version, kind = build if isinstance(build, tuple) else (build, "cpu_0")
        record = {"name": name, "version": str(version), "build": kind, "build_number": 0}
        record |= {"subdir": system, "depends": [] if name == "runtime" else ["runtime"]}
        members = {
            "info/index.json": json.dumps(record).encode(),
            "info/files": f"bin/{name}\n".encode(),
            f"bin/{name}": str(version).encode(),
        }
        data = bz2.compress(gzip.decompress(archive(".tar.gz", members)))
        file_name = f"{name}-{version}-{kind}.tar.bz2"
        files[f"/conda-forge/{system}/{file_name}"] = data
        records[file_name] = record | {"sha256": hashlib.sha256(data).hexdigest()}
    for folder, packages in ((system, records), ("noarch", {})):
        files[f"/conda-forge/{folder}/repodata.json"] = json.dumps({"packages": packages}).encode()
    return files


def files_that_hold(secret, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.relative_to(folder) for path in files if secret.encode() in path.read_bytes()]
