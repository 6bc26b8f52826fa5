"""A Hugging Face dataset's sizes are those that its transform serves."""

import random

import datasets
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from evenbatch import DistributedBatchSampler, PlanError, sizes_of

LENGTHS = [1, *range(5, 200), 300]


def stored(name="input_ids", **others):
    return datasets.Dataset.from_dict({name: [[1] * n for n in LENGTHS], **others})


def through(change, source="input_ids"):
    return lambda rows: {"input_ids": [change(ids) for ids in rows[source]]}


def longer(ids):
    return [0, *ids, 0]


CHANGES = {
    "lengthened": lambda: stored().with_transform(through(longer)),
    "the longest cut": lambda: stored().with_transform(through(lambda ids: ids[:250])),
    "the shortest padded": lambda: stored().with_transform(
        through(lambda ids: ids + [0] * (4 - len(ids)))
    ),
    "a stale length": lambda: stored(length=LENGTHS).shuffle(1).with_transform(through(longer)),
    "renamed": lambda: stored("tokens").with_transform(through(longer, "tokens")),
    "wrapped": lambda: Subset(ConcatDataset([CHANGES["lengthened"]()] * 2), [3, 250, 1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_sizes_are_refused_with_advice_that_gives_them(name):
    dataset = CHANGES[name]()
    with pytest.raises(PlanError, match=r"transform changes 'input_ids'.*column='input_ids'"):
        DistributedBatchSampler(dataset, max_total=400)
    served = [len(dataset[index]["input_ids"]) for index in range(len(dataset))]
    assert sizes_of(dataset, column="input_ids", workers=1).tolist() == served


def test_kept_sizes_cost_few_loads_and_no_random_numbers():
    loads = []

    def masked(ids):
        loads.append(ids)
        return torch.tensor(ids) * (random.random() < 0.5)

    dataset = stored().with_transform(through(masked))
    state = random.getstate()
    assert sizes_of(dataset).tolist() == LENGTHS
    assert len(loads) == 32 and random.getstate() == state


def test_a_structure_of_one_atom_keeps_its_size():
    dataset = datasets.Dataset.from_dict({"pos": [[[0.0] * 3] * n for n in (1, 4)]})
    dataset.set_transform(lambda rows: {"pos": [*map(torch.tensor, rows["pos"])]})
    assert sizes_of(dataset).tolist() == [1, 4]


def test_a_length_must_allow_for_the_transform():
    dataset = stored(length=LENGTHS).with_transform(through(longer))
    with pytest.raises(PlanError, match="column='input_ids'"):
        sizes_of(dataset, column="length")  # which the Trainer names by itself
    served = [n + 2 for n in LENGTHS]
    assert sizes_of(stored(length=served).with_transform(through(longer))).tolist() == served


def test_no_audio_is_decoded_for_durations():
    dataset = datasets.Dataset.from_dict({"duration": [1.5, 0.25]})
    dataset.set_transform(lambda _: pytest.fail("a sample was loaded"))
    assert sizes_of(dataset).tolist() == [150, 25]


@pytest.mark.parametrize("column", [None, "input_ids"])
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda ids: ids[: random.randint(1, len(ids))], "at random"), (float, "TypeError")],
)
def test_a_random_or_failing_transform_needs_the_stored_sizes(change, message, column):
    dataset = stored().with_transform(through(change))
    with pytest.raises(PlanError, match=rf"{message}.*with_format\(None\)"):
        sizes_of(dataset, column=column)
    assert sizes_of(dataset.with_format(None)).tolist() == LENGTHS
