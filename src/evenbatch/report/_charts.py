"""Charts as inline SVG. Their ink is the page's text colour, so they suit light and dark."""

import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..planning import PLAIN, BatchTotals
from ..support import need
from ._survey import Survey
from ._text import printable

_OURS, _RANDOM, _INK = "#3d8fd1", "#dd8a2e", "#010203"
_STYLE = {
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
    **dict.fromkeys(
        (
            "axes.spines.top",
            "axes.spines.right",
            "legend.frameon",
            "text.parse_math",
            "text.usetex",
        ),
        False,
    ),
    "svg.fonttype": "none",
    "svg.hashsalt": "evenbatch",
    "font.size": 9,
}
_TIMELINE_STEPS, _TIMELINE_RANKS = 12, 8


def sizes(survey: Survey, row: int) -> str:
    samples = survey.plan.samples

    def draw(axes: Any) -> None:
        values = samples.sizes[row]
        axes.stairs(
            *np.histogram(values, _bins(values), weights=samples.counts), fill=True, color=_OURS
        )
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
        axes.yaxis.set_minor_formatter("")
        axes.set(
            xlabel=f"{_named(samples.names[row])} of a sample", ylabel="samples", ylim=(0.7, None)
        )

    return _svg(draw)


def totals(survey: Survey, row: int) -> str:
    options, name = survey.plan.options, survey.plan.samples.names[row]

    def draw(axes: Any) -> None:
        caps = {name: cap * (options.rows or 1) for name, cap in (options.max_total or {}).items()}
        bounds = {"cap": caps, "floor": options.min_total or {}}
        _compared(axes, survey, lambda m: options.total.pick(m.totals, m.padded)[row])
        for (label, values), style in zip(bounds.items(), ("--", ":"), strict=True):
            if name in values and values[name] < 4 * axes.get_xlim()[1]:
                axes.axvline(values[name], color=_INK, linestyle=style, linewidth=1, label=label)
        axes.set_xlabel(f"{'padded ' * options.padded}total {_named(name)} of a batch")
        axes.legend()

    return _svg(draw)


def counts(survey: Survey) -> str:
    def draw(axes: Any) -> None:
        _compared(axes, survey, lambda held: held.counts)
        axes.set_xlabel("samples in a batch")
        axes.legend()

    return _svg(draw)


def padding(survey: Survey) -> str:
    def percent(held: BatchTotals) -> Any:
        return (100 * (held.padded - held.unpadded) // np.maximum(held.padded, 1)).max(0)

    def draw(axes: Any) -> None:
        _compared(axes, survey, percent)
        axes.set_xlabel("padding in a batch (%)")
        axes.legend()

    return _svg(draw)


def drift(survey: Survey) -> str:
    problem = survey.plan.problem

    def draw(axes: Any) -> None:
        ours, turns = survey.ours
        steps, firsts = len(turns), (turns.cumsum() - turns) * problem.options.num_replicas
        starts = np.unique(np.linspace(0, steps, 120, endpoint=False).astype(np.int64))
        size, count = (
            np.add.reduceat(values, firsts[starts]) for values in (ours.totals[-1], ours.counts)
        )
        means = size / np.maximum(count, 1)
        axes.plot(starts, means, ".-", color=_OURS, markersize=3, linewidth=1)
        label = f"mean {_named(problem.samples.names[-1])} of a sample"
        axes.set(xlabel="step", ylabel=label, ylim=(0, 1.3 * means.max() or 1))

    return _svg(draw)


def timeline(survey: Survey) -> str:
    """Bars are work, and the gaps between them are time spent waiting for the slowest rank."""
    options = survey.plan.options

    def draw(*panels: Any) -> None:
        sides = [
            (f"evenbatch: {1 - survey.stats.balance:.1%} idle", survey.ours, _OURS),
            (f"random batches: {1 - survey.random_stats.balance:.1%} idle", survey.random, _RANDOM),
        ]
        unit = max(survey.ours.cost_by_rank().mean(), 1e-9)
        for axes, (title, held, colour) in zip(panels, sides, strict=True):
            table = held.cost_by_rank()[:_TIMELINE_STEPS] / unit
            starts = np.concatenate([[0], table.max(axis=1).cumsum()])[:-1]
            for rank, work in enumerate(table.T[:_TIMELINE_RANKS]):
                bars = list(zip(starts, np.maximum(work - 0.03, 0), strict=True))
                axes.broken_barh(bars, (rank - 0.4, 0.8), color=colour, linewidth=0)
            axes.set_title(title, loc="left", fontsize=9)
            axes.set(ylabel="rank", yticks=range(min(options.num_replicas, _TIMELINE_RANKS)))
        panels[-1].set_xlabel("predicted time, in mean steps of work")

    return _svg(draw, rows=2, size=(10, 3.8))


def measured_steps(seconds: Any, ranks: list[int]) -> str:
    """Draw the time of some ranks in each step, over a band from the fastest to the slowest."""

    def draw(axes: Any) -> None:
        steps, times = np.arange(len(seconds)), 1000 * seconds
        band = {"color": _OURS, "alpha": 0.15, "linewidth": 0, "label": "all ranks"}
        axes.fill_between(steps, times.min(axis=1), times.max(axis=1), **band)
        for rank in ranks:
            axes.plot(steps, times[:, rank], linewidth=1, label=f"rank {rank}")
        axes.set(xlabel="step", ylabel="own time (ms)", ylim=(0, None))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return _svg(draw, size=(10, 3.2))


def measured_batches(name: str, totals: Any, seconds: Any, fitted: Any | None) -> str:
    """Draw each batch's time against its total of one size, with the time that a fit gives it."""

    def draw(axes: Any) -> None:
        axes.plot(totals, 1000 * seconds, ".", color=_OURS, markersize=4, label="measured")
        if fitted is not None:
            axes.plot(totals, 1000 * fitted, "+", color=_RANDOM, markersize=4, label="fitted")
        axes.set(xlabel=f"total {_named(name)} of a batch", ylabel="own time (ms)", ylim=(0, None))
        axes.legend()

    return _svg(draw)


def _compared(axes: Any, survey: Survey, values_of: Callable[[BatchTotals], Any]) -> None:
    sides = [(values_of(m)[m.counts > 0]) for m in (survey.random.batches, survey.ours.batches)]
    bins = _bins(np.array([pick(side) for side in sides for pick in (np.min, np.max)]))
    for values, label, colour in zip(sides, ("random", "evenbatch"), (_RANDOM, _OURS), strict=True):
        shares = 100 * np.histogram(values, bins)[0] / len(values)
        axes.stairs(shares, bins, fill=True, alpha=0.75, color=colour, label=label)
    axes.set_ylabel("% of batches")


def _bins(values: Any) -> Any:
    """About fifty bins, each of equally many whole numbers."""
    low, high = int(values.min()), int(values.max())
    width = (high - low) // 50 + 1
    return np.arange(low - width, high + 2 * width + 1, width) - 0.5


def _named(name: str) -> str:
    return "size" if name == PLAIN else printable(name)[:40]


def _svg(draw: Callable[..., None], rows: int = 1, size: tuple[float, float] = (4.9, 2.7)) -> str:
    matplotlib = need("matplotlib", "The report", "report")
    with matplotlib.rc_context(_STYLE):
        figure = need("matplotlib.figure", "The report", "report").Figure(
            size, layout="constrained"
        )
        draw(*figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
        bare = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=bare)
    svg = text.getvalue()
    # Its own style sheet would apply to the whole page.
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.S)
    return svg.replace(_INK, "currentColor")
