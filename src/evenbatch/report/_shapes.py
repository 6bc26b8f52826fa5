"""What a plan's fixed shapes are, what they waste, and what other numbers of them would."""

from typing import Any

from ..planning import PLAIN, waste_by_shapes, waste_of
from ._survey import Survey

_COUNTS = (1, 2, 4, 8, 16, 32)
_LISTED = 16


def as_data(survey: Survey) -> dict[str, Any]:
    """Empty for a plan without `shapes`."""
    problem = survey.plan.problem
    if problem.shapes is None:
        return {}
    data = {"fixed_shapes": problem.shapes.listed(), "waste": waste_of(problem, survey.ours)}
    if not problem.options.padded:
        return data
    wastes = waste_by_shapes(problem, _COUNTS[-1])
    return data | {"waste_by_shapes": {n: wastes[min(n, len(wastes)) - 1] for n in _COUNTS}}


def as_lines(survey: Survey) -> list[str]:
    if not (data := as_data(survey)):
        return []
    shapes = [
        ", ".join(f"{total:,} {name}" for name, total in shape.items())
        if isinstance(shape, dict)
        else "{:,} × {:,}".format(*shape)
        for shape in data["fixed_shapes"]
    ]
    wastes = (
        f"{share:.1%}" + f" of {name}" * (name != PLAIN) for name, share in data["waste"].items()
    )
    lines = [
        f"Shapes: {'; '.join(shapes[:_LISTED])}{'; ...' * (len(shapes) > _LISTED)}",
        f"Waste: {', '.join(wastes)}",
    ]
    if by_count := data.get("waste_by_shapes"):
        figures = (f"{count}: {share:.1%}" for count, share in by_count.items())
        lines.append(f"Least waste by number of shapes: {', '.join(figures)}")
    return lines
