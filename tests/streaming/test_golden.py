"""A stream's batches never change, and its stored states go on with the same ones."""

import pytest
import stream_corpus


@pytest.mark.parametrize("entry", stream_corpus.entries(), ids=lambda entry: entry["name"])
def test_recorded_streams(entry):
    stream_corpus.check(entry)
