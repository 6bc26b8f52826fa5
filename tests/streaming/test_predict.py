"""`predict` yields every output in order, whatever runs out of memory on the way."""

import collections
import gc
import io
import itertools
import logging
import re
import weakref

import launch
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import heavy_tailed

from evenbatch import Calibration, PlanError, predict
from evenbatch.inference import _predict

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Sample = collections.namedtuple("Sample", ["number", "size"])


def samples_of(sizes):
    return [Sample(number, int(size)) for number, size in enumerate(sizes)]


def size_of(sample):
    return sample.size


def total_of(batch):
    return sum(map(size_of, batch))


class Model:
    """Returns each sample's number, and runs out of memory where `fails` says."""

    def __init__(self, fails=lambda batch: False):
        self.fails, self.ran, self.failed = fails, [], []

    def __call__(self, batch):
        if self.fails(batch):
            self.failed.append(batch)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.ran.append(batch)
        return [sample.number for sample in batch]

    @property
    def calls(self):
        return len(self.ran) + len(self.failed)

    def outputs(self, samples, **options):
        return predict(self, samples, measure=size_of, **options)


SAMPLES = samples_of(heavy_tailed(20_000, top=200))
NUMBERS = list(range(len(SAMPLES)))


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each failure collects garbage, which need not look at all that the other tests imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 40), max_size=120),
    st.integers(1, 50),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([{}, {"padded": True}, {"max_samples": 3}, {"rows": 2}]),
    st.integers(0, 60),
)
def test_each_sample_has_its_output_or_is_too_large(sizes, buffer, cap, memory, options, overhead):
    def needs(batch):
        return total_of(batch) + overhead * (len(batch) - 1)

    model, samples = Model(lambda batch: needs(batch) > memory), samples_of(sizes)
    outputs = model.outputs(samples, max_total=cap, buffer=buffer + 1, oversize="skip", **options)
    assert list(outputs) == [n if size <= min(cap, memory) else None for n, size in samples]
    assert len(set(itertools.chain(*model.ran))) == sum(map(len, model.ran))
    for batch in model.ran + model.failed:
        total = len(batch) * max(map(size_of, batch)) if "padded" in options else total_of(batch)
        assert total <= cap * options.get("rows", 1)
        assert len(batch) <= options.get("max_samples", len(batch))


def test_an_endless_source_is_read_two_buffers_ahead_at_most_and_nothing_is_kept():
    class Tracked:
        def __init__(self, number):
            self.number, self.size = number, SAMPLES[number].size

    alive, read = weakref.WeakSet(), itertools.count()

    def source():
        for number in read:
            alive.add(sample := Tracked(number))
            yield sample

    def run(batch):
        return [sample.number for sample in batch]

    outputs = predict(run, source(), measure=size_of, max_total=500, buffer=100)
    assert not alive
    for start in range(0, 3000, 75):  # which stops and goes on
        assert list(itertools.islice(outputs, 75)) == NUMBERS[start : start + 75]
        assert len(alive) <= 200 and max(s.number for s in alive) < start + 75 + 200


@pytest.mark.parametrize("best", [300, 1000, 4000])
@pytest.mark.parametrize("too_high", [1.05, 2, 7.3, 8, 8.8])
def test_a_cap_that_is_too_high_settles_near_the_best(best, too_high, caplog):
    ideal, model = Model(), Model(lambda batch: total_of(batch) > best)
    assert list(ideal.outputs(SAMPLES, max_total=best)) == NUMBERS
    assert not caplog.text and ideal.calls <= 1.02 * total_of(SAMPLES) / best + 2
    assert list(model.outputs(SAMPLES, max_total=int(best * too_high))) == NUMBERS
    assert len(model.failed) <= 7 and model.calls <= 1.25 * ideal.calls
    settled = int(re.findall(r"settled at max_total=(\d+)", caplog.text)[-1])
    assert 0.85 * best <= settled <= best


def test_memory_that_does_not_follow_the_size_costs_few_calls():
    model = Model(lambda batch: len(batch) * max(map(size_of, batch)) ** 2 > 200_000)
    assert list(model.outputs(SAMPLES, max_total=20_000, padded=True)) == NUMBERS
    assert len(model.failed) <= 0.05 * model.calls


def test_memory_that_shrinks_in_the_middle_of_a_run():
    model = Model(lambda batch: total_of(batch) > (1000 if len(model.ran) < 50 else 250))
    assert list(model.outputs(SAMPLES, max_total=1000)) == NUMBERS
    assert len(model.failed) <= 20 and np.mean([*map(total_of, model.ran[-100:])]) > 200


@pytest.mark.parametrize("cap", [1000, 10_000])
@pytest.mark.parametrize("at", [0, 1, 5, 30])
@pytest.mark.parametrize("odd", ["one call", "three calls", "spoils any company", "never runs"])
def test_an_odd_failure_leaves_no_tiny_cap(odd, at, cap):
    samples = SAMPLES * 5
    samples[at * 37] = bad = Sample(-1, 5)
    model = Model(
        {
            "one call": lambda batch: model.calls == at,
            "three calls": lambda batch: at <= model.calls < at + 3,
            "spoils any company": lambda batch: bad in batch and len(batch) > 1,
            "never runs": lambda batch: bad in batch,
        }[odd]
    )
    outputs = list(model.outputs(samples, max_total=cap, oversize="skip"))
    assert outputs == [None if s is bad and odd == "never runs" else s.number for s in samples]
    assert model.failed and np.median([*map(total_of, model.ran[-20:])]) > 0.85 * cap


def test_many_samples_that_never_run_do_not_wear_the_cap_down():
    model = Model(lambda batch: any(sample.number % 300 == 299 for sample in batch))
    outputs = list(model.outputs(SAMPLES, max_total=500, oversize="skip"))
    assert outputs == [None if number % 300 == 299 else number for number in NUMBERS]
    assert max(map(total_of, model.ran[-50:])) > 400


def test_a_failed_batch_is_let_go_before_the_next_call():
    tensors = []

    def run(batch):
        assert all(tensor() is None for tensor in tensors)
        cycle = [torch.ones(total_of(batch))]
        cycle.append(cycle)
        if total_of(batch) > 300:
            tensors.append(weakref.ref(cycle[0]))
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return batch

    gc.disable()
    try:
        outputs = predict(run, SAMPLES[:500], measure=size_of, max_total=3000)
        assert list(outputs) == SAMPLES[:500] and tensors
    finally:
        gc.enable()


def failing_source():
    yield from SAMPLES[:1234]
    raise OSError("the disk is gone")


def with_sample(sample):
    return [*SAMPLES[:1234], sample, *SAMPLES[1235:3000]]


@pytest.mark.parametrize(
    ("samples", "error", "words"),
    [
        (with_sample(Sample(-1, 7)), PlanError, r"1,234, with \{'size': 7\}, runs out of memory"),
        (with_sample(Sample(0, 999)), PlanError, "1,234, with .*999.* exceeds max_total=500"),
        (with_sample(None), PlanError, "position 1,234 could not be measured"),
        (with_sample(Sample(0, -3)), PlanError, "position 1,234 has a bad size"),
        (failing_source(), OSError, "the disk is gone"),
    ],
)
def test_all_outputs_before_a_bad_sample_are_yielded(samples, error, words):
    model, outputs = Model(lambda batch: any(sample.number < 0 for sample in batch)), []
    with pytest.raises(error, match=words):
        outputs.extend(model.outputs(samples, max_total=500))
    assert outputs == NUMBERS[:1234]


def test_a_sample_above_the_cap_may_run_alone():
    model = Model()
    assert (
        list(model.outputs(samples_of([2, 50, 0, 3]), max_total=10, oversize="alone"))
        == NUMBERS[:4]
    )
    assert [Sample(1, 50)] in model.ran


def test_another_error_passes_through_with_a_note():
    error, batches = KeyError("no such element"), []

    def run(batch):
        batches.append(batch)
        raise error

    with pytest.raises(KeyError) as caught:
        list(predict(run, SAMPLES, measure=size_of, max_total=200))
    assert caught.value is error and error.args == ("no such element",)
    (batch,), (note,) = batches, error.__notes__
    assert re.findall(r"\d+", note) == [str(sample.number) for sample in batch]


@pytest.mark.parametrize("pack", [lambda e, f: {"e": e, "f": f}, lambda e, f: (e, f)])
@pytest.mark.parametrize("buffer", [4, 1000])
def test_outputs_by_sample_and_by_atom_under_two_caps(pack, buffer):
    def run(batch):
        assert total_of(batch) <= 9 and sum(sample.size**2 for sample in batch) <= 30
        forces = [torch.full((sample.size, 3), float(sample.number)) for sample in batch]
        return pack(torch.tensor([sample.number for sample in batch]), torch.cat(forces))

    def measure(sample):
        return {"atoms": sample.size, "edges": sample.size**2}

    samples, caps = samples_of([2, 1, 1, 5, 3, 1, 4, 2] * 5), {"atoms": 9, "edges": 30}
    by = pack("samples", "atoms") if buffer == 4 else None
    outputs = predict(run, samples, measure=measure, max_total=caps, buffer=buffer, by=by)
    for sample, output in zip(samples, outputs, strict=True):
        energy, forces = output.values() if isinstance(output, dict) else output
        assert energy == sample.number and energy.shape == ()
        assert torch.equal(forces, torch.full((sample.size, 3), float(sample.number)))


def test_a_real_encoder_gives_each_token_what_it_gives_alone():
    from transformers import BertConfig, BertModel

    small = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=50, num_hidden_layers=1, **small)).eval()
    texts = [torch.randint(1, 50, (int(size),)) for size in heavy_tailed(60, top=40)]

    def run(batch):
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        output = model(ids, attention_mask=ids > 0)
        return {"text": output.pooler_output, "tokens": output.last_hidden_state[ids > 0]}

    outputs = predict(run, texts, measure=len, max_total=128, padded=True, pad_to_multiple_of=8)
    for text, output in zip(texts, outputs, strict=True):
        alone = run([text])
        torch.testing.assert_close(output, alone | {"text": alone["text"][0]})
        assert not output["text"].requires_grad


def test_a_calibration_is_a_cap_that_falls_too():
    fit = {"batch": 0.0, "samples": 0.0, "size": 10.0, "size^2": 0.0}
    found = Calibration(("size",), False, fit, fit, 10_000, 0.0, cap=10_000)
    model = Model(lambda batch: total_of(batch) > 400)
    assert list(model.outputs(SAMPLES[:3000], calibration=found)) == NUMBERS[:3000]
    assert 900 < total_of(model.failed[0]) <= 1000 and len(model.failed) <= 7


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_total": None}, "needs max_total"),
        ({"max_total": 0}, "max_total"),
        ({"run": None}, "run must be a function"),
        ({"samples": "one text"}, "no stream of samples"),
        ({"samples": failing_source}, "Pass the iterable"),
        ({"oversize": "drop"}, "oversize"),
        ({"buffer": 0}, "buffer"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(changes, words):
    with pytest.raises(PlanError, match=words):
        predict(**{"run": list, "samples": ["a"], "measure": len, "max_total": 5} | changes)


@pytest.mark.parametrize(
    ("run", "words"), [(lambda _: None, "returned None"), (lambda b: b[1:], "1 outputs for 2")]
)
def test_outputs_that_are_not_by_sample_are_refused(run, words):
    with pytest.raises(PlanError, match=words):
        list(predict(run, ["ab", "cd"], measure=len, max_total=5))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_bar(is_terminal, monkeypatch, caplog):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr("sys.stderr", screen := Screen())
    monkeypatch.setattr(_predict, "_BAR_DELAY", 0)
    with caplog.at_level(logging.WARNING):
        list(Model().outputs(samples_of([2, 50, 3]), max_total=10, oversize="skip"))
    assert ("3/3" in screen.getvalue()) == is_terminal and "1 sample" in caplog.text


def test_it_needs_no_torch_and_ignores_a_launcher():
    code = (
        "import sys; sys.modules['torch'] = None; import evenbatch\n"
        "print(*evenbatch.predict(list, ['a', 'bc', 'd'], measure=len, max_total=2))"
    )
    assert launch.python("-c", code, env={"WORLD_SIZE": "2", "RANK": "1"}).stdout == "a bc d\n"
