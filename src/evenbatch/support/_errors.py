"""`PlanError`, the one error that users meet, and notes on the errors of other code."""


class PlanError(ValueError):
    """Sizes, options or stored state that cannot be used. The message says what to change."""


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error unless it has it, as `add_note` does from Python 3.11 on."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
