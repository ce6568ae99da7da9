"""Send requests to a server in their order and with their overlap, and learn both from a client."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import httpx2

from llama_bisect.inputs.requests import Request
from llama_bisect.oracles.command.relay import Exchange
from llama_bisect.oracles.command.server import Server
from llama_build.process import OUTPUT_LIMIT, Finished

_CUT_SHORT = 18  # the status that curl would have


class _Replay:
    def __init__(self, requests: Sequence[Request], headers: Mapping[str, str]) -> None:
        self._requests = requests
        self.exchanges = [
            Exchange(it.method, it.page, dict(headers), bytearray(it.body)) for it in requests
        ]
        self.errors: list[str] = []

    async def _exchange(
        self, client: httpx2.AsyncClient, exchange: Exchange, has_begun: asyncio.Event
    ) -> None:
        sent = {"content": bytes(exchange.body), "headers": exchange.headers}
        try:
            async with client.stream(exchange.method, exchange.page, **sent) as reply:  # type: ignore[arg-type]
                exchange.status = reply.status_code
                async for chunk in reply.aiter_bytes():
                    has_begun.set()
                    exchange.reply += chunk
                    if len(exchange.reply) > OUTPUT_LIMIT:
                        break
        except httpx2.HTTPError as error:
            self.errors.append(f"the reply from {exchange.page} failed: {error!r}")
        has_begun.set()

    async def run(self, url: str, timeout: float) -> None:
        """A server closes connections that are idle, so each request gets its own."""
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        client = httpx2.AsyncClient(trust_env=False, timeout=None, verify=False, limits=limits)
        client.base_url = httpx2.URL(url)
        begun, tasks = [asyncio.Event() for _ in self._requests], list[asyncio.Task[None]]()
        async with asyncio.timeout(timeout), client, asyncio.TaskGroup() as group:
            for request, exchange, event in zip(self._requests, self.exchanges, begun, strict=True):
                for earlier, task in enumerate(tasks):
                    if earlier in request.interrupts:
                        await begun[earlier].wait()
                    elif earlier not in request.overlaps:
                        await task
                tasks.append(group.create_task(self._exchange(client, exchange, event)))


def send(
    server: Server, requests: Sequence[Request], key: str, timeout: float
) -> tuple[Finished, list[Exchange]]:
    """It ends as a command would that printed each reply, in the order of the requests."""
    headers = {"content-type": "application/json"}
    replay = _Replay(requests, headers | ({"authorization": f"Bearer {key}"} if key else {}))
    start, timed_out = time.perf_counter(), False
    try:
        server.host.runner.abandonable(lambda: asyncio.run(replay.run(server.url, timeout)))
    except TimeoutError:
        timed_out = True
    output = b"\n".join(exchange.reply for exchange in replay.exchanges)
    status, errors = _CUT_SHORT * bool(replay.errors), "\n".join(replay.errors).encode()
    seconds, flooded = time.perf_counter() - start, len(output) > OUTPUT_LIMIT
    return Finished(status, output, errors, timed_out, flooded, seconds), replay.exchanges


def requests_of(exchanges: Sequence[Exchange]) -> list[Request]:
    """What a client has asked. If it has posted anything, what it only fetched is left out."""
    posted = [it for it in exchanges if it.method not in ("GET", "HEAD", "OPTIONS")]
    ordered, requests = sorted(posted or exchanges, key=lambda it: it.sent_at), list[Request]()
    for exchange in ordered:
        earlier = range(len(requests))
        overlaps = tuple(at for at in earlier if ordered[at].ended_at > exchange.sent_at)
        interrupts = tuple(at for at in overlaps if ordered[at].begun_at < exchange.sent_at)
        sent = exchange.page, bytes(exchange.body), exchange.method
        requests.append(Request(*sent, overlaps, interrupts))
    return requests
