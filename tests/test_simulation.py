"""Random histories, bisected by the real engine and judged by the edits that were planted."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from llama_bisect import Observation, Outcome
from llama_bisect.aspects import IDS, Items, Weight
from llama_bisect.engine.proof import Binaries
from support.worlds import (
    BROKEN,
    CASE,
    FAILURES,
    LEFT_OUT,
    Tokens,
    TokensWithAClue,
    World,
    random_graph,
)

CASES = [CASE, replace(CASE, text=b"other")]
ASPECTS = [IDS, Items("a value", Weight.VALUE), Items("a label", Weight.FORM)]
OBSTACLES = (BROKEN, *FAILURES)
MOST_EDITS = 6


@dataclass(frozen=True)
class Edit:
    """A revision has it if it descends from `made` and not from `undone`.

    Its word is an obstacle, or `CASE,ASPECT,PLACE`: it changes that one item.
    """

    word: str
    made: str
    undone: str | None

    @property
    def symptom(self):
        return tuple(map(int, self.word.split(",")[:2]))


def answer(word, case):
    values = {aspect: list(range(3 * MOST_EDITS)) for aspect in ASPECTS}
    for part in word.split("+")[1:]:
        its_case, aspect, place = map(int, part.split(","))
        if CASES[its_case] == case:
            values[ASPECTS[aspect]][3 * place] += 100
    return Observation(Outcome.OK, {aspect: tuple(items) for aspect, items in values.items()})


class Scene:
    def __init__(self, rng, words):
        """The first of the `words` lasts. Any other may be undone."""
        self.rng, graph = rng, random_graph(rng)
        names = list(graph)
        self.world = world = World(
            graph,
            {},
            likely=rng.sample(names, rng.randrange(len(names) // 2 + 1)),
            built=rng.sample(names, rng.randrange(len(names) // 3 + 1)),
            cores=rng.choice([1, 2, 32]),
            graft=lambda _: rng.choice([BROKEN, "crash", *world.does.values()]),
        )
        self.good, self.bad = rng.choice(names[: len(names) // 2]), names[-1]
        if rng.random() < 0.3:  # any two, so some have diverged, and some have the good one newer
            self.good, self.bad = rng.sample(names, 2)
        between = world.ancestors[self.good] ^ world.ancestors[self.bad]
        self.edits = [Edit(words[0], rng.choice(sorted(between)), None)]
        self.edits += map(self.somewhere, words[1:])
        if rng.random() < 0.03:  # then the endpoints may well agree
            self.edits[0] = self.somewhere(words[0])
        world.does.update(self.words(self.edits))

    def somewhere(self, word):
        names, rng = list(self.world.graph), self.rng
        made = rng.choice(names[1:])
        later = [name for name in names if name != made and made in self.world.ancestors[name]]
        return Edit(word, made, rng.choice(later[:12]) if later and rng.random() < 0.7 else None)

    @classmethod
    def with_working_ends(cls, rng, words):
        """Drawn again until both can be tested, and the good one does not fail."""
        while True:
            scene = cls(rng, words)
            if scene.world.does[scene.good] in FAILURES:
                scene.good, scene.bad = scene.bad, scene.good
            good, bad = scene.world.does[scene.good], scene.world.does[scene.bad]
            if BROKEN not in (good, bad) and good not in FAILURES:
                return scene

    def edits_of(self, name, edits):
        past = self.world.ancestors[name]
        return [edit for edit in edits if edit.made in past and edit.undone not in past]

    def words(self, edits):
        def word(name):
            words = [edit.word for edit in self.edits_of(name, edits)]
            return next((it for it in OBSTACLES if it in words), "+".join(["ok", *sorted(words)]))

        return {name: word(name) for name in self.world.graph}

    def as_a_guide_sees_it(self):
        """It misses an edit, sees one elsewhere, invents one, or says anything at all."""
        rng, edits, does = self.rng, list(self.edits), self.world.does
        lie = rng.choice(["none", "none", "misses", "moves", "invents", "anything"])
        if lie in ("misses", "moves"):
            missed = edits.pop(rng.randrange(len(edits)))
            edits += [self.somewhere(missed.word)] * (lie == "moves")
        if lie == "invents":
            edits.append(self.somewhere(rng.choice([f"0,0,{MOST_EDITS - 1}", "crash"])))
        words = self.words(edits)
        if lie == "anything":
            for name in rng.sample(list(does), len(does) // 3):
                words[name] = rng.choice([LEFT_OUT, "crash", *does.values()])
        return words

    def binaries(self):
        """Other builds of some revisions, under names of their own."""
        words, ancestors = self.as_a_guide_sees_it(), self.world.ancestors
        line = [name for name in words if self.good in ancestors[name] and self.rng.random() < 0.5]
        line = [name for name in line if name in ancestors[self.bad]]
        line = [name for at, name in enumerate(line) if set(line[:at]) <= ancestors[name]]
        if len(line) < 2:
            return None
        commits = {f"b{name}": name for name in line}
        builds = list(commits)
        graph = {name: tuple(builds[:at][-1:]) for at, name in enumerate(builds)}
        theirs = World(
            graph, {name: words[commits[name]].replace(LEFT_OUT, BROKEN) for name in graph}
        )
        return Binaries(theirs.observer(Tokens(answer)), (builds[0], builds[-1]), commits)

    def causes(self):
        """For each of the heaviest symptoms, the commits that make the endpoints differ in it."""
        good, bad = (set(self.edits_of(end, self.edits)) for end in (self.good, self.bad))
        differing = [edit for edit in good ^ bad if edit.word not in OBSTACLES]
        heaviest = min((edit.symptom[1] for edit in differing), default=None)
        causes = {edit.symptom: set() for edit in differing if edit.symptom[1] == heaviest}
        for edit in differing:
            causes.get(edit.symptom, set()).update({edit.made, edit.undone} - {None})
        return list(causes.values())


def exact_bisect(seed):
    rng = random.Random(seed)
    kinds = [rng.choice(["edit", "edit", "edit", "crash", "refuse"])]
    kinds += rng.choices(
        ["edit", BROKEN, "crash", "abort", "hang"], [5, 2, 1, 1, 1], k=rng.randrange(5)
    )
    words = [
        f"{rng.choice([0, 0, 1])},{rng.choice([0, 0, 1, 2])},{place}" if kind == "edit" else kind
        for place, kind in enumerate(kinds)
    ]
    scene = Scene.with_working_ends(rng, words)
    world, does, ends = scene.world, scene.world.does, (scene.good, scene.bad)
    world.on_lean = scene.as_a_guide_sees_it()
    binaries = scene.binaries() if rng.random() < 0.2 else None
    oracle = Tokens(answer)
    if rng.random() < 0.3:
        oracle, world.on_short = TokensWithAClue(answer), scene.as_a_guide_sees_it()
    result = world.ask(oracle, ends, CASES, binaries=binaries)

    are_alike = does[scene.good] == does[scene.bad]
    assert are_alike == (result.status == "no-change") or "our own builds" in result.message, seed
    if are_alike:
        assert not result.culprit or result.status == "range", seed
        return result.status
    for change in result.changes:
        if change.revision:
            assert change.level == "full", seed
            assert does[change.revision.id] not in map(does.get, change.revision.parents), seed
    candidates = {revision.id for revision in result.culprit.candidates} if result.culprit else ()
    if does[scene.bad] in FAILURES:
        assert result.status != "several" or result.changes[1:], seed
        if result.status == "found":
            culprit = result.culprit.revision
            sides = does[culprit.parents[0]], does[culprit.id]
            well, ill = reversed(sides) if result.is_fix else sides
            assert (ill, well in OBSTACLES) == (does[scene.bad], False), seed
    elif result.status == "found":
        assert any(candidates <= causes for causes in scene.causes()), seed
        named = {revision.id for change in result.changes for revision in change.candidates}
        assert all(causes & named for causes in scene.causes()), seed
        if not set(words) & set(OBSTACLES) and all(len(it) < 2 for it in world.graph.values()):
            assert all(candidates <= causes for causes in scene.causes()), seed
    elif result.status == "several":
        assert len(scene.causes()) > 1, seed
    fault, *others = scene.edits
    only_obstacles = all(edit.word in set(OBSTACLES) - {fault.word} for edit in others)
    if candidates and only_obstacles and does[scene.bad] in ("ok", f"ok+{fault.word}", fault.word):
        assert candidates & {fault.made, fault.undone}, seed
    if not others and not fault.undone:
        assert candidates == {fault.made}, seed
    return result.status


def flaky_bisect(seed):
    rng = random.Random(seed)
    scene = Scene.with_working_ends(rng, ["fault", *rng.choice([[], [BROKEN]])])
    if "fault" in scene.world.does[scene.good]:
        scene.good, scene.bad = scene.bad, scene.good
    rate, fault = rng.choice([0.5, 0.5, 0.6, 0.75, 0.8, 0.9, 0.99]), scene.edits[0]
    result = scene.world.run_command(
        scene.good, scene.bad, lambda word: int("fault" in word and rng.random() < rate)
    )
    if result.status == "found" and result.culprit.revision.id not in (fault.made, fault.undone):
        return "wrong"
    only_bad_fails = len({"fault" in scene.world.does[end] for end in (scene.good, scene.bad)}) > 1
    return "wrong" if only_bad_fails and result.status == "no-change" else result.status


def sizes(few, many):
    return [pytest.param(few, marks=pytest.mark.quick), pytest.param(many, marks=pytest.mark.slow)]


@pytest.mark.parametrize("count", sizes(400, 100_000))
def test_exact_observations_never_give_a_wrong_culprit_or_a_false_all_clear(count):
    statuses = Counter(map(exact_bisect, range(count)))
    print(statuses)
    assert statuses["found"] > count / 2
    assert min(statuses[status] for status in ("range", "several", "no-change")) > count / 200


@pytest.mark.parametrize("count", sizes(100, 5000))
def test_a_command_that_fails_at_random_is_wrong_less_than_once_in_a_thousand(count):
    statuses = Counter(map(flaky_bisect, range(count)))
    print(statuses)
    assert statuses["wrong"] < count / 1000
    assert statuses["found"] > count / 2
