"""What an epoch looks like, as text, as JSON data and as a page with charts."""

from . import _charts as charts
from . import _html as html
from . import _text as text
from ._notebook import notebook_view
from ._survey import Survey

__all__ = ["Survey", "charts", "html", "notebook_view", "text"]
