"""The six promises, each checked once and in the same way for every trainer."""

import contextlib
import dataclasses
import functools
import re
import shutil

import numpy as np

from contract import places, runs
from contract.row import COUNT, Job

PROMISES = ("cap", "once", "gradient", "figures", "restart", "quiet")
TOLERANCE = 1e-3  # of the weights' whole change, and of a figure
LOWER_CAP = 0.75  # the share of the cap that a run goes on under
OF_A_BUSY_MACHINE = "The fit of step times is off"


class Broken(AssertionError):
    """Its message begins with the name of the promise."""


@contextlib.contextmanager
def promise(name):
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise Broken(f"{name}: {error}") from error


class Trial:
    """The runs of one row. Each is made when a promise first needs it."""

    def __init__(self, row, folder, preload=(), sabotage=None):
        self.row, self.adapter = row, runs.adapter_of(row)
        self.job = Job(row, folder / "unbroken", row.ranks, sabotage=sabotage)
        self._folder, self._preload = folder, preload
        self._entries = []
        self.samples = getattr(self.adapter, "samples", lambda _: self.adapter.SAMPLES)(row)
        self.tolerance = getattr(self.adapter, "tolerance", lambda _: None)(row) or TOLERANCE

    def run(self, folder, **changes):
        job = dataclasses.replace(self.job, folder=self._folder / folder, **changes)
        record = runs.run(job, self._preload)
        self._entries += record.of_kind("entered")
        return record

    @functools.cached_property
    def ours(self):
        row = self.row
        return self.run("unbroken", keeps_copies=row.restarts, shuts_down=row.shuts_down)

    @functools.cached_property
    def stock(self):
        """The stock trainer, in one process, with each of our steps as one batch."""
        replay = self.epochs_in(self.ours.steps)
        return self.run("stock", ranks=1, replay=replay, sabotage=None).require_success()

    @property
    def stop(self):
        """The steps before a kill in mid-epoch: in the second, where checkpoints are of epochs."""
        first_epoch = len(self.epochs_in(self.ours.steps)[0])
        if "once" in self.row.without:  # the samples do not show where an epoch ends
            first_epoch = len(self.ours.steps) // self.row.epochs
        if "epoch" in (self.adapter.RESUMES, self.row.settings.get("save_strategy")):
            return first_epoch + 1
        if "overflow" in self.row.stand_ins:  # after the step that is skipped
            return len(self.ours.steps) - 1
        return max(first_epoch // 2, 1)

    def check(self):
        if self.row.refused:
            self.check_refusal()
        else:
            self.ours.require_success()
            for name in PROMISES:
                if name not in self.row.without:
                    with promise(name):
                        getattr(self, f"check_{name}")()
        places.check_entries(self.row, self._entries)

    def check_refusal(self):
        assert len(self.ours.errors) == self.row.ranks, "not every rank has stopped"
        for error in self.ours.errors:
            assert "PlanError" in error["kinds"], error["trace"]
            assert re.search(self.row.refused, error["text"], re.S), error["text"]
        assert not self.ours.of_kind("step")

    def check_cap(self, record=None, share=1):
        caps = self.adapter.caps(dataclasses.replace(self.job, share=share))
        forwards = (record or self.ours).of_kind("forward")
        assert forwards
        for forward in forwards:
            over = {name: n for name, n in forward["sizes"].items() if n > caps.get(name, n)}
            assert not over, f"a forward pass of the samples {forward['ids']} has {over}"

    def check_once(self, steps=None):
        epochs = self.epochs_in(self.ours.steps if steps is None else steps)
        assert epochs, "no step was taken"
        for number, epoch in enumerate(epochs):
            seen = sorted(i for step in epoch for i in step)
            assert len(seen) == len(set(seen)), f"epoch {number} repeats samples: {epoch}"
            if number < (self.row.epochs or 0):
                assert seen == [*range(self.samples)], f"epoch {number} has {epoch}"
            assert all(epoch), f"a step of epoch {number} trains on nothing: {epoch}"
            if self.row.mode == "count":
                assert {len(step) for step in epoch[:-1]} <= {COUNT}, epoch
        if self.row.epochs:
            # A stream is trained for a number of steps, which may reach into further epochs.
            is_exact = self.row.source == "plan"
            assert len(epochs) == self.row.epochs or (
                not is_exact and len(epochs) > self.row.epochs
            )

    def check_gradient(self):
        assert self.stock.steps == self.ours.steps, "the replay took other steps"
        self._same_weights(self.ours, self.stock, self.tolerance)

    def check_figures(self):
        (expected,) = self.stock.figures
        assert expected
        for figures in filter(None, self.ours.figures):
            assert figures.keys() == expected.keys()
            for name, value in figures.items():
                scale = self.tolerance * np.abs(expected[name]).max()
                np.testing.assert_allclose(value, expected[name], 0, scale + 1e-6, err_msg=name)
        assert any(self.ours.figures)

    def check_restart(self):
        if not self.row.restarts:
            return
        whole, taken = self.ours.steps, self._interrupt("killed")
        assert taken < len(whole), "the run was not interrupted"
        if self.row.elastic:
            shutil.copytree(self._folder / "killed", self._folder / "changed", symlinks=True)

        rest = self.run("killed", resumes=True).require_success()
        assert rest.steps == whole[-len(rest.steps) :], "the restart took other steps"
        assert len(rest.steps) >= len(whole) - taken, "the restart skipped steps"
        self._same_optimiser(rest, self.ours)
        if getattr(self.adapter, "RESUMES_EXACTLY", True):
            self._same_weights(rest, self.ours, TOLERANCE)
        if self.row.elastic:
            self._check_restart_under_changes(done=whole[: len(whole) - len(rest.steps)])

    def _interrupt(self, folder):
        """Fill `folder` as a kill in mid-epoch leaves it, and return the steps taken by then."""
        if self.row.is_basic or self.row.twist == "sigterm":
            return len(self.run(folder, kill_after=self.stop).steps)
        # A process does nothing on SIGKILL, so a copy from that moment saves a run.
        (self.ours.notes / f"after-{self.stop}").rename(self._folder / folder)
        return self.stop

    def _same_optimiser(self, rest, whole):
        """Each rank's optimiser goes on from a state that it had in the unbroken run."""
        for own_rest, own_whole in zip(rest.events, whole.events, strict=True):
            first, *_ = (event["state"] for event in own_rest if event["event"] == "step")
            known = [event["state"] for event in own_whole if event["event"] == "step"]
            assert first > 0, "the optimiser has no state after the restart"
            assert np.isclose(known, first, TOLERANCE, 0).any(), "the optimiser has another state"

    def _check_restart_under_changes(self, done):
        if self.row.source == "parts":  # each rank has its own place in its own part
            return
        if not getattr(self.adapter, "RESUMES_UNDER_CHANGES", True):
            return
        ranks = 1 if self.row.ranks > 1 else 2
        # A sharded checkpoint is for its own ranks.
        changes = {"share": LOWER_CAP, "ranks": self.row.ranks if self.row.split else ranks}
        changed = self.run("changed", resumes=True, **changes).require_success()
        if "cap" not in self.row.without:
            self.check_cap(changed, LOWER_CAP)
        if self.row.source == "plan":
            self.check_once(done + changed.steps)
        else:  # its number of steps is fixed, so it may not reach the end of the last epoch
            first = self.epochs_in(done + changed.steps)[0]
            assert sorted(i for step in first for i in step) == [*range(self.samples)]

    def check_quiet(self):
        heard = {event["text"] for event in self.ours.of_kind("warning")}
        heard = {text for text in heard if not text.startswith(OF_A_BUSY_MACHINE)}
        expected = {text for text in heard if self.row.warns and re.search(self.row.warns, text)}
        assert heard == expected, heard - expected
        assert expected or not self.row.warns, f"no warning matches {self.row.warns!r}"

    def epochs_in(self, steps):
        """An epoch ends once it has all samples, or at a repeat if the settings cut it short."""
        epochs, seen = [], []
        for step in steps:
            is_cut_short = self.row.epochs is None and set(step) & set(seen)
            if not epochs or len(seen) >= self.samples or is_cut_short:
                epochs.append([])
                seen = []
            epochs[-1].append(step)
            seen += step
        return epochs

    def _same_weights(self, record, reference, tolerance):
        ((first, expected), *_) = reference.weights
        change = float((expected - first).norm())
        assert change > 0
        for _, last in record.weights:
            error = float((last - expected).norm()) / change
            assert error < tolerance, f"the weights are off by {error:.2g} of their change"
