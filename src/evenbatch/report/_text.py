"""Show a plan's `Survey` as text or as JSON data, for the command line. `_html` shares parts."""

import dataclasses
import textwrap
from typing import Any

from ..planning import PLAIN, Ints, Stats, StepTotals
from ..support import count_of
from . import _shapes as shapes
from ._survey import Survey

_LISTED = 8  # samples that are left out
_LINE_WIDTH = 100
_NOTICEABLE = 0.005  # of the time, below which two plans count as equally fast


def as_data(survey: Survey) -> dict[str, Any]:
    """Return the report as JSON data. The plan's own figures are exact, however long that takes."""
    return {
        **dataclasses.asdict(survey.plan.stats(survey.epoch)),
        "fingerprint": survey.plan.fingerprint,
        "sizes": survey.source,
        "random": dataclasses.asdict(survey.random_stats),
        **shapes.as_data(survey),
    }


def as_text(survey: Survey, title: str) -> str:
    """Return the report for a terminal: a headline, and the plan's figures beside random ones."""
    plan, ours, random = survey.plan, survey.stats, survey.random_stats
    padded = plan.options.padded
    rows = [("", "evenbatch", "random fixed-size")]
    rows += [
        (label, of_plan, of_random)
        for (label, of_plan), (_, of_random) in zip(
            figures(ours, padded), figures(random, padded), strict=True
        )
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        printable(title),
        "",
        *textwrap.wrap(printable(headline(survey)), _LINE_WIDTH),
        "",
        printable(f"Sizes: {survey.source}"),
        f"{count_of(ours.samples, 'sample')}, {plan.options.rank_words()}; "
        f"no plan has fewer than {count_of(ours.lower_bound, 'step')}",
        "",
        *(f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}" for a, b, c in rows),
    ]
    if described := shapes.as_lines(survey):
        lines += ["", *map(printable, described)]
    if ours.left_out:
        lines += ["", f"Left out: samples {first_few(survey.left_out, _LISTED)}"]
    if survey.caveat:
        lines += ["", survey.caveat]
    return "\n".join(lines)


def headline(survey: Survey) -> str:
    """Return a few sentences on what the plan gains over random batches."""
    options = survey.plan.options
    ours, random = (_time_per_sample(steps) for steps in (survey.ours, survey.random))
    ratio = random / ours if ours else 1.0
    speed = "about as fast as"
    if abs(ratio - 1) >= _NOTICEABLE:
        speed = f"{ratio:.2f} times as fast as"
    basis = "the cost that was given"
    if survey.plan.problem.default_cost:
        basis = "the sizes, taken as the cost"
    sentences = [
        f"This plan should train {speed} random batches of the same mean size. That is predicted "
        f"from {basis}{', with padding' if options.padded else ''}, and not measured."
    ]
    for name, row_cap in (options.max_total or {}).items():
        cap = row_cap * (options.rows or 1)
        heaviest = survey.random_stats.heaviest[name]
        if heaviest > cap:
            sentences.append(
                f"Random batches exceed the cap{_size_suffix(name)} of {cap:,}, "
                f"and reach {heaviest:,}."
            )
    return " ".join(sentences)


def _time_per_sample(steps: StepTotals) -> float:
    """Return the predicted time for one sample, if each step lasts as long as its slowest rank."""
    return float(steps.cost_by_rank().max(axis=1).sum() / steps.batches.counts.sum())


def figures(stats: Stats, padded: bool) -> list[tuple[str, str]]:
    """Return the rows of the report's table for one side, each as a label and a formatted value."""
    rows = [
        ("steps", f"{stats.steps:,}"),
        ("samples in a batch", f"{stats.mean_samples:,.1f}"),
        ("fill", "no cap" if stats.fill is None else f"{stats.fill:.4f}"),
        ("balance", f"{stats.balance:.4f}"),
    ]
    if padded:
        rows.append(("padding", f"{stats.padding:.4f}"))
        rows.append(("shapes", f"{stats.shapes:,}"))
    for name, total in stats.heaviest.items():
        rows.append((f"heaviest batch{_size_suffix(name)}", f"{total:,}"))
    rows.append(("filler batches", f"{stats.fillers:,}"))
    rows.append(("left out", f"{stats.left_out:,} ({100 * stats.left_out / stats.samples:.3g}%)"))
    return rows


def first_few(indices: Ints, most: int) -> str:
    """List at most this many indices, and end with "..." if there are more."""
    listed = ", ".join(map(str, indices[:most]))
    return f"{listed}, ..." if len(indices) > most else listed


def printable(text: str) -> str:
    """Spell out control characters, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _size_suffix(name: str) -> str:
    """Return " (atoms)" for a size of that name, and nothing for a size without a name."""
    return "" if name == PLAIN else f" ({printable(name)})"
