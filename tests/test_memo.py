"""The small cache of computed values."""

import pickle

from streamkit.memo import Memo


def test_the_value_that_was_used_longest_ago_goes_first():
    memo = Memo(2)
    for key in "abac":
        memo.get(key, key.upper)
    assert [memo.get(key, lambda: "new", keep=False) for key in "abc"] == ["A", "new", "C"]
    assert memo.get("b", lambda: "newer") == "newer"


def test_a_pickled_copy_starts_empty():
    memo = Memo(2)
    memo.get("a", lambda: "old")
    assert pickle.loads(pickle.dumps(memo)).get("a", lambda: "new") == "new"
