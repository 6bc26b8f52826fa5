"""Constants that affect only speed and memory. Any positive value gives the same batches."""

BLOCK = 1 << 16
"""Elements that stay in the processor's cache between two passes."""
RUN_SAMPLES = 1 << 14
"""About as many samples are put into batches in one go."""
PART_SAMPLES = 1 << 8
"""A group or source makes batches for at least about this many samples at once."""
PART_RUN_STEPS = 64
"""Among many groups or sources, a run has this many steps, though each makes only one of them."""
KEPT_SAMPLES = 1 << 22
"""Up to this many samples, an epoch's steps are cut under a cap only once, and kept."""
MAPPED = 1 << 24
"""Fewer sizes than this are copied, so that rewriting their file can do no harm."""
THREADED_SAMPLES, MAX_THREADS = 1 << 19, 4
"""From this many samples on, a plan is made on up to this many threads."""
AHEAD_SAMPLES = 1 << 19
"""The threads make the batches of a fixed count for about this many samples at once."""
AHEAD_RUNS = 16
"""Under a cap or with chunks, they make up to this many runs of steps at once."""
