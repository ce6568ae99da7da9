"""Build numbers, dates and pull requests, among hashes, merges and forks."""

import random
import re

import pytest

from llama_build import InputError, open_source
from support.contributor import add_remote, fast_import, git, in_bare, moment

pytestmark = [pytest.mark.quick, pytest.mark.git]

LENGTH = 1_500


@pytest.fixture(autouse=True)
def local_remotes_only(monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")


def straight(length):
    return [
        (f"Change (#{n})", moment(n), [n - 1] if n > 1 else [], {}) for n in range(1, length + 1)
    ]


def clone_of(bare, folder, *options):
    git(bare.parent, "clone", "-q", *options, bare.as_uri(), folder)
    return folder


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A clone with no tags, and its ids by number. Some hashes look like build numbers."""
    folder = tmp_path_factory.mktemp("line")
    ids = fast_import(folder / "bare", straight(LENGTH))
    return clone_of(folder / "bare", folder / "clone"), ids


def starting(ids, pattern):
    """A start of just one commit's hash that matches `pattern`, and that commit."""
    matches = [match for commit in ids.values() if (match := re.match(pattern, commit))]
    starts = [match[0] for match in matches]
    return next((match[0], match.string) for match in matches if starts.count(match[0]) == 1)


def test_a_build_number_is_not_the_start_of_a_hash(host, line):
    clone, ids = line
    source, (word, hashed) = open_source(host, clone), starting(ids, r"b[1-9]\d\d")
    number = int(word[1:])
    assert source.resolve(word) == source.resolve(word.upper()) == ids[number] != hashed
    assert source.resolve(f"{word}~2") == source.resolve(f"{number}^^") == ids[number - 2]


@pytest.mark.parametrize("pattern", [r"b[2-9]\d{3}", r"[2-9]\d{3}"])
def test_a_build_beyond_the_clone_is_an_error_though_a_hash_starts_so(host, line, pattern):
    clone, ids = line
    word, hashed = starting(ids, pattern)
    with pytest.raises(InputError, match=hashed[:12]):
        open_source(host, clone).resolve(word)


def test_digits_that_are_a_hash_and_a_build_are_ambiguous(host, line):
    clone, ids = line
    source, (word, hashed) = open_source(host, clone), starting(ids, r"1[0-4]\d\d")
    with pytest.raises(InputError, match=f"ambiguous: write b{word} .* or {hashed[:12]} "):
        source.resolve(f"{word}~1")
    assert [source.resolve(f"b{word}"), source.resolve(hashed[:12])] == [ids[int(word)], hashed]


@pytest.mark.parametrize("pattern", [r"b\d{6}", r"\d{7}", r"0\d{3}", r"b\d\d[a-f]", r"b\d{3}\w+"])
def test_other_hashes_are_hashes(host, line, pattern):
    clone, ids = line
    word, hashed = starting(ids, pattern)
    assert open_source(host, clone).resolve(word) == hashed


@pytest.mark.parametrize("seed", range(3))
def test_build_numbers_are_gits_counts_among_merges(host, tmp_path, seed):
    rng, commits = random.Random(seed), straight(1)
    for n in range(2, 25):
        parents = rng.sample(range(max(1, n - 5), n), min(n - 1, rng.choice([1, 1, 2, 3])))
        commits.append(("Change", moment(rng.randrange(99)), parents, {f"{n}.c": b""}))
    fast_import(tmp_path / "bare", commits)
    clone = clone_of(tmp_path / "bare", tmp_path / "clone")
    main_line = git(clone, "rev-list", "--first-parent", "HEAD").split()
    builds = {int(git(clone, "rev-list", "--count", commit)): commit for commit in main_line}
    source = open_source(host, clone)
    for number in range(1, max(builds) + 2):
        if number in builds:
            assert source.resolve(f"b{number}") == builds[number]
        else:
            with pytest.raises(InputError, match=r"a merge takes|ends at"):
                source.resolve(f"b{number}")


def test_a_tag_wins_and_counts_that_it_contradicts_are_refused(host, tmp_path):
    ids = fast_import(tmp_path / "bare", straight(9))
    for tag, number in {"b2": 2, "b5": 5, "b7": 8}.items():
        in_bare(tmp_path / "bare", "tag", tag, ids[number])
    source = open_source(host, clone_of(tmp_path / "bare", tmp_path / "clone"))
    assert [source.resolve(name) for name in ("b7", "7", "b3")] == [ids[8], ids[8], ids[3]]
    with pytest.raises(InputError, match=f"the tag b7 is not where counting .*{ids[6][:10]}"):
        source.resolve("b6")


def test_a_shallow_clone_is_not_counted(host, tmp_path):
    ids = fast_import(tmp_path / "bare", straight(9))
    in_bare(tmp_path / "bare", "tag", "b8", ids[8])
    source = open_source(host, clone_of(tmp_path / "bare", tmp_path / "clone", "--depth=4"))
    assert source.resolve("8") == ids[8]
    with pytest.raises(InputError, match=r"cannot be counted.*--unshallow"):
        source.resolve("b2")


def test_a_url_is_fetched_for_a_build_that_it_lacked(host, tmp_path):
    ids = fast_import(tmp_path / "bare", straight(9))
    url = (tmp_path / "bare").as_uri()
    in_bare(tmp_path / "bare", "update-ref", "refs/heads/master", ids[4])
    open_source(host, url)
    in_bare(tmp_path / "bare", "update-ref", "refs/heads/master", ids[9])
    assert open_source(host, url).resolve("b8") == ids[8]


@pytest.fixture
def forked(tmp_path):
    """A clone of a fork that left upstream's 40 commits after 10, and has one of its own."""
    ids = fast_import(tmp_path / "upstream", straight(40))
    own = fast_import(tmp_path / "fork", [*straight(10), ("Mine (#77)", moment(11), [10], {})])
    clone = clone_of(tmp_path / "fork", tmp_path / "clone")
    add_remote(clone, "origin", "me/llama.cpp", tmp_path / "fork")
    return clone, ids, own[11]


@pytest.mark.parametrize(
    ("name", "project"),
    [
        ("upstream", "ggml-org/llama.cpp"),
        ("gg", "ggerganov/llama.cpp"),
        ("their.repo", "GGML-org/llama.cpp"),
    ],
)
def test_upstream_is_preferred_to_a_stale_fork(host, forked, tmp_path, name, project):
    clone, ids, own = forked
    add_remote(clone, name, project, tmp_path / "upstream")
    git(clone, "fetch", "-q", name)
    source = open_source(host, clone)
    names = {
        str(moment(24).date()): ids[31],
        "pr/30": ids[30],
        "pr/30^": ids[29],
        "b11": ids[11],
        "pr/77": own,
    }
    assert {name: source.resolve(name) for name in names} == names
    for commit, owner in {ids[5]: "ggml-org", ids[30]: "ggml-org", own: "me"}.items():
        link = f"https://github.com/{owner}/llama.cpp/commit/{commit}"
        assert source.describe(commit).link == link


def test_the_newest_copy_of_upstream_wins_over_a_remote_of_that_name(host, forked, tmp_path):
    clone, ids, _ = forked
    add_remote(clone, "upstream", "someone/llama.cpp", tmp_path / "fork")
    add_remote(clone, "a", "ggerganov/llama.cpp", tmp_path / "upstream")
    add_remote(clone, "b", "ggml-org/llama.cpp", tmp_path / "upstream")
    git(clone, "fetch", "-q", "--all")
    git(clone, "update-ref", "refs/remotes/a/master", ids[12])
    assert open_source(host, clone).resolve(str(moment(24).date())) == ids[31]


def test_a_date_after_the_newest_commit_gets_a_warning(host, forked, caplog):
    clone, _, own = forked
    source = open_source(host, clone)
    assert source.resolve("2022-01-02") == own
    assert not caplog.text
    assert source.resolve("2023-01-01") == source.resolve("2999-01-01") == own
    assert "2023-01-01 is later than the newest commit" in caplog.text
    assert "2022-01-02" in caplog.text
    with pytest.raises(InputError):
        source.resolve("1960-01-01")
