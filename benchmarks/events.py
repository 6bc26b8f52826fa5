"""GraphNeT's own samplers beside the drop-ins, on km3net_orca lengths in chunks."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import peers
import torch
from common import padding, parser_for, print_table, sizes_named

from evenbatch.integrations import graphnet

CHUNKS, EVENTS_IN_CHUNK, BATCH = 50, 5000, 128


class Events:
    def __init__(self, pulses: np.ndarray) -> None:
        self.pulses, self.chunk_sizes = pulses, [EVENTS_IN_CHUNK] * CHUNKS

    def __len__(self) -> int:
        return len(self.pulses)

    def __getitem__(self, index: int) -> Any:
        return SimpleNamespace(num_nodes=self.pulses[index])

    def data_sizes(self, indices: Any) -> np.ndarray:
        return self.pulses[indices]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--graphnet", type=Path, help="a checkout of graphnet-team/graphnet")
    flags = parser.parse_args()
    if (lengths := sizes_named("km3net_orca", flags.data)) is None:
        return
    events = Events(np.random.RandomState(0).choice(lengths, CHUNKS * EVENTS_IN_CHUNK))
    methods = {
        "evenbatch": (graphnet, {}),
        "evenbatch, `algorithm=1`": (graphnet, {"algorithm": 1}),
    }
    if flags.graphnet:
        methods = {"GraphNeT": (peers.graphnet(flags.graphnet), {})} | methods
    else:
        print("(skipping GraphNeT: no --graphnet)")
    rows = []
    for name, (module, options) in methods.items():
        order = module.RandomChunkSampler(events, generator=torch.Generator().manual_seed(0))
        sampler = module.LenMatchBatchSampler(
            order, BATCH, multiprocessing_context="fork", **options
        )
        batches = list(sampler)
        seen = np.concatenate(batches)
        kept = len(np.unique(seen))
        rows.append([name, padding(batches, events.pulses), len(events) - kept, len(seen) - kept])
    title = f"{len(events):,} events in {CHUNKS} chunks, batch {BATCH}"
    print_table(title, ["sampler", "padding", "events lost", "events repeated"], rows)


if __name__ == "__main__":
    main()
