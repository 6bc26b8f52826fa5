"""A small Llama on long-tailed lengths, beside the Trainer's and TRL's ways to batch."""

import itertools
from typing import Any

import datasets
import numpy as np
import peers
import torch
import transformers
from common import Ranks, keep_freed_memory, parser_for, print_machine, print_table, sizes_named
from ranks_in_turn import clock_for, timed

from evenbatch import Plan
from evenbatch.integrations.transformers import PackedCollator

RANKS, VOCABULARY = 8, 4096
LONGEST = 1024  # tokens in a sample, and in a packed row
COUNT, SAMPLES = 8, 1920  # in a batch of the Trainer, and in all, for each packed row of a batch
HEAD_WIDTH = 64
PACKING, PACKED = "TRL's packing", "evenbatch, packed"


def dealt(batches: list[Any]) -> Ranks:
    """As Accelerate does: in turn, with the first batches again to complete the last step."""
    whole = batches + batches[: -len(batches) % RANKS]
    return [whole[rank::RANKS] for rank in range(RANKS)]


def packed_by_trl(samples: list[dict[str, Any]], rows: int) -> list[list[int]]:
    numbered = [{"input_ids": [n] * len(s["input_ids"])} for n, s in enumerate(samples)]
    pack = peers.imported("trl.data_utils").pack_dataset
    packed = list(
        pack(datasets.Dataset.from_list(numbered), LONGEST, "bfd").shuffle(0)["input_ids"]
    )
    batches = (packed[start : start + rows] for start in range(0, len(packed), rows))
    return [[*dict.fromkeys(itertools.chain(*batch))] for batch in batches]


def planned(lengths: np.ndarray, **options: Any) -> Ranks:
    plan = Plan(lengths, num_replicas=RANKS, **options)
    return [list(plan.batches(rank=rank)) for rank in range(RANKS)]


def padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}


def llama(flags: Any) -> Any:
    """A model with random weights. On a GPU it is in bfloat16, which the fast kernels need."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=flags.width,
        intermediate_size=flags.width * 8 // 3,
        num_hidden_layers=flags.layers,
        num_attention_heads=flags.width // HEAD_WIDTH,
    )
    precision = torch.float32 if flags.device == "cpu" else torch.bfloat16
    return transformers.LlamaForCausalLM(config).to(flags.device, precision)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1, help=f"the cap, in rows of {LONGEST} tokens")
    parser.add_argument("--repeats", type=int, default=1, help="timings of each batch")
    flags = parser.parse_args()
    if (lengths := sizes_named("km3net_orca", flags.data)) is None:
        return
    torch.set_num_threads(1)
    keep_freed_memory()
    print_machine()
    random = np.random.RandomState(0)
    lengths = np.resize(random.permutation(lengths), SAMPLES * flags.rows).clip(2, LONGEST)
    samples = [{"input_ids": random.randint(1, VOCABULARY, n).tolist()} for n in lengths]
    model, count, cap = llama(flags), COUNT * flags.rows, LONGEST * flags.rows
    methods = {
        f"the Trainer, {count} samples a batch": dealt(
            peers.cut(random.permutation(len(lengths)), count)
        ),
        "`group_by_length`": dealt(peers.length_grouped(lengths, count) or []),
        PACKING: dealt(packed_by_trl(samples, flags.rows)),
        "evenbatch, padded": planned(lengths, max_total=cap, padded=True),
        PACKED: planned(lengths, max_total=LONGEST, rows=flags.rows),
    }

    # Attention over one long row would cost far more than over several short ones.
    pack = PackedCollator(LONGEST) if flags.rows > 1 else PackedCollator()

    def collate(name: str, batch: Any) -> Any:
        some = [samples[index] for index in batch]
        inputs = pack(some) if name in (PACKING, PACKED) else padded(some)
        return {k: v.to(flags.device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    def step(inputs: Any) -> None:
        model.zero_grad()
        model(**inputs | {"use_cache": False}).loss.backward()

    timings = timed(methods, collate, step, clock_for(flags.device), flags.repeats)
    labels = (lengths - 1).sum()
    rows = [
        [name, len(timing.seconds), round(labels / timing.total), f"{timing.waiting:.1%}"]
        for name, timing in timings.items()
    ]
    header = ["batches", "steps", "label tokens a second", "waiting"]
    print_table(f"{len(lengths):,} samples on {RANKS} ranks, {flags.device}", header, rows)


if __name__ == "__main__":
    main()
