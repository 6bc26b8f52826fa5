"""A plan as a table for the terminal, and as JSON data."""

import dataclasses
import textwrap
from typing import Any

from ..planning import PLAIN, Stats, StepTotals
from ..support import count_of
from . import _shapes as shapes
from ._survey import Survey

_LISTED = 8
_LINE_WIDTH = 100
_NOTICEABLE = 0.005  # of the time, below which two plans count as equally fast


def as_data(survey: Survey) -> dict[str, Any]:
    """Our figures are exact here, however long that takes."""
    return {
        **dataclasses.asdict(survey.plan.stats(survey.epoch)),
        "fingerprint": survey.plan.fingerprint,
        "sizes": survey.source,
        "random": dataclasses.asdict(survey.random_stats),
        **shapes.as_data(survey),
    }


def as_text(survey: Survey, title: str) -> str:
    plan, ours, random = survey.plan, survey.stats, survey.random_stats
    padded = plan.options.padded
    rows = [("", "evenbatch", "random fixed-size")]
    rows += [
        (label, mine, theirs)
        for (label, mine), (_, theirs) in zip(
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
        listed = ", ".join(map(str, survey.left_out[:_LISTED]))
        lines.append(f"\nLeft out: samples {listed}{', ...' * (ours.left_out > _LISTED)}")
    return "\n".join(lines) + f"\n\n{survey.caveat}" * bool(survey.caveat)


def headline(survey: Survey) -> str:
    """What the plan gains over random batches, in a sentence or two."""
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
    for name, cap in (options.max_total or {}).items():
        if (heaviest := survey.random_stats.heaviest[name]) > (cap := cap * (options.rows or 1)):
            sentences.append(
                f"Random batches exceed the cap{_of(name)} of {cap:,}, and reach {heaviest:,}."
            )
    return " ".join(sentences)


def _time_per_sample(steps: StepTotals) -> float:
    """The cost of each step's slowest rank, for each sample."""
    return float(steps.cost_by_rank().max(axis=1).sum() / steps.batches.counts.sum())


def figures(stats: Stats, padded: bool) -> list[tuple[str, str]]:
    """The headline figures, labelled and formatted."""
    return [
        ("steps", f"{stats.steps:,}"),
        ("samples in a batch", f"{stats.mean_samples:,.1f}"),
        ("fill", "no cap" if stats.fill is None else f"{stats.fill:.4f}"),
        ("balance", f"{stats.balance:.4f}"),
        *([("padding", f"{stats.padding:.4f}")] if padded else []),
        *([("shapes", f"{stats.shapes:,}")] if padded else []),
        *((f"heaviest batch{_of(name)}", f"{top:,}") for name, top in stats.heaviest.items()),
        ("filler batches", f"{stats.fillers:,}"),
        ("left out", f"{stats.left_out:,} ({100 * stats.left_out / stats.samples:.3g}%)"),
    ]


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _of(name: str) -> str:
    return "" if name == PLAIN else f" ({printable(name)})"
