"""What an epoch of a plan looks like, as text, as JSON data and as a page with charts.

A `Survey` measures the plan beside the random batches of `_baseline`. `_text` and `_html` present
it, for the command line and for notebooks. The page also has `_charts`, and `_sweep`'s figures for
other settings. The watch's report uses the same page and charts.
"""

from . import _charts as charts
from . import _html as html
from . import _text as text
from ._notebook import notebook_view
from ._survey import Survey

__all__ = ["Survey", "charts", "html", "notebook_view", "text"]
