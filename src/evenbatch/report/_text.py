"""A plan as a table for the terminal, and as JSON data."""

import dataclasses
from typing import Any

from ..planning._options import PLAIN
from ..planning._stats import Stats
from ._survey import Survey

_LISTED = 8


def as_data(survey: Survey) -> dict[str, Any]:
    """Our figures are exact here, however long that takes."""
    return {
        **dataclasses.asdict(survey.plan.stats(survey.epoch)),
        "fingerprint": survey.plan.fingerprint,
        "sizes": survey.source,
        "random": dataclasses.asdict(survey.random_stats),
    }


def as_text(survey: Survey, title: str) -> str:
    plan, ours, random = survey.plan, survey.stats, survey.random_stats
    rows = [("", "evenbatch", "random fixed-size")]
    rows += [
        (label, mine, theirs)
        for (label, mine), (_, theirs) in zip(figures(ours), figures(random), strict=True)
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        printable(title),
        printable(f"Sizes: {survey.source}"),
        f"{ours.samples:,} samples, {plan._problem.options.lane_words()}; "
        f"no plan has fewer than {ours.lower_bound:,} steps",
        "",
        *(f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}" for a, b, c in rows),
    ]
    for name, cap in (plan._problem.options.max_total or {}).items():
        if random.heaviest[name] > cap:
            lines.append(f"\nRandom batches pass the cap{_of(name)} of {cap:,}.")
    if ours.left_out:
        listed = ", ".join(map(str, survey.left_out[:_LISTED]))
        lines.append(f"\nLeft out: samples {listed}{', ...' * (ours.left_out > _LISTED)}")
    return "\n".join(lines) + f"\n\n{survey.caveat}" * bool(survey.caveat)


def figures(stats: Stats) -> list[tuple[str, str]]:
    """The headline figures, labelled and formatted."""
    return [
        ("steps", f"{stats.steps:,}"),
        ("samples in a batch", f"{stats.mean_samples:,.1f}"),
        ("fill", "no cap" if stats.fill is None else f"{stats.fill:.4f}"),
        ("balance", f"{stats.balance:.4f}"),
        ("padding, if padded", f"{stats.padding:.4f}"),
        *((f"heaviest batch{_of(name)}", f"{top:,}") for name, top in stats.heaviest.items()),
        ("filler batches", f"{stats.fillers:,}"),
        ("left out", f"{stats.left_out:,} ({100 * stats.left_out / stats.samples:.3g}%)"),
    ]


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _of(name: str) -> str:
    return "" if name == PLAIN else f" ({printable(name)})"
