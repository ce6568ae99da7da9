"""Random histories, bisected by the real engine and judged by the edits that were planted."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from support.worlds import BROKEN, FAILURES, LEFT_OUT, World, random_graph


@dataclass(frozen=True)
class Edit:
    """A revision has it if it descends from `made` and not from `undone`."""

    word: str
    made: str
    undone: str | None


class Scene:
    def __init__(self, rng, words):
        """The first of the `words` lasts. Any other may be undone."""
        graph = random_graph(rng)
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
        for word in words[1:]:
            made = rng.choice(names[1:])
            later = [name for name in names if name != made and made in world.ancestors[name]]
            is_undone = later and rng.random() < 0.7
            self.edits.append(Edit(word, made, rng.choice(later[:12]) if is_undone else None))
        world.does.update({name: self._word(name) for name in names})

    @classmethod
    def with_working_ends(cls, rng, words):
        """Drawn again until there is something to search for."""
        while True:
            scene = cls(rng, words)
            if scene.world.does[scene.good] in FAILURES:
                scene.good, scene.bad = scene.bad, scene.good
            good, bad = scene.world.does[scene.good], scene.world.does[scene.bad]
            if BROKEN not in (good, bad) and good not in FAILURES:
                return scene

    def edits_of(self, name):
        past = self.world.ancestors[name]
        return [edit for edit in self.edits if edit.made in past and edit.undone not in past]

    def _word(self, name):
        words = [edit.word for edit in self.edits_of(name)]
        for failure in (BROKEN, *FAILURES):
            if failure in words:
                return failure
        return "+".join(["ids", *words])

    def causes(self):
        """The commits that make or undo an edit which only one endpoint has."""
        differing = set(self.edits_of(self.good)) ^ set(self.edits_of(self.bad))
        return {name for edit in differing for name in (edit.made, edit.undone)}

    def stays(self, culprit, tip, is_fix):
        """Whether the ids stay wrong (or mended) all along some path from `culprit` to `tip`.

        An edit that is undone only under another looks like a fault whose wrong ids drift.
        """
        does, reached = self.world.does, {culprit}
        for name, parents in self.world.graph.items():
            is_hidden = does[name] in (BROKEN, *FAILURES)
            if reached & set(parents) and (is_hidden or (does[name] == does[self.good]) == is_fix):
                reached.add(name)
        return tip in reached


def exact_bisect(seed):
    rng = random.Random(seed)
    others = rng.choices(["x", "y", BROKEN, BROKEN, "crash", "abort", "hang"], k=rng.randrange(5))
    words = [rng.choice(["fault", "fault", "fault", "crash", "refuse"])]
    for number, word in enumerate(others):
        words.append(f"{word}{number}" if word in "xy" else word)
    scene = Scene.with_working_ends(rng, words)
    world, does = scene.world, scene.world.does
    if rng.random() < 0.2:
        runnable = [name for name in does if does[name] != BROKEN]
        trouble = rng.choice([LEFT_OUT, "crash"])
        world.on_lean = dict.fromkeys(rng.sample(runnable, len(runnable) // 5), trouble)

    result = world.run(scene.good, scene.bad)
    for change in result.changes:
        if change.revision:
            [before] = {does[parent] for parent in change.revision.parents}
            assert before != does[change.revision.id], seed
    if result.status == "found":
        culprit = result.culprit.revision
        before, after = does[culprit.parents[0]], does[culprit.id]
        well, ill = (after, before) if result.is_fix else (before, after)
        if does[scene.bad] in FAILURES:
            assert ill == does[scene.bad], seed
            assert well not in (BROKEN, *FAILURES), seed
        else:
            assert well == does[scene.good], seed
            assert ill not in (BROKEN, *FAILURES), seed
            tip = scene.good if result.is_fix else scene.bad
            assert culprit.id in scene.causes() or scene.stays(culprit.id, tip, result.is_fix), seed
    fault, *others = scene.edits
    only_obstacles = all(edit.word in {BROKEN, *FAILURES} - {fault.word} for edit in others)
    if result.culprit and only_obstacles and does[scene.bad] in ("ids", "ids+fault", fault.word):
        assert fault.made in [revision.id for revision in result.culprit.candidates], seed
    if not others:
        assert (result.status, result.culprit.revision.id) == ("found", fault.made), seed
    return result.status


def flaky_bisect(seed):
    rng = random.Random(seed)
    scene = Scene.with_working_ends(rng, ["fault", *rng.choice([[], [BROKEN]])])
    if "fault" in scene.world.does[scene.good]:
        scene.good, scene.bad = scene.bad, scene.good
    rate = rng.choice([0.5, 0.5, 0.6, 0.75, 0.8, 0.9, 0.99])
    result = scene.world.run_command(
        scene.good, scene.bad, lambda word: int("fault" in word and rng.random() < rate)
    )
    if result.status == "found" and result.culprit.revision.id != scene.edits[0].made:
        return "wrong"
    return result.status


SIZES = [pytest.param(2000, marks=pytest.mark.quick), pytest.param(100_000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("count", SIZES)
def test_exact_observations_never_give_a_wrong_culprit(count):
    statuses = Counter(map(exact_bisect, range(count)))
    print(statuses)
    assert statuses["found"] > count / 2
    assert statuses["range"] > count / 50


@pytest.mark.parametrize("count", [pytest.param(500, marks=pytest.mark.quick), SIZES[1]])
def test_a_command_that_fails_at_random_is_wrong_less_than_once_in_a_thousand(count):
    statuses = Counter(map(flaky_bisect, range(count)))
    print(statuses)
    assert statuses["wrong"] < count / 1000
    assert statuses["found"] > count / 2
