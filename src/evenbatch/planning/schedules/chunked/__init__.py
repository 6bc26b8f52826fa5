"""The schedules that keep each batch to the files in memory. `_readers.py` has what they share."""
