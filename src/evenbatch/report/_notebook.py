"""The report as a notebook's view of a `Plan`."""

import importlib.util

from ..planning import Plan, view_of
from ._html import as_fragment
from ._survey import Survey


def notebook_view(plan: Plan) -> str:
    """Return the HTML that a notebook shows for a plan: its report, if matplotlib is there."""
    if importlib.util.find_spec("matplotlib") is None:
        summary = repr(plan)[1:-1]  # without the angle brackets, which would make it a tag
        return f"<p>{summary}. For the report: <code>pip install matplotlib</code></p>"
    return as_fragment(Survey(view_of(plan), 0), "Plan")
