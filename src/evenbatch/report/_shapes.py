"""The report's part on a plan's fixed `shapes`, for both the text and the page.

It lists the shapes, their **waste** (the share that is padding), and what more or fewer
shapes would waste.
"""

from typing import Any

from ..planning import PLAIN, waste_by_shapes, waste_of
from ._survey import Survey

_COUNTS = (1, 2, 4, 8, 16, 32)  # numbers of shapes to compare
_LISTED = 16  # shapes


def as_data(survey: Survey) -> dict[str, Any]:
    """Return a plan's shapes and their waste as JSON data, which is empty if it has none."""
    problem = survey.plan.problem
    if problem.shapes is None:
        return {}
    data = {"fixed_shapes": problem.shapes.listed(), "waste": waste_of(problem, survey.ours)}
    if not problem.options.padded:
        return data
    # Entry n - 1 is for n shapes. The list ends early if more shapes could not help.
    wastes = waste_by_shapes(problem, _COUNTS[-1])
    return {**data, "waste_by_shapes": {n: wastes[min(n, len(wastes)) - 1] for n in _COUNTS}}


def as_lines(survey: Survey) -> list[str]:
    """Return the lines of text on a plan's shapes and their waste, or none if it has no shapes."""
    if not (data := as_data(survey)):
        return []
    shapes = [_shape_in_words(shape) for shape in data["fixed_shapes"]]
    if len(shapes) > _LISTED:
        shapes = [*shapes[:_LISTED], "..."]
    wastes = [
        f"{share:.1%}" if name == PLAIN else f"{share:.1%} of {name}"
        for name, share in data["waste"].items()
    ]
    lines = [f"Shapes: {'; '.join(shapes)}", f"Waste: {', '.join(wastes)}"]
    if by_count := data.get("waste_by_shapes"):
        figures = (f"{count}: {share:.1%}" for count, share in by_count.items())
        lines.append(f"Least waste by number of shapes: {', '.join(figures)}")
    return lines


def _shape_in_words(shape: Any) -> str:
    """Return a shape as text, such as "8 × 512" or "64 atoms, 2,048 edges"."""
    if isinstance(shape, dict):
        return ", ".join(f"{total:,} {name}" for name, total in shape.items())
    rows, width = shape
    return f"{rows:,} × {width:,}"
