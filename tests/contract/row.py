"""What is tried, and one run of it."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Row:
    """A trainer under some settings.

    Attributes:
        settings: the trainer's own, by its own names. The stock trainer gets them too.
        ours: options of evenbatch, over the adapter's.
        twist: the name of a function of the adapter, for what no setting can say.
        source: "plan"; "stream", which every rank reads; "parts", a stream for each rank; or
            "shards".
        mode: "cap", or "count" for a fixed count under a cap.
        elastic: besides its restart under the same options, it restarts under a lower cap and on
            another number of ranks.
        no_restart: why a restart has no meaning under these settings.
        epochs: how many whole epochs are trained, or None if the settings cut epochs short.
        refused: the run must stop before its first step, with a message that matches this.
        warns: a warning that matches this must be given, and no other.
        without: promises that have no meaning under these settings.
        covers: settings of the trainer that the twist or the adapter sets.
        split: how the model is split: the ranks of "fsdp", "tp", "cp", "sp" and "pp"; or the stage
            of DeepSpeed's "zero", with or without "offload".
        on_second_device: it runs on the device of `tests/second_device.py`.
        stand_ins: names of functions of `hardware.py`, for what only happens on GPUs.
    """

    trainer: str
    name: str
    settings: dict = dataclasses.field(default_factory=dict)
    ours: dict = dataclasses.field(default_factory=dict)
    twist: str | None = None
    model: str = "llama"
    ranks: int = 2
    source: str = "plan"
    mode: str = "cap"
    elastic: bool = False
    no_restart: str | None = None
    epochs: int | None = 2
    refused: str | None = None
    warns: str | None = None
    without: tuple = ()
    covers: tuple = ()
    split: dict = dataclasses.field(default_factory=dict)
    on_second_device: bool = False
    stand_ins: tuple = ()

    def __post_init__(self):
        assert "restart" not in self.without, "say why in no_restart"

    @property
    def restarts(self):
        return not (self.refused or self.no_restart)

    @property
    def is_basic(self):
        """Whether it is one of the few that `scripts/test` runs, and that are killed for real."""
        return self.ranks == 2 and self.name.startswith(("plan, ", "stream, ", "parts, "))

    @property
    def shuts_down(self):
        """Whether its ranks end through Python's own shutdown, which is too slow for every row."""
        return self.ranks == 2 and self.elastic and (self.is_basic or bool(self.split))

    @property
    def sharing(self):
        """How many neighbouring ranks get the same batches."""
        return self.split.get("tp", 1) * self.split.get("cp", 1)

    @property
    def id(self):
        return f"{self.trainer}: {self.name}"


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a row's command.

    Attributes:
        folder: for its checkpoints and outputs.
        share: of the usual cap.
        resumes: it goes on from the latest checkpoint in `folder`.
        kill_after: its processes are killed after so many steps.
        keeps_copies: after each step, `folder` is copied as a kill would leave it.
        shuts_down: its processes end through Python's own shutdown, which a fork usually skips.
        momentum: of the optimiser, which is SGD: Adam would hide a wrong scale of the gradient.
        replay: for the stock trainer: the ids in each step of each epoch.
        sabotage: the name of a function of `sabotage.py`, which breaks the product.
    """

    row: Row
    folder: Path
    ranks: int
    share: float = 1
    resumes: bool = False
    kill_after: int | None = None
    replay: list | None = None
    sabotage: str | None = None
    keeps_copies: bool = False
    shuts_down: bool = False
    momentum: float = 0.25

    @property
    def is_stock(self):
        return self.replay is not None

    @property
    def steps(self):
        """Those of `replay`, through all epochs."""
        return [step for epoch in self.replay for step in epoch]


COUNT = 8
"""The samples in a step of the mode "count"."""


def basic_rows(trainer, sources=("plan",), **others):
    """One and two ranks, in each mode and from each source, all of them elastic."""
    return [
        Row(
            trainer,
            f"{source}, {mode}, {ranks} rank{'s' * (ranks > 1)}",
            **{"source": source, "mode": mode, "ranks": ranks, "elastic": True, **others},
        )
        for source in sources
        for mode in ("cap", "count")
        for ranks in (1, 2)
        if (source, ranks) != ("parts", 1) and (source == "plan" or mode == "cap")
    ]
