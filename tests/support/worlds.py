"""Made-up histories for the real engine. Only the source, the builds and the runs are fakes."""

import random
import re
from pathlib import Path
from types import SimpleNamespace

from llama_bisect import Case, Command, Observation, Outcome, Probe, Untestable
from llama_bisect.aspects import EXIT_STATUS, FAILURE, IDS
from llama_bisect.engine.bisection import Question, RangeSearch
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.proof import answer
from llama_bisect.engine.timeline import Timeline
from llama_bisect.inputs.cases import NO_INPUT
from llama_bisect.observations import Needs
from llama_bisect.oracles.base import Clue
from llama_bisect.oracles.command.oracle import CommandOracle
from llama_bisect.oracles.tokens.oracle import TokenOracle
from llama_bisect.providers import Provider
from llama_bisect.settings import Settings
from llama_build import Build, LeftOut, Level, Revision, Source, Tree
from llama_build.sources import History
from llama_build.tree import File

VOCAB = "src/llama-vocab.cpp"
CASE = Case(b"text", add_special=True, parse_special=True)
# What a revision does is a word: one of these, or any other, which stands for some ids.
BROKEN = "-"
FAILURES = {
    "crash": Observation(Outcome.CRASH, signal="SIGSEGV"),
    "abort": Observation(Outcome.CRASH, signal="SIGABRT"),
    "hang": Observation(Outcome.TIMEOUT),
    "refuse": Observation(Outcome.LOAD_ERROR, detail="unknown architecture"),
}
LEFT_OUT = "left-out"
RUN_SECONDS, BUILD_SECONDS = 0.2, 200


def ids_of(word):
    return Observation(Outcome.OK, {IDS: tuple(word.encode())})


def exited(status):
    failure = "a bad exit status" if status else ""
    return Observation(Outcome.OK, {EXIT_STATUS: status, FAILURE: failure})


def straight(length):
    return {"0": ()} | {str(n): (str(n - 1),) for n in range(1, length)}


class World(Source, Provider):
    """`graph` gives each revision's parents, oldest first, and `does` its word.

    `on_lean` overrides that for lean builds, and `on_short` for probes that stop early. `graft`
    gives the word for a donor's graft.
    """

    def __init__(self, graph, does, *, on_lean=(), likely=(), built=(), cores=1, graft=None):
        self.graph, self.does, self.on_lean = graph, does, dict(on_lean)
        self.likely, self.built, self.cores = set(likely), set(built), cores
        self.graft = graft or does.get
        self.on_short = {}
        self.jobs, self.real_builds = [], set()
        self.interrupt_at = None  # the number of the job at which Ctrl-C strikes
        self.seconds, self.compiled = 0.0, set()
        self.ancestors = {}
        for name, parents in graph.items():
            self.ancestors[name] = {name}.union(*(self.ancestors[parent] for parent in parents))

    def resolve(self, revision):
        return revision

    def describe(self, revision):
        return Revision(revision, self.graph[revision])

    def merge_base(self, one, other):
        common = self.ancestors[one] & self.ancestors[other]
        return next(name for name in reversed(self.graph) if name in common)

    def history(self, old, new):
        inside = self.ancestors[new] - self.ancestors[old]
        parents = {name: self.graph[name] for name in self.graph if name in inside}
        touched = {name: [VOCAB if name in self.likely else "README.md"] for name in parents}
        return History(parents, touched)

    def tree(self, job):
        return Tree({VOCAB: File.of(job.subject.encode())})

    def prepare(self, backends=()):
        pass

    def levels(self, backend):
        return [Level.LEAN, Level.WIDE, Level.FULL]

    def require_device(self, build):
        pass

    def already_built(self, full):
        return self.built | (self.real_builds if full else self.compiled)

    def build(self, job, needs, level):
        if len(self.jobs) == self.interrupt_at:
            raise KeyboardInterrupt
        self.jobs.append(job)
        if isinstance(job.subject, str):
            is_built = job.subject in self.built or job.subject in self.compiled
            self.seconds += RUN_SECONDS if is_built else BUILD_SECONDS
            self.compiled.add(job.subject)
            if level == Level.FULL:
                self.real_builds.add(job.subject)
        if isinstance(job.subject, Tree):
            [(_, donor)] = job.subject.read([VOCAB])
            word = self.graft(donor.decode())
        elif job.until is not None:
            word = self.on_short.get(job.subject, self.does[job.subject])
        elif level == Level.LEAN:
            word = self.on_lean.get(job.subject, self.does[job.subject])
        else:
            word = self.does[job.subject]
        if word == BROKEN:
            raise Untestable("it does not build")
        if word == LEFT_OUT:
            raise LeftOut("it reaches something")
        return Build(Path(word), level)

    def observer(self, oracle):
        def in_turn(work, jobs):
            return list(map(work, jobs))

        return Observer(
            lambda: self, self, {"it": oracle}, self.cores, in_turn, lambda: self.seconds
        )

    def ask(self, oracle, ends, cases=(CASE,), expect=None, kind=RangeSearch, **question):
        def expected(cases):
            return [expect and ids_of(expect)] * len(cases)

        binaries = question.pop("binaries", None)
        asked = Question(ends, cases, expected, **question)
        return answer(asked, self.observer(oracle), kind, binaries)

    def run(self, good, bad, expect=None, **settings):
        return self.ask(Tokens(**settings), (good, bad), expect=expect)

    def run_command(self, good, bad, status):
        """`status` gives the command's exit status for a word, anew at each call."""
        oracle = Script(lambda word: exited(status(word)), Command("x", exit_code=True))
        return self.ask(oracle, (good, bad), [NO_INPUT])

    def timeline(self, old, new, exhaustive=False):
        return self.ask(Tokens(), (old, new), kind=Timeline, exhaustive=exhaustive)


class Tokens(TokenOracle):
    """`answer` gives the observation for a word and a case."""

    def __init__(self, answer=lambda word, case: ids_of(word), **settings):
        super().__init__(SimpleNamespace(settings=Settings(**settings)))
        self._answer = answer

    def needs(self, job):
        return Needs()

    def observe(self, build, job, needs):
        results = (FAILURES.get(build.key) or self._answer(build.key, case) for case in job.cases)
        return Probe(tuple(results), build.level)


class TokensWithAClue(Tokens):
    def clue(self, aspect, before, after):
        return Clue("the first id", [re.compile(VOCAB)], 0, aspect)


class Script(CommandOracle):
    """`run` gives an observation for a revision's word, anew at each call."""

    def __init__(self, run, command, metric=None, **settings):
        resources = SimpleNamespace(settings=Settings(command=command, **settings))
        super().__init__(resources, metric=metric)
        self._run = run

    def needs(self, job):
        return Needs()

    def observe(self, build, job, needs):
        return Probe((self._run(build.key),), build.level)


def line(words, **more):
    """Revisions 0, 1, 2... `A*3` is three that do A."""
    does = []
    for part in words.split():
        word, _, count = part.partition("*")
        does += [word] * int(count or 1)
    return World(straight(len(does)), {str(n): word for n, word in enumerate(does)}, **more)


def graph(text):
    """`name=word<parent,parent`, oldest first."""
    parents, does = {}, {}
    for part in text.split():
        head, _, tail = part.partition("<")
        name, does[name] = head.split("=")
        parents[name] = tuple(tail.split(",")) if tail else ()
    return World(parents, does)


def told(result):
    """The status, then the culprit or the candidates."""
    names = [revision.id for revision in result.culprit.candidates] if result.culprit else []
    if len(names) > 2:
        names = [names[0], "..", names[-1]]
    return " ".join([result.status, *(["fix"] if result.is_fix else []), *names])


def random_graph(rng: random.Random):
    """From a straight line to a thicket of merges."""
    graph, merging = {"0": ()}, rng.choice([0, 0.1, 0.4])
    for number in range(1, rng.randint(3, 60)):
        recent = list(graph)[-6:]
        if rng.random() < merging:
            parents = rng.sample(recent, min(len(recent), rng.choice([1, 2, 2, 3])))
        else:
            parents = recent[-1:]
        graph[str(number)] = tuple(parents)
    return graph
