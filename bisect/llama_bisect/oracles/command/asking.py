"""A person tries each build's server from their own client, and says whether it is good."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from llama_bisect.aspects import FAILURE
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Job, Needs, Observation, Outcome, Probe
from llama_bisect.oracles.base import Description
from llama_bisect.oracles.command.addresses import at_the_users_port
from llama_bisect.oracles.command.endings import server_failure
from llama_bisect.oracles.command.oracle import CommandOracle
from llama_bisect.oracles.command.relay import HOST
from llama_bisect.oracles.command.trial import Trial
from llama_bisect.quoting import counted, short
from llama_bisect.resources import Resources
from llama_build import Build, InputError
from llama_build.cache import digest

logger = logging.getLogger(__name__)

T = TypeVar("T")

_VERDICTS = {
    "good": Observation(Outcome.OK, summary="judged good"),
    "bad": Observation(Outcome.OK, {FAILURE: "judged bad"}, summary="judged bad"),
    "skip": Observation(Outcome.UNTESTABLE, detail="you skipped it"),
}


class _Undo(Exception):
    """An answer has been taken back, so all that the search has made of it is void."""


class _Answers:
    """They are kept in the cache, in the order in which they were given."""

    def __init__(self, resources: Resources) -> None:
        settings, self._cache = resources.settings, resources.host.cache
        assert settings.command
        builds = settings.backend, sorted(settings.defines.items()), [*map(str, settings.patches)]
        self._key = digest(settings.command.serve, os.getcwd(), builds)
        entry = self._cache.get("answers", self._key)
        self.ends: list[str] = entry.facts["ends"] if entry else []
        self.given: dict[str, str] = dict(entry.facts["given"]) if entry else {}

    def save(self) -> None:
        self._cache.replace(
            "answers", self._key, {"ends": self.ends, "given": [*self.given.items()]}
        )

    def undo(self) -> None:
        revision, answer = self.given.popitem()
        logger.warning("Taking back that %s is %s", short(revision), answer)
        self.save()


def with_a_person(resources: Resources, ends: Sequence[str], search: Callable[[], T]) -> T:
    """Offer to resume an earlier search of this range, and start again after each undo."""
    answers, command = _Answers(resources), resources.settings.command
    assert command and command.ask
    if answers.ends != list(ends):
        answers.ends, answers.given = list(ends), {}
    while answers.given:
        given = ", ".join(f"{short(name)} {answer}" for name, answer in answers.given.items())
        question = f"This search has {counted(len(answers.given), 'answer')} already: {given}."
        choice = command.ask(question, ("resume", "undo", "new"))
        if choice == "resume":
            break
        answers.undo() if choice == "undo" else answers.given.clear()
    answers.save()
    while True:
        try:
            return search()
        except _Undo:
            _Answers(resources).undo()


class PersonOracle(CommandOracle):
    answers_once = True

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.settings.scheduler:
            raise InputError("--ask needs the server on this machine, so it takes no --scheduler")
        with at_the_users_port(0, self._command.serve or ""):  # a port that is taken shows now
            return super().cases(given)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        answers, revision = _Answers(self.resources), str(job.subject)
        if revision not in answers.given:
            answer = self._ask(self._trial(build, job), job, may_undo=bool(answers.given))
            if isinstance(answer, Observation):
                return Probe((answer,), build.level)
            if answer == "undo":
                raise _Undo
            answers.given[revision] = answer
            answers.save()
        return Probe((_VERDICTS[answers.given[revision]],), build.level)

    def _ask(self, trial: Trial, job: Job, may_undo: bool) -> str | Observation:
        """A server that does not start needs nobody to judge it."""
        command, choices = self._command, [*_VERDICTS, *["undo"] * may_undo]
        assert command.serve and command.ask
        with trial.started(command.serve) as (server, _):
            if not server.becomes_healthy(trial.timeout):
                return server_failure(server, command.as_written)
            with at_the_users_port(server.port, command.serve) as relay:
                question = f"{job.name} is at http://{HOST}:{relay.port}. Try it from your client."
                answer = command.ask(question, choices)
            if answer not in choices:
                raise InputError(f"an answer is one of {', '.join(choices)}, not {answer!r}")
            if server.has_ended():
                logger.warning("%s: %s", job.name, server_failure(server).summary)
        if answer == "bad":
            self._record(relay.exchanges)
        return answer

    def describe(self, reached: frozenset[str] | None) -> Description:
        described = replace(super().describe(reached), can_be_lean=False, only_failures=True)
        return replace(described, watched="what you tried", unwatched=["all else"], grafted=())
