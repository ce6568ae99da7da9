"""Pass a command's connections on to its server unchanged, and note what was asked and answered."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import h11

from llama_build.process import OUTPUT_LIMIT

HOST = "127.0.0.1"
_SECONDS_BETWEEN_LOOKS = 0.01


@dataclass
class Exchange:
    method: str
    page: str
    headers: dict[str, str]
    body: bytearray = field(default_factory=bytearray)
    status: int = 0
    """It stays 0 if no reply came."""
    reply: bytearray = field(default_factory=bytearray)


def _events(side: h11.Connection) -> Iterator[h11.Event]:
    """Up to the end of one message."""
    while isinstance(event := side.next_event(), h11.Event):
        if isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
            return
        yield event


def _exchanges(sent: bytes, received: bytes) -> Iterator[Exchange]:
    """Read both directions of a connection, as far as they are HTTP."""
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
            client.send(request)
            client.receive_data(received)
            for event in _events(client):
                if isinstance(event, h11.Response):
                    exchange.status = event.status_code
                exchange.reply += event.data if isinstance(event, h11.Data) else b""
            sent, received = server.trailing_data[0], client.trailing_data[0]


def _pass_on(source: socket.socket, target: socket.socket, kept: bytearray) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            kept += chunk[: OUTPUT_LIMIT - len(kept)]
            target.sendall(chunk)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 128
    allow_reuse_address = hasattr(socket, "SO_REUSEPORT")  # on Windows it would take a used port

    def __init__(self, port: int, servers_port: int) -> None:
        super().__init__((HOST, port), socketserver.BaseRequestHandler)
        self._servers_port = servers_port
        self._connections: list[tuple[bytearray, bytearray]] = []

    def finish_request(self, client: object, _address: object) -> None:
        assert isinstance(client, socket.socket)
        sent, received = bytearray(), bytearray()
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
        both = [(bytes(sent), bytes(received)) for sent, received in self._connections]
        return [exchange for sent, received in both for exchange in _exchanges(sent, received)]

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
