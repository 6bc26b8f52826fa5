"""Kaldi's lists of utterances: `utt2num_frames`, and `utt2dur` in seconds."""

from pathlib import Path
from typing import Any

from ...planning import MAX_SIZE
from ...support import PlanError
from .._columns import FRAMES, frames
from .._format import Format, Note, Query, Reading, Span
from .._text import BLANK, lines


class Kaldi(Format):
    """A file with an utterance's id and its length on each line."""

    name = "kaldi"
    suffixes = ("utt2dur", "utt2num_frames")

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return each utterance's frames. Durations in seconds become 10 ms frames."""
        is_in_seconds = "utt2dur" in path.name.lower()
        values = []
        for number, line in enumerate(lines(path), 1):
            words = line.strip(BLANK).split()
            if not words:
                continue
            try:
                _, text = words
                value = float(text) if is_in_seconds else int(text)
            except ValueError:
                value = -1  # which is refused below
            if not 0 <= value < MAX_SIZE:
                raise PlanError(
                    f"{path}, line {number:,}: expected an utterance and its "
                    f"{'seconds' if is_in_seconds else 'frames'}, but found {line.strip()[:60]!r}. "
                    "Correct it."
                )
            values.append(value)
        if is_in_seconds:
            return Reading(frames(values), Note(unit=FRAMES))
        return Reading(values, Note(unit="frames"))
