"""`Predictions` cuts outputs by sample, and says when some are missing."""

import collections
import itertools
import pickle
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Predictions, Stream, WeightedLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def planned(sizes, cap, **options):
    sampler = DistributedBatchSampler(sizes, max_total=cap, **options)
    count = len(sizes["atoms"] if isinstance(sizes, dict) else sizes)
    return WeightedLoader(DataLoader(range(count), batch_sampler=sampler, collate_fn=list))


def streamed(sizes, cap, workers=0, **options):
    stream = Stream(range(len(sizes)), measure=sizes.__getitem__, max_total=cap, **options)
    return WeightedLoader(DataLoader(stream, None, num_workers=workers, collate_fn=list))


def in_workers(sizes, cap, **options):
    return streamed(sizes, cap, workers=2, **options)


def added(pairs, outputs_of=list, **options):
    predictions = Predictions()
    for batch, info in pairs:
        predictions.add(info, outputs_of(batch), **options)
    return predictions


Output = collections.namedtuple("Output", ["energy", "forces"])
ATOMS = [2, 2, 1, 3, 4, 1, 1, 2]
FORCES = [torch.full((n, 3), float(i)) for i, n in enumerate(ATOMS)]


@pytest.mark.parametrize("cap", [4, 9])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (
            lambda e, f, n: {"energy": e, "forces": f, "stress": None},
            lambda o: (o["energy"], o["forces"]),
        ),
        (lambda e, f, n: (e, f), tuple),
        (
            lambda e, f, n: Output(e.numpy(), f.numpy()),
            lambda o: (o.energy, torch.tensor(o.forces)),
        ),
        (lambda e, f, n: list(zip(e, f.split(n), strict=True)), tuple),
        (lambda e, f, n: f.split(n), lambda o: (o[0, 0], o)),
        (lambda e, f, n: f, lambda o: (o[0, 0], o)),
    ],
)
def test_outputs_are_split_by_sample(pack, unpack, cap):
    predictions = Predictions()
    for _, info in planned(ATOMS, cap):
        order = sorted(info.indices)  # as a collate function that sorts
        outputs = pack(
            torch.tensor(order) * 1.0,
            torch.cat([FORCES[i] for i in order]),
            [ATOMS[i] for i in order],
        )
        predictions.add(info, outputs, order=order)
    for index, (energy, forces) in enumerate(map(unpack, predictions.gather())):
        assert energy == index and torch.equal(forces, FORCES[index])
        assert forces.untyped_storage().nbytes() == forces.nbytes


def test_padded_outputs_lose_their_padding_and_others_are_refused():
    predictions = Predictions()
    for _, info in planned(ATOMS, 9):
        padded = pad_sequence([FORCES[i] + 1 for i in info.indices], batch_first=True)
        predictions.add(info, {"logits": padded}, mask=padded[..., 0] > 0)
        with pytest.raises(PlanError, match="no entries in 'loss'"):
            predictions.add(info, {"loss": torch.tensor(1.0)})
        with pytest.raises(PlanError, match="order must hold"):
            predictions.add(info, padded, order=[99])
    assert all(
        torch.equal(o["logits"], f + 1) for o, f in zip(predictions.gather(), FORCES, strict=True)
    )


@pytest.mark.parametrize("loader", [planned, streamed, in_workers])
def test_skipped_samples_have_their_places_at_the_end_too(loader):
    predictions = added(loader([2, 50, 3, 60, 70], 10, oversize="skip"))
    assert predictions.gather() == predictions.gather() == [0, None, 2, None, None]


@pytest.mark.parametrize("loader", [planned, streamed])
def test_a_part_of_a_pass_is_refused(loader):
    sizes = [5] * 40 + [99]
    first = loader(sizes, 10, oversize="skip")
    stopped = added(itertools.islice(first, 6))
    words = "28 of 41 samples were never added" if loader is planned else "never added"
    with pytest.raises(PlanError, match=words):
        stopped.gather()
    assert sum(output is not None for output in stopped.gather(partial=True)) == 12

    second = loader(sizes, 10, oversize="skip")
    second.load_state_dict(first.state_dict())
    rest = list(second)
    words = "12 of 41 samples were never added" if loader is planned else "13 entries would be None"
    with pytest.raises(PlanError, match=f"{words}.*from a state"):
        added(rest).gather()
    whole = pickle.loads(pickle.dumps(stopped))
    for batch, info in rest:
        whole.add(info, batch)
    assert whole.gather() == [*range(40), None]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: planned([5] * 9, 5, accumulation_steps=2, drop_last=True),
        lambda: planned([5] * 9, 5, num_samples=4),
        lambda: streamed([5] * 9, 5, accumulation_steps=2, drop_last=True),
        lambda: WeightedLoader(Stream(range, shards=[2, 7], measure=lambda _: 2, max_total=4)),
    ],
)
def test_gaps_that_the_options_make_are_accepted_in_a_whole_pass(loader):
    assert sum(output is not None for output in added(loader()).gather()) in (4, 8, 9)
    with pytest.raises(PlanError, match="A part of the pass was never added"):
        added(itertools.islice(loader(), 2)).gather()


def test_a_resumed_stream_counts_what_is_missing():
    first, second = streamed([5] * 40, 10), streamed([5] * 40, 10)
    added(itertools.islice(first, 6))
    second.load_state_dict(first.state_dict())
    with pytest.raises(PlanError, match="12 of 40 samples were never added"):
        added(second).gather()


def test_a_rank_that_gathers_alone_is_told():
    with pytest.raises(PlanError, match=r"5 of 10 samples were never added.*some ranks"):
        added(planned([5] * 10, 5, num_replicas=2, rank=0)).gather()


def test_isolated_atoms_fit_two_ways_of_cutting():
    def gathered(**options):
        loader = planned({"atoms": [1] * 7}, {"atoms": 3})
        outputs = added(loader, lambda b: {"forces": torch.ones(len(b), 3)}, **options).gather()
        return {tuple(output["forces"].shape) for output in outputs}

    with pytest.warns(UserWarning, match=r"or by=\{'forces': 'atoms'\}") as caught:
        assert gathered() == {(3,)}
    assert len(caught) == 1
    assert gathered(by={"forces": "atoms"}) == gathered(by="atoms") == {(1, 3)}
    assert gathered(by="samples") == {(3,)}
    for by, words in (("nodes", r"\['samples', 'atoms'\]"), ({"force": "atoms"}, "'forces'")):
        with pytest.raises(PlanError, match=words):
            gathered(by=by)


def test_two_sizes_are_refused_only_if_they_cut_otherwise():
    def gathered(edges):
        loader = planned({"atoms": [2, 4], "edges": edges}, {"atoms": 6})
        return added(loader, lambda batch: torch.ones(6)).gather()

    assert [*map(len, gathered([2, 4]))] == [2, 4]
    with pytest.raises(PlanError, match="by='edges'"):
        gathered([4, 2])


def test_empty_samples_do_not_let_atoms_pass_for_samples():
    def gathered(**options):
        loader = planned({"atoms": [0, 2]}, {"atoms": 6})
        return added(loader, lambda batch: torch.ones(2), **options).gather()

    with pytest.raises(PlanError, match="by='atoms'"):
        gathered()
    assert [*map(len, gathered(by="atoms"))] == [0, 2]


def test_a_pair_of_outputs_for_pairs_of_samples():
    def gathered(**options):
        return added(planned([5] * 4, 10), lambda b: (b, [-n for n in b]), **options).gather()

    with pytest.raises(PlanError, match="a tuple of several outputs"):
        gathered()
    assert gathered(by=("samples", "samples")) == [(n, -n) for n in range(4)]


def test_classes_as_many_as_one_batch_is_wide_are_not_taken_for_tokens():
    predictions, sizes = Predictions(), [3, 2, 6]
    for batch, info in planned(sizes, 6, padded=True):
        mask = pad_sequence([torch.ones(sizes[i]) for i in batch], batch_first=True)
        predictions.add(info, {"classes": torch.ones(len(batch), 3), "tokens": mask}, mask=mask)
    lengths = [(len(own["classes"]), len(own["tokens"])) for own in predictions.gather()]
    assert lengths == [(3, 3), (3, 2), (3, 6)]


def test_a_batch_is_let_go_once_it_is_cut():
    predictions = added(planned([2] * 8, 4), torch.tensor)
    copies = [weakref.ref(batch.outputs) for batch in predictions._batches]
    assert predictions.gather() == list(range(8))
    assert copies and all(copy() is None for copy in copies)
