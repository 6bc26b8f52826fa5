"""Draw the charts of a plan's page and of a watch's page, each as a string of inline SVG.

Text and axes take the page's text colour, so they suit light and dark. Where a function takes
`row`, that is the number of one of the plan's sizes.
"""

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..planning import PLAIN, BatchTotals
from ..support import need
from ._survey import Survey
from ._text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OURS, _RANDOM = "#3d8fd1", "#dd8a2e"  # the colours of the plan and of random batches
_INK = "#010203"  # a colour that nothing else has, which `_svg` replaces with the text colour
_STYLE = {
    "text.color": _INK,
    "axes.edgecolor": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "evenbatch",
    "font.size": 9,
}
_TIMELINE_STEPS, _TIMELINE_RANKS = 12, 8
_BAR_GAP = 0.03  # in mean steps, to tell one bar of the timeline from the next
_DRIFT_POINTS = 120
_BINS = 50
_FARTHEST_BOUND = 4  # times the axis's end. A cap beyond that would squeeze the histogram.
_LONGEST_LABEL = 40  # characters


def sizes(survey: Survey, row: int) -> str:
    """Draw a histogram of one size over all samples."""
    samples = survey.plan.samples

    def draw(axes: "Axes") -> None:
        values = samples.sizes[row]
        axes.stairs(
            *np.histogram(values, _bins(values), weights=samples.counts), fill=True, color=_OURS
        )
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
        axes.yaxis.set_minor_formatter("")
        axes.set(
            xlabel=f"{_size_label(samples.names[row])} of a sample",
            ylabel="samples",
            ylim=(0.7, None),
        )

    return _svg(draw)


def totals(survey: Survey, row: int) -> str:
    """Draw histograms of the batches' totals of one size, with lines at its cap and floor."""
    options, name = survey.plan.options, survey.plan.samples.names[row]

    def total_of(batches: BatchTotals) -> Any:
        """Return each batch's total as the cap counts it: with its padding, if the plan pads."""
        return options.total.pick(batches.totals, batches.padded)[row]

    def draw(axes: "Axes") -> None:
        # With `rows`, the cap is that of one row of a batch.
        caps = {name: cap * (options.rows or 1) for name, cap in (options.max_total or {}).items()}
        bounds = {"cap": caps, "floor": options.min_total or {}}
        _draw_histograms(axes, survey, total_of)
        for (label, values), style in zip(bounds.items(), ("--", ":"), strict=True):
            if name in values and values[name] < _FARTHEST_BOUND * axes.get_xlim()[1]:
                axes.axvline(values[name], color=_INK, linestyle=style, linewidth=1, label=label)
        total = "padded total" if options.padded else "total"
        axes.set_xlabel(f"{total} {_size_label(name)} of a batch")
        axes.legend()

    return _svg(draw)


def counts(survey: Survey) -> str:
    """Draw histograms of the number of samples in a batch, planned and random."""

    def draw(axes: "Axes") -> None:
        _draw_histograms(axes, survey, lambda batches: batches.counts)
        axes.set_xlabel("samples in a batch")
        axes.legend()

    return _svg(draw)


def padding(survey: Survey) -> str:
    """Draw histograms of the share of padding in a batch, planned and random."""

    def percent(batches: BatchTotals) -> Any:
        """Return each batch's padding in whole percent, for the size that has most."""
        return (100 * (batches.padded - batches.unpadded) // np.maximum(batches.padded, 1)).max(0)

    def draw(axes: "Axes") -> None:
        _draw_histograms(axes, survey, percent)
        axes.set_xlabel("padding in a batch (%)")
        axes.legend()

    return _svg(draw)


def drift(survey: Survey) -> str:
    """Draw the mean size of a sample through the epoch, which is level if sizes mix well."""
    problem = survey.plan.problem

    def draw(axes: "Axes") -> None:
        ours, turns = survey.ours
        steps = len(turns)
        first_batches = (turns.cumsum() - turns) * problem.options.num_replicas  # of each step
        # Each point is the mean over a run of steps.
        starts = np.unique(np.linspace(0, steps, _DRIFT_POINTS, endpoint=False).astype(np.int64))
        size = np.add.reduceat(ours.totals[-1], first_batches[starts])
        count = np.add.reduceat(ours.counts, first_batches[starts])
        means = size / np.maximum(count, 1)
        axes.plot(starts, means, ".-", color=_OURS, markersize=3, linewidth=1)
        label = f"mean {_size_label(problem.samples.names[-1])} of a sample"
        axes.set(xlabel="step", ylabel=label, ylim=(0, 1.3 * means.max() or 1))

    return _svg(draw)


def timeline(survey: Survey) -> str:
    """Draw each rank's first steps as bars of work, with gaps where it waits for the slowest."""
    options = survey.plan.options

    def draw(*panels: "Axes") -> None:
        sides = [
            (f"evenbatch: {1 - survey.stats.balance:.1%} idle", survey.ours, _OURS),
            (f"random batches: {1 - survey.random_stats.balance:.1%} idle", survey.random, _RANDOM),
        ]
        unit = max(survey.ours.cost_by_rank().mean(), 1e-9)
        for axes, (title, steps, colour) in zip(panels, sides, strict=True):
            table = steps.cost_by_rank()[:_TIMELINE_STEPS] / unit
            starts = np.concatenate([[0], table.max(axis=1).cumsum()])[:-1]
            for rank, work in enumerate(table.T[:_TIMELINE_RANKS]):
                bars = list(zip(starts, np.maximum(work - _BAR_GAP, 0), strict=True))
                axes.broken_barh(bars, (rank - 0.4, 0.8), color=colour, linewidth=0)
            axes.set_title(title, loc="left", fontsize=9)
            axes.set(ylabel="rank", yticks=range(min(options.num_replicas, _TIMELINE_RANKS)))
        panels[-1].set_xlabel("predicted time, in mean steps of work")

    return _svg(draw, rows=2, size=(10, 3.8))


def measured_steps(seconds: Any, ranks: list[int]) -> str:
    """Draw the time of some ranks in each step, over a band from the fastest to the slowest."""

    def draw(axes: "Axes") -> None:
        steps, times = np.arange(len(seconds)), 1000 * seconds
        fastest, slowest = times.min(axis=1), times.max(axis=1)
        axes.fill_between(
            steps, fastest, slowest, color=_OURS, alpha=0.15, linewidth=0, label="all ranks"
        )
        for rank in ranks:
            axes.plot(steps, times[:, rank], linewidth=1, label=f"rank {rank}")
        axes.set(xlabel="step", ylabel="own time (ms)", ylim=(0, None))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return _svg(draw, size=(10, 3.2))


def measured_batches(name: str, totals: Any, seconds: Any, fitted: Any | None) -> str:
    """Draw each batch's time against its total of one size, with the time that a fit gives it."""

    def draw(axes: "Axes") -> None:
        axes.plot(totals, 1000 * seconds, ".", color=_OURS, markersize=4, label="measured")
        if fitted is not None:
            axes.plot(totals, 1000 * fitted, "+", color=_RANDOM, markersize=4, label="fitted")
        axes.set(
            xlabel=f"total {_size_label(name)} of a batch", ylabel="own time (ms)", ylim=(0, None)
        )
        axes.legend()

    return _svg(draw)


def _draw_histograms(axes: "Axes", survey: Survey, values_of: Callable[[BatchTotals], Any]) -> None:
    """Draw a value of each real batch as two histograms: of random batches, and of the plan's."""
    sides = [
        (values_of(batches)[batches.counts > 0])
        for batches in (survey.random.batches, survey.ours.batches)
    ]
    bins = _bins(np.array([pick(side) for side in sides for pick in (np.min, np.max)]))
    for values, label, colour in zip(sides, ("random", "evenbatch"), (_RANDOM, _OURS), strict=True):
        shares = 100 * np.histogram(values, bins)[0] / len(values)
        axes.stairs(shares, bins, fill=True, alpha=0.75, color=colour, label=label)
    axes.set_ylabel("% of batches")


def _bins(values: Any) -> Any:
    """Return the edges of about fifty bins, each of equally many whole numbers."""
    low, high = int(values.min()), int(values.max())
    width = (high - low) // _BINS + 1
    return np.arange(low - width, high + 2 * width + 1, width) - 0.5


def _size_label(name: str) -> str:
    """Return a size's name as it is written on an axis."""
    return "size" if name == PLAIN else printable(name)[:_LONGEST_LABEL]


def _svg(draw: Callable[..., None], rows: int = 1, size: tuple[float, float] = (4.9, 2.7)) -> str:
    """Make a figure of `rows` panels, call `draw` with their axes, and return it as SVG."""
    matplotlib = need("matplotlib", "The report", "report")
    with matplotlib.rc_context(_STYLE):
        figure = need("matplotlib.figure", "The report", "report").Figure(
            size, layout="constrained"
        )
        draw(*figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = text.getvalue()
    # Its own style sheet would apply to the whole page.
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.S)
    return svg.replace(_INK, "currentColor")
