"""The report as a notebook's view of a `Plan`."""

import importlib.util

from ..planning._plan import Plan


def notebook_view(plan: Plan) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        return f"<p>{repr(plan)[1:-1]}. For the report: <code>pip install matplotlib</code></p>"
    from ._html import as_fragment
    from ._survey import Survey

    return as_fragment(Survey(plan, 0), "Plan")
