"""A program that stands in for llama-server: `standin_server.py IDS`.

The ids of the stand-in's `llama-tokenize` say which revision it is. `/die` ends a shifted one,
and `/refuse` gets an error from it. `/typo` gets one from all. The page that `$DRIP` names comes a
byte at a time, for long. `/host` says which `--host` was given, which is never listened on.
"""

import http.server
import json
import os
import sys
import time
import uuid

IDS = sys.argv[1].split()
IS_SHIFTED = IDS[0] != "97"
BALLAST = b"x" * (100 << 20) if IS_SHIFTED and os.environ.get("HEAVY") else b""


class Handler(http.server.BaseHTTPRequestHandler):
    looks = 0

    def do_GET(self):
        Handler.looks += 1
        if self.path == "/die" and IS_SHIFTED:
            print("GGML_ASSERT(<slot>) failed", file=sys.stderr, flush=True)
            os.abort()
        if self.path == os.environ.get("DRIP"):
            self.drip()
            return
        self.send_response(503 if Handler.looks == 1 else 200)
        self.end_headers()
        if self.path == "/host":
            self.wfile.write(sys.argv[sys.argv.index("--host") + 1].encode())
            return
        reply = {"id": f"chatcmpl-{uuid.uuid4()}", "created": time.time(), "tokens": IDS}
        if self.path == "/typo" or (self.path == "/refuse" and IS_SHIFTED):
            reply = {"error": {"code": 404, "message": "File Not Found"}}
        self.wfile.write(b"loading" if Handler.looks == 1 else json.dumps(reply).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def drip(self):
        """It does end at last, so that a client without a time-out fails its test."""
        self.send_response(200)
        self.end_headers()
        for _ in range(200):
            self.wfile.write(b" ")
            time.sleep(0.05)


if pids := os.environ.get("PIDS"):
    with open(pids, "a") as file:
        print(os.getpid(), file=file)
address = os.environ["LLAMA_ARG_HOST"], int(os.environ["LLAMA_ARG_PORT"])
http.server.HTTPServer(address, Handler).serve_forever()
