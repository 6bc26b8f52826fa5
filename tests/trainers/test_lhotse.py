"""lhotse's own dataset, on real audio files. `scripts/test-trainers` runs these."""

import itertools
import pickle
import random

import numpy as np
import pytest
import real_streams
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset
from torch.utils.data import DataLoader, IterableDataset

from evenbatch import PlanError, Predictions, Stream, WeightedLoader
from evenbatch.integrations.lhotse import CutSampler

RATE, COUNT = 8000, 30


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("audio"), []
    for n in range(COUNT):
        soundfile.write(folder / f"{n}.wav", np.full(800 + n * 7 % 11 * 900 + n % 3, n / 64), RATE)
        cut = Recording.from_file(folder / f"{n}.wav").to_cut()
        cut.supervisions = [
            SupervisionSegment(str(n), cut.recording_id, 0, cut.duration, text=str(n))
        ]
        made.append(cut)
    CutSet.from_cuts(made).to_file(folder / "cuts.jsonl.gz")
    return CutSet.from_file(folder / "cuts.jsonl.gz")


def loader_of(sampler, workers=0):
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    return WeightedLoader(
        DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=workers)
    )


def test_rows_weights_and_the_cap_on_two_ranks(cuts):
    shares = {}
    for rank in (0, 1):
        for batch, info in loader_of(
            CutSampler(cuts, max_duration=3, num_replicas=2, rank=rank), 2
        ):
            assert batch["inputs"].numel() <= 3 * RATE
            assert batch["supervisions"]["text"] == [*map(str, info.indices)]
            shares |= dict.fromkeys(info.indices, info.weight / len(info.indices))
    assert shares == pytest.approx(dict.fromkeys(range(COUNT), shares[0]))


def test_predictions_are_on_the_right_cut(cuts):
    predictions = Predictions()
    for batch, info in loader_of(pickle.loads(pickle.dumps(CutSampler(cuts, max_duration=3)))):
        predictions.add(info, batch["inputs"][:, 0] * 64)
    assert predictions.gather() == [*range(COUNT)]


def test_a_restart(cuts):
    first, second = (loader_of(CutSampler(cuts, max_duration=3), 2) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    rest = [[batch["supervisions"]["text"] for batch, _ in own] for own in (batches, second)]
    assert rest[0] == rest[1] != []


def test_a_lazy_cut_set_as_a_stream_on_two_ranks(tmp_path):
    real_streams.check_kill_and_restart("lhotse", "plain", tmp_path)


def test_shar_shards_go_on_with_one_rank_and_with_three(tmp_path):
    real_streams.check_restarts_on_other_ranks("shar", "plain", tmp_path)


def shar(folder, **options):
    return CutSet.from_shar(
        in_dir=folder, shuffle_shards=True, split_for_dataloading=True, **options
    )


SOURCES = {
    "shar": shar,
    "mux": lambda folder: CutSet.mux(shar(folder, seed=1), shar(folder, seed=2), stop_early=True),
    "own generator": lambda folder: shar(folder).shuffle(random.Random(0), buffer_size=20),
}


@pytest.mark.parametrize("name", SOURCES)
def test_three_epochs_as_without_us_and_a_restart_in_the_second(name, tmp_path):
    real_streams.write("shar", tmp_path)
    workers = {"batch_size": None, "num_workers": 2, "persistent_workers": True}

    def ours():
        stream = Stream(SOURCES[name](tmp_path), measure=lambda _: 1, max_total=1, buffer=1)
        return WeightedLoader(DataLoader(stream, collate_fn=lambda cuts: cuts[0].id, **workers))

    class Ids(IterableDataset):
        cuts = SOURCES[name](tmp_path)

        def __iter__(self):
            return (cut.id for cut in self.cuts)

    loader, stock, epochs = ours(), DataLoader(Ids(), **workers), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        pairs = iter(loader)
        epochs.append([name for name, _ in itertools.islice(pairs, 9)])
        state = loader.state_dict()
        epochs[-1] += [name for name, _ in pairs]
        (again := ours()).load_state_dict(state)
        assert [name for name, _ in again] == epochs[-1][9:]
        # A mixer that stops early leaves its sources' own counts behind, and a generator goes on.
        expected = list(stock)
        if name == "shar" or not epoch:
            assert epochs[-1] == expected
    assert len(set(map(tuple, epochs))) == 3


def test_max_cuts_limits_the_count(cuts):
    assert {len(batch) for batch in CutSampler(cuts, max_cuts=5)} == {5}
    assert max(len(batch) for batch in CutSampler(cuts, max_duration=60, max_cuts=4)) == 4
    with pytest.raises(PlanError, match="nearest is 'shuffle'"):
        CutSampler(cuts, max_duration=60, shufle=True)


def test_endless_cuts_are_refused_and_others_are_not(cuts):
    endless = cuts.repeat()
    mixed = CutSet.mux(cuts, endless)
    for refused in (
        endless,
        endless.filter(bool).shuffle(),
        mixed,
        CutSet.infinite_mux(cuts, cuts),
    ):
        with pytest.raises(PlanError, match="Stream"):
            CutSampler(refused, max_duration=5)
    assert len(CutSampler(cuts.repeat(2), max_duration=5).cuts) == 2 * COUNT
    assert CutSampler(CutSet.mux(cuts, endless, stop_early=True), max_duration=5).cuts
