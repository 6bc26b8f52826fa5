"""A small Llama on long-tailed lengths, beside the Trainer's and TRL's ways to batch."""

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

RANKS, COUNT, CAP, SAMPLES, VOCABULARY = 8, 8, 1024, 1920, 4096
SHAPE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3}
PACKING, PACKED = "TRL's packing", "evenbatch, packed"


def dealt(batches: list[Any]) -> Ranks:
    """As Accelerate does: in turn, with the first batches again to complete the last step."""
    whole = batches + batches[: -len(batches) % RANKS]
    return [whole[rank::RANKS] for rank in range(RANKS)]


def packed_by_trl(samples: list[dict[str, Any]]) -> list[list[int]]:
    numbered = [{"input_ids": [n] * len(s["input_ids"])} for n, s in enumerate(samples)]
    pack = peers.imported("trl.data_utils").pack_dataset
    rows = pack(datasets.Dataset.from_list(numbered), CAP, "bfd").shuffle(0)["input_ids"]
    return [[*dict.fromkeys(row)] for row in rows]


def planned(lengths: np.ndarray, **options: Any) -> Ranks:
    plan = Plan(lengths, max_total=CAP, num_replicas=RANKS, **options)
    return [list(plan.batches(rank=rank)) for rank in range(RANKS)]


def padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    if (lengths := sizes_named("km3net_orca", flags.data)) is None:
        return
    torch.set_num_threads(1)
    keep_freed_memory()
    print_machine()
    random = np.random.RandomState(0)
    lengths = random.permutation(lengths)[:SAMPLES].clip(2, CAP)
    samples = [{"input_ids": random.randint(1, VOCABULARY, n).tolist()} for n in lengths]
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=3, **SHAPE)
    model = transformers.LlamaForCausalLM(config).to(flags.device)
    methods = {
        f"the Trainer, {COUNT} samples a batch": dealt(
            peers.cut(random.permutation(SAMPLES), COUNT)
        ),
        "`group_by_length`": dealt(peers.length_grouped(lengths, COUNT) or []),
        PACKING: dealt(packed_by_trl(samples)),
        "evenbatch, padded": planned(lengths, padded=True),
        PACKED: planned(lengths),
    }

    def collate(name: str, batch: Any) -> Any:
        some = [samples[index] for index in batch]
        inputs = PackedCollator()(some) if name in (PACKING, PACKED) else padded(some)
        return {k: v.to(flags.device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    def step(inputs: Any) -> None:
        model.zero_grad()
        model(**inputs | {"use_cache": False}).loss.backward()

    timings, labels = timed(methods, collate, step, clock_for(flags.device)), (lengths - 1).sum()
    rows = [
        [name, len(timing.seconds), round(labels / timing.total), f"{timing.waiting:.1%}"]
        for name, timing in timings.items()
    ]
    header = ["batches", "steps", "label tokens a second", "waiting"]
    print_table(f"{SAMPLES:,} samples on {RANKS} ranks, {flags.device}", header, rows)


if __name__ == "__main__":
    main()
