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
import zipfile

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


class Mirror:
    """`files` holds what it serves, by path. `spoil` may answer a request in its place."""

    def __init__(self):
        self.files, self.tags, self.listings = {}, {}, {}
        self.has_api, self.spoil, self.seen = True, None, []

    def tag(self, number, commit=None):
        tag = f"b{number}"
        self.tags.setdefault(tag, commit or hashlib.sha1(tag.encode()).hexdigest())
        self.listings.setdefault(tag, [])
        return tag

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
        self.seen.append((request.path, dict(request.headers)))
        if self.spoil and self.spoil(request):
            return
        path = request.path.partition("?")[0]
        tag = path.removeprefix("/releases/tags/")
        if path == "/info/refs":
            lines = (f"003d{commit} refs/tags/{tag}\n" for tag, commit in self.tags.items())
            request.reply("".join(lines).encode(), "text/plain")
        elif self.has_api and tag in self.listings:
            request.reply(json.dumps({"assets": self.listings[tag]}).encode(), "application/json")
        elif path not in self.files:
            request.send_error(404)
        elif wanted := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", "")):
            request.reply(
                self.files[path][int(wanted[1]) :], "application/octet-stream", status=206
            )
        else:
            request.reply(self.files[path], "application/octet-stream")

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
    """The files, by path, of a conda-forge whose llama.cpp builds all need one other package."""
    files, records = {}, {}
    for name, version in [("runtime", 1), *(("llama.cpp", number) for number in builds)]:
        record = {"name": name, "version": str(version), "build": "cpu_0", "build_number": 0}
        record |= {"subdir": system, "depends": [] if name == "runtime" else ["runtime"]}
        members = {
            "info/index.json": json.dumps(record).encode(),
            "info/files": f"bin/{name}\n".encode(),
            f"bin/{name}": str(version).encode(),
        }
        data = bz2.compress(gzip.decompress(archive(".tar.gz", members)))
        file_name = f"{name}-{version}-cpu_0.tar.bz2"
        files[f"/conda-forge/{system}/{file_name}"] = data
        records[file_name] = record | {"sha256": hashlib.sha256(data).hexdigest()}
    for folder, packages in ((system, records), ("noarch", {})):
        files[f"/conda-forge/{folder}/repodata.json"] = json.dumps({"packages": packages}).encode()
    return files


def files_that_hold(secret, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.relative_to(folder) for path in files if secret.encode() in path.read_bytes()]
