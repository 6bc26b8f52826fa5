"""A stream's batches never change, and its stored states go on with the same ones."""

import pytest
import stream_corpus


@pytest.mark.parametrize("entry", stream_corpus.entries(), ids=lambda entry: entry["name"])
def test_recorded_streams(entry):
    stream_corpus.check(entry)


def test_a_state_brings_its_algorithm():
    entry = next(
        each for each in stream_corpus.entries() if each["options"].get("cost") == "square"
    )
    older = entry | {"options": entry["options"] | {"algorithm": 2}}
    assert stream_corpus.digest(older) != entry["recorded"]["epoch"]
    batches = iter(first := stream_corpus.loader(older, 0))
    next(batches)
    (second := stream_corpus.loader(older, 0, algorithm=None)).load_state_dict(first.state_dict())
    assert list(second) == list(batches)
    oldest = stream_corpus.entries()[0]
    assert (
        stream_corpus.digest(oldest, oldest["state"], algorithm=None) == oldest["recorded"]["rest"]
    )
