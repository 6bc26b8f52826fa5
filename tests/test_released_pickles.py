"""Whatever a release pickled opens, and serves what it served then."""

import pickle

import pytest
from released_pickles import path_for, served

RECORDED = {
    f"{path.stem}: {name}": entry
    for path in sorted(path_for("").parent.glob("objects_*.pkl"))
    for name, entry in pickle.loads(path.read_bytes()).items()
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_pickle_of_a_release(name):
    data, expected = RECORDED[name]
    assert served(pickle.loads(data)) == expected
    assert served(pickle.loads(pickle.dumps(pickle.loads(data)))) == expected
