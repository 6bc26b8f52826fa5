"""Whatever a release pickled opens, and serves what it served then."""

import pickle

import pytest
from released_pickles import path_for, served

RECORDED = pickle.loads(path_for("cc7c88f").read_bytes())


@pytest.mark.parametrize("name", RECORDED)
def test_a_pickle_of_release_0_2(name):
    data, expected = RECORDED[name]
    assert served(pickle.loads(data)) == expected
    assert served(pickle.loads(pickle.dumps(pickle.loads(data)))) == expected
