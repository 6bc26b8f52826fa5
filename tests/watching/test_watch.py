"""A watch in one process: it changes nothing, and leaves nothing behind."""

import copy
import gc
import io
import itertools
import pickle
import sys
import types

import launch
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Stream, Watch, WeightedLoader
from evenbatch.watching import _clock, _recorder

SIZES = np.random.default_rng(0).integers(1, 60, 400)
BATCHES = [own.tolist() for own in np.split(SIZES, 100)]


@pytest.fixture
def spend(monkeypatch):
    """Replace the clock by one that only this function moves."""
    seconds = [0.0]
    monkeypatch.setattr(_clock.Clock, "mark", staticmethod(lambda: seconds[0]))
    return lambda more: seconds.__setitem__(0, seconds[0] + more)


class Heads(torch.nn.Module):
    """Takes a millisecond for each unit of size, and holds `most` of them."""

    def __init__(self, spend=lambda _: None, most=10**6):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(2, 1) for _ in range(2))
        self.spend, self.most = spend, most

    def forward(self, batch, head=0):
        if sum(batch) > self.most:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        self.spend(sum(batch) / 1000)
        return self.heads[head](torch.ones(2)).sum()


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))


def traces_in(model):
    found = [p._post_accumulate_grad_hooks for p in model.parameters()]
    for module in model.modules():
        found += [module._forward_pre_hooks, module._forward_hooks]
        found += [module._forward_hooks_always_called, vars(module).get("__getstate__")]
    return [trace for trace in found if trace]


def test_it_changes_no_result():
    def trained(wrap):
        torch.manual_seed(0)
        model = small_model()
        optimiser = torch.optim.Adam(model.parameters())
        loader = wrap(model, DataLoader(torch.randn(40, 4), 4, shuffle=True, num_workers=1))
        for _ in range(2):
            for batch in loader:
                optimiser.zero_grad()
                model(batch).square().mean().backward()
                optimiser.step()
        return model.state_dict()

    torch.testing.assert_close(trained(Watch), trained(lambda _, loader: loader), rtol=0, atol=0)


@pytest.mark.parametrize("ending", ["all", "break", "error"])
def test_its_hooks_are_gone_afterwards(ending):
    model, steps = Heads(), sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    before = len(steps)
    try:
        for number, batch in enumerate(Watch(model, BATCHES)):
            model(batch).backward()
            assert traces_in(model)
            if number == 3 and ending == "break":
                break
            if number == 3 and ending == "error":
                raise KeyError
    except KeyError:
        pass
    assert not traces_in(model) and len(steps) == before


def test_a_copy_of_the_watched_model_has_only_its_own_hooks():
    model = small_model()
    model.register_forward_hook(slice)
    batches = iter(Watch(model, [torch.ones(4)]))
    next(batches)
    torch.save(model, saved := io.BytesIO())
    assert b"evenbatch" not in saved.getvalue()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [list(hooks.values()) for hooks in traces_in(twin)] == [[slice]]


@pytest.mark.parametrize("where", ["before", "outside", "in place", "script"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_compiled_once_and_whole(where):
    graphs, model = [], small_model()
    how = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    torch.compiler.reset()
    if where == "in place":
        model = torch.nn.TransformerEncoderLayer(4, 1, 4)
        model.__class__ = type("Own", (type(model),), {"forward": lambda m, x: m.linear1(x)})
        model.compile(**how)
        compiled = model
    else:
        compiled = torch.jit.script(model) if where == "script" else torch.compile(model, **how)
    watch = Watch(model if where == "outside" else compiled, [torch.ones(2, 4)] * 5)
    for _ in range(3):
        for batch in watch:
            compiled(batch).sum().backward()
    assert len(graphs) == (where != "script")
    assert len(watch._recorder.rows()) == 15


def plain(model, batches):
    for batch in batches:
        model(batch).backward()


def a_step_fetched_first(model, batches):
    batches = iter(batches)
    while step := list(itertools.islice(batches, 3)):
        plain(model, step)


def one_fetched_ahead(model, batches):
    plain(model, (batch for batch, _ in itertools.pairwise(batches)))


def some_skipped(model, batches):
    plain(model, (batch for number, batch in enumerate(batches) if number % 7 != 3))


def two_passes(model, batches):
    for batch in batches:
        plain(model, [batch[:2], batch[2:]])


def with_evaluation(model, batches):
    for batch in batches:
        model(batch).backward()
        model([500])


def another_head_later(model, batches):
    for number, batch in enumerate(batches):
        model(batch, head=int(number > 4)).backward()


@pytest.mark.parametrize(
    "loop",
    [
        plain,
        a_step_fetched_first,
        one_fetched_ahead,
        some_skipped,
        two_passes,
        with_evaluation,
        another_head_later,
    ],
)
def test_each_time_is_paired_with_its_own_batch(spend, loop):
    model = Heads(spend)
    loop(model, watch := Watch(model, BATCHES, sizes=list))
    rows = watch._recorder.rows()
    assert len(rows) > 80
    assert [row.own for row in rows] == pytest.approx(
        [sum(r.batch.sizes["size"]) / 1000 for r in rows]
    )
    assert watch.report().cost([1, 7]) == pytest.approx([0.001, 0.007])


@pytest.mark.parametrize("trains", [True, False])
def test_its_memory_is_bounded(monkeypatch, trains):
    monkeypatch.setattr(_recorder, "KEPT_BATCHES", 100)
    model, counts = Heads(), []
    for number, batch in enumerate(Watch(model, itertools.cycle(BATCHES), sizes=list)):
        if trains:
            model(batch).backward()
        if number in (640, 3200):
            gc.collect()
            counts.append(sys.getallocatedblocks())
        if number == 3200:
            break
    assert counts[1] - counts[0] < 1000


@pytest.mark.parametrize("kind", ["plan", "stream"])
def test_a_checkpoint_goes_on_as_without_it(kind):
    def loader():
        if kind == "stream":
            return WeightedLoader(Stream(SIZES.tolist(), measure=int, max_total=200))
        sampler = DistributedBatchSampler(SIZES, max_total=200)
        return WeightedLoader(DataLoader(SIZES, batch_sampler=sampler))

    unwatched, first, second = loader(), Watch(Heads(), loader()), Watch(Heads(), loader())
    for each in (unwatched, first):
        each.set_epoch(2)
    seen = [info.indices for _, info in itertools.islice(first, 5)]
    second.load_state_dict(first.state_dict())
    assert seen + [info.indices for _, info in second] == [info.indices for _, info in unwatched]
    assert kind == "stream" or len(first) == len(unwatched)


def test_it_has_only_what_its_loader_has():
    sampler = DistributedBatchSampler(SIZES, max_total=200)
    watch = Watch(Heads(), DataLoader(SIZES, batch_sampler=sampler))
    watch.set_epoch(3)
    assert sampler.epoch == 3 and watch.dataset is SIZES and not hasattr(watch, "state_dict")
    with pytest.raises(TypeError):
        len(Watch(Heads(), iter(BATCHES)))


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        (
            [[50, 20], [90], [60, 30, 40]],
            ["3 samples, of size 130", "had size 90", "max_total=90."],
        ),
        ([[150, 10]], ["No batch had fitted", "max_total=128,", "oversize='skip'"]),
    ],
)
def test_running_out_of_memory_gets_a_note(batches, words):
    model = Heads(most=100)
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        plain(model, Watch(model, batches, sizes=list))
    (note,) = caught.value.__notes__
    assert all(word in note for word in words), note


def test_other_errors_get_no_note():
    model = Heads()
    with pytest.raises(TypeError) as caught:
        plain(model, Watch(model, [["a"]]))
    assert not hasattr(caught.value, "__notes__")


DIES_IN_BACKWARD = """
import torch, evenbatch
model = torch.nn.Linear(1, 1)
for batch in evenbatch.Watch(model, [[3, 4], [5, 9]], sizes=lambda batch: {"atoms": batch}):
    output = model(torch.ones(1))
    output.register_hook(lambda _: torch.empty(2**60) if 9 in batch else None)
    output.backward()
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python shows notes from 3.11 on")
def test_a_run_that_dies_in_the_backward_pass_shows_the_note():
    done = launch.python("-c", DIES_IN_BACKWARD, check=False)
    assert "of 14 atoms" in done.stderr and "Try max_total={'atoms': 7}" in done.stderr


@pytest.mark.parametrize("sizes", [len, lambda _: [1.5], lambda _: {"a": [1], "b": [1, 2]}])
def test_bad_sizes_are_refused_at_the_first_batch(sizes):
    with pytest.raises(PlanError, match="size of each sample"):
        next(iter(Watch(Heads(), BATCHES, sizes=sizes)))


def test_bad_arguments_are_refused():
    with pytest.raises(PlanError, match=r"Watch\(model, loader\)"):
        Watch(BATCHES, Heads())
    with pytest.raises(PlanError, match="must be a function"):
        Watch(Heads(), BATCHES, sizes=SIZES)


def test_a_loop_that_does_not_train_is_told_so():
    list(watch := Watch(Heads(), BATCHES, sizes=list))
    report = watch.report()
    assert report.waiting is report.cause is None and "0 steps with a backward pass" in str(report)


def test_events_are_read_only_once_the_device_has_passed_them(monkeypatch):
    """This device is 100 ms behind the host, and has no way to be waited for."""
    queued = [0.0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, _):
            self.at = queued[0]

        def query(self):
            return self.at <= queued[0] - 0.1

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return 1000 * (end.at - self.at)

    backend = types.SimpleNamespace(Event=Event, current_stream=lambda _: None)
    monkeypatch.setattr(_recorder, "clock_of", lambda device: _clock.DeviceClock(backend, device))
    model = Heads(lambda seconds: queued.__setitem__(0, queued[0] + seconds))
    plain(model, watch := Watch(model, BATCHES, sizes=list))
    assert 90 < len(watch._recorder.rows()) < 100
    assert watch.report().cost([1, 7]) == pytest.approx([0.001, 0.007])
