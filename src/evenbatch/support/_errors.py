"""The one error that users meet."""


class PlanError(ValueError):
    """Sizes, options or stored state that cannot be used. The message says what to change."""
