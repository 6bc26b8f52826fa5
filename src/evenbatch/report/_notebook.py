"""The report as a notebook's view of a `Plan`."""

import importlib.util

from ..planning import Plan, view_of
from ._html import as_fragment
from ._survey import Survey


def notebook_view(plan: Plan) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        return f"<p>{repr(plan)[1:-1]}. For the report: <code>pip install matplotlib</code></p>"
    return as_fragment(Survey(view_of(plan), 0), "Plan")
