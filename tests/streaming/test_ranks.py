"""Streams on two real ranks."""

import json

import launch
import pytest
import stream_corpus

COUNT = 900


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streamed")
    launch.torchrun("tests/ranks/streamed.py", folder)
    return launch.by_rank(folder)


pytestmark = pytest.mark.xdist_group("streamed")


def real(records):
    return sorted(n for own in records for batch, weight, _ in own if weight for n in batch)


@pytest.mark.parametrize("parts", ["even", "uneven"])
def test_equal_steps_and_every_sample_once(ranks, parts):
    records, warnings = zip(*(rank[parts] for rank in ranks), strict=True)
    assert real(records) == [*range(COUNT)]
    assert [step for *_, step in records[0]] == [step for *_, step in records[1]]
    assert ["fillers" in message for message in warnings[0]] == [True] * (parts == "uneven")


def test_a_part_may_be_empty_or_endless(ranks):
    assert real(rank["empty"] for rank in ranks) == [*range(50)]
    assert len(ranks[0]["empty"]) == len(ranks[1]["empty"])
    assert [rank["endless"] for rank in ranks] == [300, 300]


def test_drop_ends_with_the_first_dry_rank(ranks):
    assert real([ranks[1]["drop"]]) == [*range(700, COUNT)]
    assert len(ranks[0]["drop"]) == len(ranks[1]["drop"])
    assert all(weight for rank in ranks for _, weight, _ in rank["drop"])


def test_the_gradient_is_one_processs(ranks):
    assert len(ranks[0]["gradients"]) > 15 and max(ranks[0]["gradients"]) < 1e-6


def test_restarts_at_any_batch_among_fillers_and_twice_in_a_row(ranks):
    assert all(len(rank["restarts"]) > 50 and all(rank["restarts"]) for rank in ranks)
    assert ranks[0]["states"] == ranks[1]["states"]
    assert json.loads(ranks[0]["states"][-1])["fillers"] > 10
    assert max(map(len, ranks[0]["states"])) < 2000


def test_the_recorded_batches_and_state(ranks):
    golden = json.loads(stream_corpus.PARTS.read_text())
    for rank, batches in zip(ranks, golden["batches"], strict=True):
        assert rank["recorded"] == [batches, batches[golden["stop"] :]]


def test_a_source_may_rely_on_equal_or_on_different_global_seeds(ranks):
    assert real(rank["dealt"] for rank in ranks) == [*range(COUNT)]
    assert real([ranks[0]["drawn"]]) != real([ranks[1]["drawn"]])
    assert all(rank["drawn again"] == rank["drawn"][3:] for rank in ranks)


def test_a_source_that_raises_stops_all_ranks(ranks):
    assert "failed on rank 1" in ranks[0]["raising"]
    assert all("a shard is missing" in rank["raising"] for rank in ranks)


def test_mistakes_about_sharding_are_noticed(ranks):
    assert all("sharded=True if" in rank["unanswered"] for rank in ranks)
    assert all("WeightedLoader" in rank["bare"] for rank in ranks)
    assert all("the very same sizes" in rank["same"] for rank in ranks)
    assert any("must read the same stream" in (rank["different"] or "") for rank in ranks)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("seed", "seed is 0 on rank 0, 1 on rank 1"),
        ("cap", "max_total is"),
        ("workers", "num_workers is"),
        ("epoch", "Call set_epoch on every rank"),
        *((name, "must read the same stream") for name in ("generators", "lengths")),
        *((f"{kind} workers", "must read the same stream") for kind in ("plain", "spawned")),
        ("seed of parts", "without adding the rank"),
        ("epoch of parts", "Call set_epoch on every rank"),
        ("order of shards", "in one order"),
        ("seed of uneven shards", "without adding the rank"),
        ("look with persistent workers", "persistent_workers=False"),
        ("long look", "Make every pass on all ranks"),
    ],
)
def test_ranks_that_differ_are_refused(ranks, case, words):
    errors = [rank["differing"][case] for rank in ranks]
    assert any(errors) and all(e.startswith("PlanError") and words in e for e in errors if e)


def test_a_look_by_one_rank_changes_nothing_and_parts_may_have_their_own_caps(ranks):
    passes = [[*rank["differing"]["looks"], rank["differing"]["caps of parts"]] for rank in ranks]
    for first, second in zip(*passes, strict=True):
        assert real([first, second]) == [*range(COUNT)] and len(first) == len(second)
