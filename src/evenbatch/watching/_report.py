"""`WatchReport`: what a watch has found, in figures, in words and as a page.

- A batch's **own** time is that of its forward and backward pass, without waiting for other ranks.
  `timings.obstacle` says why it could not be measured, if so.
- `timings.names` are those of the watched sizes. It is empty if no sizes are known.
- The **fit** predicts a batch's time from its sizes, and the **forecast** what a plan would gain.
- The **losses** split the waiting among slow ranks, uneven batches and noise.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import Form, LearntCost, Options
from ..report import charts, html, text
from ..support import count_of, own_rank
from ._causes import Cause, Losses, cause_of, loading_of, losses_of, slow_ranks_of
from ._fitting import Fit, fit_of
from ._forecast import Forecast, forecast_of
from ._recorder import Recorder
from ._timings import Timings, timings_of, waiting_of

_FEWEST_STEPS = 3
_MUCH_NOISE = 0.1  # waiting without a cause, from which the headline names it
_LITTLE_GAIN = 0.02  # below which no plan is advised
_MUCH_GAIN = 0.1  # from which a plan is advised in the headline, though ranks hardly wait
_EVEN_TIMES = 0.05  # a standard deviation below this share of the mean leaves nothing to fit
_NAMED_RANKS = _DRAWN_RANKS = 8
_DRAWN_STEPS, _DRAWN_BATCHES = 400, 1500


class WatchReport:
    """Where the time of a run went. `Watch.report` makes it, and `str` gives it in words.

    Attributes:
        waiting: the share of the time in the model that ranks wait for the slowest. None if their
            own time cannot be told from waiting, or if too few steps were seen.
        loading: the share of the wall time that the worst rank waits for its loader.
        cause: "batches", "rank" or "loader", whichever loses most. None if there is little to win.
        slow_ranks: those that are slow whatever batches they get.
        noise: the waiting that would be left if all ranks had the same batch. It needs sizes.
        cost: time fitted to the sizes, for `cost=`. None without sizes, or if the fit is bad.
        options: those to pass beside `cost`, such as `{"global_batch_size": 64}`.
        predicted_waiting: the waiting under those options and that cost.
        gain: the share by which samples a second would then rise.
    """

    def __init__(self, timings: Timings, options: Options | None, in_trainer: bool) -> None:
        self.waiting: float | None = None
        self.loading = loading_of(timings) if timings.steps else 0.0
        self.cause: Cause | None = None
        self.slow_ranks: list[int] = []
        self.noise: float | None = None
        self.cost: LearntCost | None = None
        self.options: dict[str, Any] = {}
        self.predicted_waiting: float | None = None
        self.gain: float | None = None
        self._timings, self._in_trainer = timings, in_trainer
        self._fit: Fit | None = None
        if timings.obstacle or timings.steps < _FEWEST_STEPS:
            self._lines = self._lines_without_finding()
            return
        fit = fit_of(timings, Form.of(options))
        self._fit = fit
        losses = losses_of(timings, fit)
        self.waiting = waiting_of(timings.table(timings.own))
        self.cause = cause_of(timings, losses)
        self.slow_ranks = slow_ranks_of(fit)
        self.noise = losses.noise if timings.names else None
        forecast = None
        if fit.is_good:
            self.cost = fit.cost
            forecast = forecast_of(timings, fit, options, may_regroup=not in_trainer)
        if forecast:
            self.options, self.predicted_waiting, self.gain = forecast
        self._lines = [
            self._headline(),
            *self._breakdown(fit, losses),
            *self._advice(fit, forecast),
        ]
        self._lines.append(self._extent_line())

    def __str__(self) -> str:
        return "\n".join(map(text.printable, self._lines))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page with charts. All ranks may call this; only the first writes."""
        if own_rank() == 0:
            page = html.page_of("A watched run", self._lines, self._charts())
            html.write_page(Path(path), page)

    def _lines_without_finding(self) -> list[str]:
        """Return the report's text if too few steps were seen, or own times are not known."""
        timings = self._timings
        if timings.obstacle:
            finding = f"No cause is claimed: {timings.obstacle}."
            finding += " A rank's own time cannot be told from its waiting."
            return [finding, self._loading_line(), self._extent_line()]
        return [
            f"Too little was seen: {count_of(timings.steps, 'step')} with a backward pass.",
            "Iterate the watch in place of the loader, give it the model that is trained, and "
            "call report() after some more steps.",
        ]

    def _headline(self) -> str:
        """Return the report's first sentence, which names the main cause of lost time."""
        waits = f"Ranks wait for each other {self.waiting:.0%} of the time"
        if self.cause == "loader":
            return f"The loader is slow: training waits for it {self.loading:.0%} of the time."
        if self.cause == "rank":
            are = "is" if len(self.slow_ranks) == 1 else "are"
            return f"{waits}, because {_ranks_in_words(self.slow_ranks)} {are} slow."
        if self.cause == "batches" and self._timings.names:
            return f"{waits}, because their batches are uneven."
        if self.cause == "batches":  # without sizes, it could be noise too
            return f"{waits}, probably because their batches are uneven."
        if self.gain is not None and self.gain >= _MUCH_GAIN:
            return f"Ranks hardly wait, but other batches would be {self.gain:.0%} faster."
        if (self.noise or 0) >= _MUCH_NOISE:
            return f"{waits}, but no cause is found: that follows neither the sizes nor the ranks."
        if self._timings.ranks == 1:
            return "There is little to win on one rank. Waiting shows only on several."
        return f"There is little to win. {waits}."

    def _breakdown(self, fit: Fit, losses: Losses) -> list[str]:
        """Return the lines that say where the time went."""
        lines = [f"Waiting: {self.waiting:.1%} of the time in the model, of which"]
        if self._timings.names:
            lines.append(f"  {losses.batches:.1%} is from uneven batches,")
            lines.append(f"  {losses.noise:.1%} from noise, or from a size that is not watched,")
        else:
            lines.append(f"  {losses.batches:.1%} is from uneven batches or from noise,")
        slow = ""
        if self.slow_ranks:
            ranks = _ranks_in_words(self.slow_ranks)
            slow = f": {ranks}, up to {fit.slowness.max():.2f} times the usual"
        return [*lines, f"  {losses.rank:.1%} from slow ranks{slow}.", self._loading_line()]

    def _loading_line(self) -> str:
        """Return the line on how long training waits for the loader."""
        advice = " Give the loader more workers." if self.cause == "loader" else ""
        return f"Loading: {self.loading:.1%} of the wall time, on the worst rank.{advice}"

    def _advice(self, fit: Fit, forecast: Forecast | None) -> list[str]:
        """Return the lines on the learnt cost and how to plan with it, or on why there is none."""
        seconds = self._timings.own / fit.slowness[self._timings.rank]  # as if no rank were slow
        if not self._timings.names:
            return [
                "Without sizes, uneven batches cannot be told from noise, nor a slow rank from one "
                "that gets larger batches. Give the watch sizes=."
            ]
        if not fit.is_good and seconds.std() < _EVEN_TIMES * seconds.mean():
            return ["All batches take about the same time, so no cost is learnt."]
        quality = (
            f"explains {max(fit.explained, 0):.0%} of the variance, and is off by {fit.error:.0%}"
        )
        if not fit.is_good:
            return [
                f"The fit of time to sizes is bad, so no cost is offered: it {quality}.",
                "Watch for longer, or add the size that time depends on, such as edges.",
            ]
        padded = f", {fit.form}" if fit.form.padded else ""
        lines = [f"Cost: {fit.cost}{padded}. It {quality}."]
        if forecast is None:
            return lines
        if forecast.gain < _LITTLE_GAIN:
            return [*lines, f"Planning with it would gain little: {round(100 * forecast.gain):+}%."]
        lines.append(
            f"With it, evenbatch would wait {forecast.waiting:.1%}, and do {forecast.gain:.0%} "
            "more samples a second."
        )
        if not self._in_trainer:  # a trainer gives this advice in its own settings
            arguments = ", ".join(f"{name}={value!r}" for name, value in forecast.options.items())
            lines.append(f"Plan with {arguments}, cost=report.cost.")
        return lines

    def _extent_line(self) -> str:
        """Return the line on how many steps and ranks were measured."""
        timings = self._timings
        return (
            f"Measured on {count_of(timings.steps, 'step')} of {count_of(timings.ranks, 'rank')}, "
            f"after {timings.warm_up:,} of warming up."
        )

    def _charts(self) -> dict[str, list[str]]:
        """Return the page's charts as SVG, by heading."""
        timings, fit = self._timings, self._fit
        if fit is None:
            return {}
        seconds = timings.table(timings.own)[-_DRAWN_STEPS:]
        slowest = sorted(np.argsort(-seconds.sum(axis=0))[:_DRAWN_RANKS].tolist())
        sections = {"Each rank's time, step by step": [charts.measured_steps(seconds, slowest)]}
        drawn = slice(None, None, len(timings.own) // _DRAWN_BATCHES + 1)  # every nth batch
        totals = timings.size_totals_in(fit.form)[drawn]
        fitted = fit.seconds[drawn] if fit.is_good else None
        if timings.names:
            sections["Time against size"] = [
                charts.measured_batches(name, column, timings.own[drawn], fitted)
                for name, column in zip(timings.names, totals.T, strict=True)
            ]
        return sections


def report_of(
    recorder: Recorder, options: Options | None, group: Any = None, in_trainer: bool = False
) -> WatchReport:
    """Return the report on what all ranks have recorded. All of them must call this.

    Args:
        options: those of the loader, if it is ours.
        in_trainer: leave out the advice on a plan's arguments, since the trainer gives it in its
            own settings. Do not count on `window` either, which a trainer may not offer.
    """
    return WatchReport(timings_of(recorder, group), options, in_trainer)


def _ranks_in_words(ranks: list[int]) -> str:
    """Name a few ranks, such as "rank 3" or "ranks 1, 4"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    named = ", ".join(map(str, ranks[:_NAMED_RANKS]))
    more = len(ranks) - _NAMED_RANKS
    return f"ranks {named} and {more:,} more" if more > 0 else f"ranks {named}"
