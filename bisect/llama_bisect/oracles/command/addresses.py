"""Give a server an address of ours, and lead its client there from the one that the user wrote."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llama_bisect.inputs.pasted_line import scripts_in
from llama_bisect.inputs.shell_line import Call, calls_in, edited, steps_of
from llama_bisect.oracles.command.relay import HOST, Exchange, Relay
from llama_build import InputError

_USUAL_PORT = "8080"
_PROGRAM = re.compile(r"(?<![\w.=:-])(llama-server(\.exe)?[\"']?|llama +server?)(?=\s|$)")
_VALUE = r"""(?:"[^"]*"|'[^']*'|(?:\$\([^)]*\)|`[^`]*`|[^\s;&|)"'])+)"""
_HOST_OPTION = re.compile(rf"""((?<![\w-])(["']?)--host\2[\s=]+|\bLLAMA_ARG_HOST=){_VALUE}""")
_PORT_OPTION = re.compile(rf"\s--port[\s=]+{_VALUE}")
_STATED_PORT = re.compile(r"""(?:--port[\s=]+|\bLLAMA_ARG_PORT=)["']?(\d+)""")
_OWN_HOST = r"localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]"
_ADDRESS = re.compile(
    r"""(?:[\w-]+=)?["']?(?:http://)?(?P<address>(?P<host>[\w.-]+|\[::1?\]):(?P<port>\d+))\b"""
)


def _with_our_options(line: str, call: Call, port: int) -> str:
    """Only whole words change, so a value that happens to hold `--port` stays as it is."""
    edits, has_our_port = [], "LLAMA_BISECT_PORT" in line
    for option in call.options:
        flag, is_joined, _ = option.flag.raw.partition("=")
        if flag == "--host" or (flag == "--port" and not has_our_port):
            edits.append(call.removing(replace(option, value=None) if is_joined else option))
    for word in (word for step in steps_of(line) for word in step.words):
        if word.raw.startswith("LLAMA_ARG_HOST="):
            edits.append((word.start, word.end, f"LLAMA_ARG_HOST={HOST}"))
    return edited(
        line, [*edits, call.adding(f"--host {HOST}" + f" --port {port}" * (not has_our_port))]
    )


def at_our_address(line: str, port: int) -> str:
    """A reporter's command has an address of its own, which may be taken, or open to the world."""
    if call := next((it for it in calls_in(line) if it.name == "llama-server"), None):
        return _with_our_options(line, call, port)
    line = _HOST_OPTION.sub(rf"\g<1>{HOST}", line)  # the server is inside quotes, or in a script
    program = _PROGRAM.search(line)
    if not program or "LLAMA_BISECT_PORT" in line:
        return line
    arguments = _PORT_OPTION.sub("", line[program.end() :])
    host = "" if "--host" in arguments else f" --host {HOST}"
    return f"{line[: program.end()]}{host} --port {port}{arguments}"


def variables(port: int) -> dict[str, str]:
    unproxied = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST, "localhost"]
    return {
        "LLAMA_BISECT_URL": f"http://{HOST}:{port}",
        "LLAMA_BISECT_PORT": str(port),
        "no_proxy": ",".join(filter(None, unproxied)),
    }


def _port_of(serve: str) -> str:
    return str([os.environ.get("LLAMA_ARG_PORT") or _USUAL_PORT, *_STATED_PORT.findall(serve)][-1])


def led_to(port: int, serve: str, line: str) -> str:
    """Replace the server's address where it is a word of the line.

    If none has its port, any address on this machine is meant: reporters paste from two sessions.
    """
    words = [word for step in steps_of(line) for word in step.words]
    found = [(word, it) for word in words if (it := _ADDRESS.match(word.raw))]
    meant = [(word, it) for word, it in found if it["port"] == _port_of(serve)]
    if not meant and "LLAMA_BISECT_" not in line:
        meant = [(word, it) for word, it in found if re.fullmatch(_OWN_HOST, it["host"])]
    spans = [[word.start + at for at in it.span("address")] for word, it in meant]
    return edited(line, [(start, end, f"{HOST}:{port}") for start, end in spans])


@contextlib.contextmanager
def at_the_users_port(servers_port: int, serve: str, advice: str = "") -> Iterator[Relay]:
    """The port that a server's line names leads to ours, on loopback."""
    try:
        relay = Relay(int(_port_of(serve)), servers_port)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"port {_port_of(serve)} cannot be used ({error}): end what listens there, or"
            f" {advice or 'give the server another --port'}"
        ) from error
    with relay.running():
        yield relay


@dataclass(frozen=True)
class Client:
    line: str
    variables: dict[str, str]
    relays: list[Relay]

    @property
    def exchanges(self) -> list[Exchange]:
        return [exchange for relay in self.relays for exchange in relay.exchanges]


@contextlib.contextmanager
def reaching(servers_port: int, serve: str, line: str) -> Iterator[Client]:
    """A script cannot be rewritten, so if one names the user's port, that leads there too."""
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay(0, servers_port).running())]
        line, port = led_to(relays[0].port, serve, line), _port_of(serve)
        code = "\n".join([line, *scripts_in(line).values()])
        names_it = re.search(rf"(?i)(?:{_OWN_HOST}|port)\W{{1,5}}{port}\b", code)
        if names_it and "LLAMA_BISECT_" not in code and int(port) != relays[0].port:
            advice = "have the command's script read $LLAMA_BISECT_URL"
            relays.append(stack.enter_context(at_the_users_port(servers_port, serve, advice)))
        yield Client(line, variables(relays[0].port), relays)
