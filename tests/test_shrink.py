"""Shrinking a set of hunks, and a text."""

import pytest
from hypothesis import given, strategies as st

from llama_bisect.search.shrink import shrink_set, shrink_texts

pytestmark = pytest.mark.quick


@given(st.sets(st.integers(0, 19), min_size=1, max_size=4))
def test_shrink_set_finds_exactly_the_needed_items(needed):
    assert set(shrink_set(list(range(20)), lambda items: needed <= set(items))) == needed


def test_shrink_texts_reaches_the_threshold():
    def shows(trials):
        return [(b"A" * 101, "é".encode())[index] in text for index, text in trials]

    texts = [b"x " + b"A" * 700 + b" y", "un café noir".encode()]
    assert shrink_texts(texts, shows) == [b"A" * 101, "é".encode()]
