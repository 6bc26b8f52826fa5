"""Train on a real streamed dataset, with two workers on each rank.

Arguments: the kind of source, the loop, the data's folder, the run's folder, and the step after
which to die. A run goes on from the last checkpoint in its folder, and notes each batch there.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from evenbatch import Stream, WeightedLoader

KIND, LOOP, DATA, RUN, FATAL = (
    *sys.argv[1:3],
    Path(sys.argv[3]),
    Path(sys.argv[4]),
    int(sys.argv[5]),
)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
EPOCHS, ACCUMULATED, TRAINER_STEPS = 2, 2, 30
OPTIONS = {"max_total": 120, "buffer": 16, "lookahead": 12, "sharded": KIND != "lhotse"}


BY_SHARD = KIND.endswith(" shards")
if BY_SHARD:
    KIND = KIND.split()[0]
    files = sorted(DATA.glob("cuts.*.jsonl.gz" if KIND == "shar" else f"*.{KIND}"))
    OPTIONS |= {"shards": {str(file): file.stat().st_size for file in files}, "sharded": None}
    OPTIONS["max_total"] -= 10 * RANKS  # so that each restart has another cap too


def open_shard(path):
    if KIND == "parquet":
        import pyarrow.parquet

        groups = pyarrow.parquet.ParquetFile(path).iter_batches()
        return (row for group in groups for row in group.to_pylist())
    if KIND == "tar":
        import webdataset

        shard = webdataset.WebDataset(path, shardshuffle=False, nodesplitter=None)
        return shard.decode().map(lambda sample: sample["json"])
    import lhotse

    return ({"input_ids": cut.input_ids} for cut in lhotse.CutSet.from_shar({"cuts": [path]}))


def source():
    if BY_SHARD:
        return open_shard
    if KIND == "parquet":
        import datasets.distributed

        files = sorted(map(str, DATA.glob("*.parquet")))
        rows = datasets.load_dataset("parquet", data_files=files, streaming=True, cache_dir=RUN)
        return datasets.distributed.split_dataset_by_node(rows["train"], RANK, RANKS)
    if KIND == "tar":
        import webdataset

        files = sorted(map(str, DATA.glob("*.tar")))
        how = {"shardshuffle": False, "nodesplitter": webdataset.split_by_node}
        return webdataset.WebDataset(files, **how).decode().map(lambda sample: sample["json"])
    if KIND == "litdata":
        import litdata

        return litdata.StreamingDataset(str(DATA / KIND), shuffle=True, drop_last=False)
    if KIND == "mosaic":
        import streaming

        streaming.base.util.clean_stale_shared_memory()  # of a run that was killed
        return streaming.StreamingDataset(local=str(DATA / KIND), shuffle=True, batch_size=1)
    import lhotse

    return lhotse.CutSet.from_file(DATA / "cuts.jsonl.gz")


def tokens(sample):
    return sample.custom["input_ids"] if KIND == "lhotse" else sample["input_ids"]


def collate(samples):
    """A sample's first token is its number."""
    rows = [torch.as_tensor(tokens(sample)) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(0), "attention_mask": ids >= 0, "labels": ids}


def note(batch, is_filler, epoch, step):
    with (RUN / f"{RANK}.jsonl").open("a") as file:
        print(json.dumps([epoch, step, is_filler, batch["input_ids"][:, 0].tolist()]), file=file)


def die_at(step):
    if step == FATAL:
        if dist.is_initialized():
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def loader():
    stream = Stream(
        source(), measure=lambda s: len(tokens(s)), accumulation_steps=ACCUMULATED, **OPTIONS
    )
    return WeightedLoader(DataLoader(stream, batch_size=None, collate_fn=collate, num_workers=2))


def loss_of(model, batch, info):
    return info.weight * (model(batch["input_ids"][:, :1] / 100) - 1).square().mean()


def plain():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimiser, batches, steps = torch.optim.SGD(model.parameters(), 0.01), loader(), 0
    if (path := RUN / "last.pt").exists():
        weights, position, steps = torch.load(path)
        model.load_state_dict(weights), batches.load_state_dict(position)
    for epoch in range(batches.epoch, EPOCHS):
        batches.set_epoch(epoch)
        for batch, info in batches:
            note(batch, info.filler, info.epoch, info.step)
            loss_of(model, batch, info).backward()
            if info.ends_step:
                optimiser.step(), optimiser.zero_grad()
                steps += 1
                if RANK == 0:
                    torch.save([model.state_dict(), batches.state_dict(), steps], path)
                die_at(steps)
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return loader()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def training_step(self, pair, _):
            die_at(self.global_step)
            note(pair[0], pair[1].filler, pair[1].epoch, pair[1].step)
            return ACCUMULATED * loss_of(self.model, *pair)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        RUN, "last", every_n_train_steps=1, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    how = {"accelerator": "cpu", "devices": RANKS, "accumulate_grad_batches": ACCUMULATED}
    trainer, path = (
        lightning.Trainer(max_epochs=EPOCHS, callbacks=[saver], **quiet, **how),
        RUN / "last.ckpt",
    )
    trainer.fit(module := Module(), ckpt_path=path if path.exists() else None)
    return module


def trainer():
    import heads
    import tiny_models
    import transformers

    from evenbatch.integrations.transformers import EvenBatchTrainer
    from evenbatch.integrations.transformers._steps import Steps

    counted = Steps._counted

    def noting(steps, batch, info):
        die_at(run.state.global_step)
        note(batch, info.filler, info.epoch, info.step)
        return counted(steps, batch, info)

    Steps._counted = noting
    how = {"max_steps": TRAINER_STEPS, "gradient_accumulation_steps": ACCUMULATED}
    how |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    arguments = heads.arguments(RUN, dataloader_num_workers=2, learning_rate=0.01, **how)
    model = tiny_models.causal("gpt2", vocab_size=400)
    batching = (
        OPTIONS
        | {"padded": True}
        | ({"measure": lambda s: len(tokens(s))} if KIND == "lhotse" else {})
    )
    run = EvenBatchTrainer(model, arguments, collate, source(), batching=batching)
    run.train(transformers.trainer_utils.get_last_checkpoint(RUN))
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    trained = {"plain": plain, "lightning": lightning, "trainer": trainer}[LOOP]()
    torch.save([parameter.detach() for parameter in trained.parameters()], RUN / f"{RANK}.pt")
