"""What a revision makes of the vocabulary itself: stop tokens, special ids, every piece."""

from collections.abc import Sequence

from llama_bisect.inputs.cases import VOCABULARY, Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Probe
from llama_bisect.oracles.base import Observe
from llama_bisect.oracles.tokens.oracle import TokenOracle
from llama_build import InputError


class VocabularyOracle(TokenOracle):
    """The token oracle with one case, which is the vocabulary."""

    name = "vocab"
    own_cases = (VOCABULARY,)
    second_look = (1, 0)

    def check_cases(self, cases: Sequence[Case]) -> None:
        if any(case.kind != VOCABULARY.kind for case in cases):
            raise InputError("--watch vocab takes no input")

    def check_metric(self, metric: Metric) -> None:
        raise InputError("--watch vocab has nothing to measure")

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        return [(VOCABULARY, 1)]

    def needs(self, job: Job) -> Needs:
        self.check_cases(job.cases)
        return super().needs(job)

    def scope(self, cases: int, closely: bool) -> str:
        return (
            "watched: stop tokens, special ids, attributes, adding BOS and EOS, and every piece, as"
            " far as both eras state them; not watched: how any text is tokenized, chat templates"
            " and generated text"
        )

    def advice(self, good: Probe) -> list[str]:
        return ["for a prompt that is rendered wrongly, try --watch template --chat request.json"]

    def second_opinion(self, observe: Observe) -> list[str]:
        return []

    def options(self, case: Case) -> list[str]:
        return ["--watch", self.name]
