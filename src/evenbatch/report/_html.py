"""Write a report in HTML: as one self-contained page, or as a fragment for a notebook.

`as_page` and `as_fragment` show a plan's `Survey`. `page_of` lays out the report of a watch.
"""

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

from ..planning import Stats
from ..support import count_of, writing
from . import _charts as charts
from . import _shapes as shapes
from ._survey import Survey
from ._sweep import mixing, sweep
from ._text import figures, first_few, headline, printable

_LISTED = 20  # samples that are left out
_STYLE = """
.evenbatch { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: auto; }
.evenbatch h1 { font-size: 1.35em; overflow-wrap: anywhere; }
.evenbatch h2 { font-size: 1.1em; margin: 1.6em 0 0.3em; }
.evenbatch p { margin: 0.3em 0; overflow-wrap: anywhere; }
.evenbatch svg { width: 100%; height: auto; }
.evenbatch .charts { display: grid; gap: 0 24px;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)); }
.evenbatch .table { overflow-x: auto; margin: 0.6em 0; }
.evenbatch table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.evenbatch th, .evenbatch td { padding: 3px 14px; text-align: right;
  border-bottom: 1px solid #8885; }
.evenbatch th:first-child { text-align: left; padding-left: 0; }
.evenbatch tbody th { font-weight: normal; }
.evenbatch small { opacity: 0.8; white-space: nowrap; }
"""
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>{title}</title>
<style>:root {{ color-scheme: light dark; }}
body {{ margin: 20px; color: #1c2126; background: #fff; }}
@media (prefers-color-scheme: dark) {{ body {{ color: #e3e6e9; background: #15181c; }} }}</style>
</head><body>{body}</body></html>
"""


def as_page(survey: Survey, title: str) -> str:
    """Return the report on a plan as a whole HTML page."""
    return _PAGE.format(title=_escaped(f"evenbatch: {title}"), body=as_fragment(survey, title))


def page_of(title: str, lines: list[str], sections: Mapping[str, list[str]]) -> str:
    """Return a page that leads with the first of `lines`, and has charts under headings."""
    parts = [f"<h1>{_escaped(title)}</h1>", f"<p><strong>{_escaped(lines[0])}</strong></p>"]
    parts += map(_paragraph, lines[1:])
    for heading, svgs in sections.items():
        parts += [f"<h2>{_escaped(heading)}</h2>", svgs[0] if len(svgs) == 1 else _grid(svgs)]
    return _PAGE.format(title=_escaped(f"evenbatch: {title}"), body=_styled(parts))


def write_page(path: Path, page: str) -> None:
    """Write a page to `path`. Raise `PlanError` if a file that is not HTML is there."""
    writing.check_replaceable(path, ".html file", lambda p: p.suffix.lower() in (".html", ".htm"))
    with writing.replacing(path) as file:
        file.write(page.encode())


def as_fragment(survey: Survey, title: str) -> str:
    """Return the report on a plan as one `<div>`, which brings its own style and charts."""
    stats, problem = survey.stats, survey.plan.problem
    size_rows = range(len(problem.samples.names))
    padded = problem.options.padded
    pairs = zip(figures(stats, padded), figures(survey.random_stats, padded), strict=True)
    parts = [
        f"<h1>{_escaped(title)}</h1>",
        f"<p><strong>{_escaped(headline(survey))}</strong></p>",
        _paragraph(f"Sizes: {survey.source}") if survey.source else "",
        _paragraph(
            f"{count_of(stats.samples, 'sample')}, epoch {survey.epoch}, "
            f"{problem.options.rank_words()}. "
            f"No plan has fewer than {count_of(stats.lower_bound, 'step')}. "
            "Counts come from the plan. "
            f"Balance and idle time are predicted from the cost, not measured. {survey.caveat}"
        ),
        _table(
            ["", "evenbatch", "random fixed-size"],
            (
                [_escaped(label), _escaped(ours), _escaped(theirs)]
                for (label, ours), (_, theirs) in pairs
            ),
        ),
        *map(_paragraph, shapes.as_lines(survey)),
        "<h2>Ranks over time (predicted)</h2>",
        _paragraph("The first steps. Bars are work; gaps are spent waiting for the slowest rank."),
        charts.timeline(survey),
        "<h2>Sample sizes, and batch totals against the bounds</h2>",
        _grid(chart(survey, row) for row in size_rows for chart in (charts.sizes, charts.totals)),
        f"<h2>Samples in a batch{', and padding' if padded else ''}</h2>",
        _grid([charts.counts(survey), *([charts.padding(survey)] if padded else [])]),
        "<h2>Mixing</h2>",
        _mixing_section(survey),
        _grid([charts.drift(survey)]),
        "<h2>Left out</h2>",
        _left_out_section(survey),
        "<h2>Other settings and rank counts (predicted)</h2>",
        _sweep_section(survey),
    ]
    return _styled(parts)


def _styled(parts: list[str]) -> str:
    """Join pieces of HTML into one `<div>` with the report's style sheet."""
    return f'<div class="evenbatch"><style>{_STYLE}</style>' + "\n".join(parts) + "</div>"


def _mixing_section(survey: Survey) -> str:
    """Return the paragraph on how often two samples share a batch in two epochs running."""
    ours, shuffle, note = mixing(survey.plan, survey.epoch)
    return _paragraph(
        f"Of the pairs that share a batch, {100 * ours:.2g}% do so again in the next epoch; in a "
        f"true shuffle {100 * shuffle:.2g}% would. {note} A level line below means that sizes do "
        "not drift through the epoch."
    )


def _left_out_section(survey: Survey) -> str:
    """Return the paragraphs on which samples are left out and why, and on filler batches."""
    problem, left_out = survey.plan.problem, survey.left_out
    # The plan counts no samples in a class of sizes that it skips as too large.
    over = problem.counts[problem.samples.classes_of(left_out)] == 0
    reasons = {
        "exceed a cap, and oversize is 'skip'": left_out[over],
        "do not make a whole step within the bounds": left_out[~over],
    }
    lines = []
    for reason, indices in reasons.items():
        if not len(indices):
            continue
        percent = 100 * len(indices) / len(problem.samples)
        listed = first_few(indices, _LISTED)
        lines.append(f"{len(indices):,} samples ({percent:.3g}%) {reason}: {listed}")
    if not lines:
        lines.append("Nothing is left out.")
    if survey.stats.fillers:
        lines.append(f"{survey.stats.fillers:,} filler batches of weight 0 keep the ranks in step.")
    return "".join(map(_paragraph, lines))


def _sweep_section(survey: Survey) -> str:
    """Return the table of what other caps or batch sizes would give on other numbers of ranks."""

    def cell(stats: Stats | str) -> str:
        """Return the HTML for one plan's figures, or for the message that refused it."""
        if isinstance(stats, str):
            reason = "samples above the cap" if "exceed" in stats else "no plan"
            return f'<small title="{_escaped(stats)}">{reason}</small>'
        fill = "" if stats.fill is None else f"fill {stats.fill:.3f}, "
        return (
            f"{count_of(stats.steps, 'step')}<br><small>{fill}balance {stats.balance:.3f}</small>"
        )

    cells, note = sweep(survey.plan, survey.epoch)
    setting = "cap" if survey.plan.options.max_total else "count"
    ranks = [count_of(number, "rank") for number in next(iter(cells.values()))]
    rows = ([_escaped(label), *map(cell, row.values())] for label, row in cells.items())
    return _paragraph(note) + _table([setting, *ranks], rows)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Return a table from a header of plain text, and rows of HTML that begin with a label."""
    head = "".join(f"<th>{_escaped(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{label}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for label, *cells in rows
    )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="table">{table}</div>'


def _grid(svgs: Iterable[str]) -> str:
    """Return charts side by side, as many in a row as fit."""
    return f'<div class="charts">{"".join(svgs)}</div>'


def _paragraph(text: str) -> str:
    """Return plain text as a paragraph of HTML."""
    return f"<p>{_escaped(text)}</p>"


def _escaped(text: str) -> str:
    """Return text that is safe to put into HTML, with its control characters spelt out."""
    return escape(printable(text))
