"""Pass a command's connections on to its server unchanged, and note what was asked and answered."""

import contextlib
import itertools
import math
import socket
import socketserver
import threading
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

import h11

from llama_build.process import OUTPUT_LIMIT

HOST = "127.0.0.1"
_END_OF_CHUNKS = b"\r\n0\r\n\r\n"
_SECONDS_BETWEEN_LOOKS = 0.01
_MOMENTS = itertools.count()  # a clock may be too coarse to tell the order of two chunks


@dataclass
class Exchange:
    method: str
    page: str
    headers: dict[str, str]
    body: bytearray = field(default_factory=bytearray)
    status: int = 0
    """It stays 0 if no reply came."""
    reply: bytearray = field(default_factory=bytearray)
    sent_at: float = math.inf
    begun_at: float = math.inf
    ended_at: float = math.inf
    """These tell only what came first, among all that a relay has passed on."""


class _Stream:
    """What has gone one way through a connection, and when."""

    def __init__(self) -> None:
        self.data, self._arrivals = bytearray(), list[tuple[int, int]]()

    def add(self, chunk: bytes) -> None:
        if room := OUTPUT_LIMIT - len(self.data):
            self._arrivals.append((len(self.data) + len(chunk), next(_MOMENTS)))
            self.data += chunk[:room]

    def moment(self, length: int) -> float:
        """When it first held so many bytes."""
        at = bisect_left(self._arrivals, (length, 0))
        return self._arrivals[at][1] if at < len(self._arrivals) else math.inf


def _events(side: h11.Connection) -> Iterator[h11.Event]:
    """Up to the end of one message."""
    while isinstance(event := side.next_event(), h11.Event):
        if isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
            return
        yield event


def _exchanges(requests: _Stream, replies: _Stream) -> Iterator[Exchange]:
    """Read both directions of a connection, as far as they are HTTP."""
    sent, received = bytes(requests.data), bytes(replies.data)
    all_sent, all_received = len(sent), len(received)
    with contextlib.suppress(h11.ProtocolError):
        while sent:
            server, client = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)
            server.receive_data(sent)
            if not isinstance(request := server.next_event(), h11.Request):
                return
            headers = {key.decode(): value.decode("latin-1") for key, value in request.headers}
            exchange = Exchange(request.method.decode(), request.target.decode(), headers)
            yield exchange
            for event in _events(server):
                exchange.body += event.data if isinstance(event, h11.Data) else b""
            sent = server.trailing_data[0]
            exchange.sent_at = requests.moment(all_sent - len(sent))
            client.send(request)
            client.receive_data(received)
            for event in _events(client):
                if isinstance(event, h11.Response):
                    exchange.status = event.status_code
                    exchange.begun_at = replies.moment(
                        all_received - len(client.trailing_data[0]) + 1
                    )
                exchange.reply += event.data if isinstance(event, h11.Data) else b""
            # A client that has read the last event need not wait for the end of the message.
            received = client.trailing_data[0]
            end = all_received - len(received) - len(_END_OF_CHUNKS)
            exchange.ended_at = replies.moment(end) if exchange.status else exchange.sent_at


def _pass_on(source: socket.socket, target: socket.socket, kept: _Stream) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            kept.add(chunk)
            target.sendall(chunk)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 128
    allow_reuse_address = hasattr(socket, "SO_REUSEPORT")  # on Windows it would take a used port

    def __init__(self, port: int, servers_port: int) -> None:
        super().__init__((HOST, port), socketserver.BaseRequestHandler)
        self._servers_port = servers_port
        self._connections: list[tuple[_Stream, _Stream]] = []

    def finish_request(self, client: object, _address: object) -> None:
        assert isinstance(client, socket.socket)
        sent, received = _Stream(), _Stream()
        self._connections.append((sent, received))
        with contextlib.suppress(OSError), socket.socket() as server:
            server.connect((HOST, self._servers_port))
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pass_on, args=(client, server, sent), daemon=True).start()
            _pass_on(server, client, received)

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    @property
    def exchanges(self) -> list[Exchange]:
        return [exchange for both in self._connections for exchange in _exchanges(*both)]

    @contextlib.contextmanager
    def running(self) -> Iterator["Relay"]:
        with self:
            threading.Thread(
                target=self.serve_forever, args=[_SECONDS_BETWEEN_LOOKS], daemon=True
            ).start()
            try:
                yield self
            finally:
                self.shutdown()
