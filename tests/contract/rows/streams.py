"""Rows for streams of shards, and for streams under a fixed count."""

from contract.row import Row

TRAINERS = ("loop", "lightning", "accelerate", "trainer")
WAYS = [("shards", "cap"), *((source, "count") for source in ("stream", "parts", "shards"))]

ROWS = [
    *(
        Row(trainer, f"{source} under a {mode}", source=source, mode=mode, elastic=True)
        for trainer in TRAINERS
        for source, mode in WAYS
    ),
    Row("loop", "workers of parts under a count", {"num_workers": 2}, source="parts", mode="count"),
    Row("sft", "a stream under a count", source="stream", mode="count"),
    Row("trainer", "shards of one replica", source="shards", split={"tp": 2}),
]
