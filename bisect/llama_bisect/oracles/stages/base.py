"""An oracle that starts the server of a line, and puts its own questions to it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import httpx2

from llama_bisect.inputs.requests import Request
from llama_bisect.observations import Job, Needs, Observation, Outcome, Probe
from llama_bisect.oracles.base import Description
from llama_bisect.oracles.command.endings import server_failure
from llama_bisect.oracles.command.oracle import CommandOracle
from llama_bisect.oracles.command.server import Server
from llama_bisect.oracles.command.trial import Trial
from llama_bisect.oracles.probing import own_log
from llama_build import Build

Fields = dict[str, Any]
Send = Callable[[str, Fields | None], Any]
"""It posts fields to a page, or with None gets it, and returns the reply's JSON."""


class ServerOracle(CommandOracle):
    """Its one case holds, as JSON, the fields that each of its requests gets."""

    watched: ClassVar[str]
    flags_of_ours: ClassVar[str] = ""

    @staticmethod
    @abstractmethod
    def question(server: Server, send: Send, fields: Fields) -> Observation: ...

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        fields = Request("", job.cases[0].text).fields
        work = partial(self._visit, self._trial(build, job), fields)
        return Probe((self.resources.provider.run_beside(build, work),), build.level)

    @classmethod
    def _visit(cls, trial: Trial, fields: Fields) -> Observation:
        with trial.started(f"{trial.command.serve} {cls.flags_of_ours}") as (server, _):

            def send(page: str, body: Fields | None) -> Any:
                method = "GET" if body is None else "POST"
                return (
                    server.request(method, page, trial.timeout, json=body).raise_for_status().json()
                )

            if not server.becomes_healthy(trial.timeout):
                return server_failure(server, trial.command.as_written)
            try:
                seen = cls.question(server, send, fields)
                return replace(seen, values={**seen.values, **own_log(server.log)})
            except httpx2.HTTPStatusError as error:
                detail = f"HTTP {error.response.status_code}, {error.response.text[:300]}"
                return Observation(Outcome.ERROR, detail=detail)
            except httpx2.TimeoutException:
                return Observation(Outcome.TIMEOUT)
            except (httpx2.TransportError, ValueError) as error:
                if server.has_died():
                    return server_failure(server)
                return Observation(Outcome.ERROR, detail=f"its reply is broken ({error})")

    def describe(self, reached: frozenset[str] | None) -> Description:
        described = super().describe(reached)
        return replace(
            described, watched=self.watched, unwatched=[], preface="", if_rounding="", runs=2
        )
