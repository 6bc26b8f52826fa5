"""Shards of a small dataset in several formats, and a run on them that is killed and restarted."""

import itertools
import json

import launch
import streams
import torch

COUNT, SHARD_ENDS = 240, (0, 90, 130, 200, 240)


def shards():
    rows = [{"input_ids": [n] + [n % 50] * length} for n, length in streams.samples(COUNT)]
    return enumerate(rows[start:end] for start, end in itertools.pairwise(SHARD_ENDS))


def write(kind, folder):
    if kind in ("lhotse", "shar"):
        import lhotse

        rows = [row for _, shard in shards() for row in shard]
        cuts = [
            lhotse.MonoCut(str(n), 0, len(row["input_ids"]) / 10, 0, custom=row)
            for n, row in enumerate(rows)
        ]
        if kind == "shar":
            return lhotse.CutSet.from_cuts(cuts).to_shar(folder, {}, shard_size=35)
        return lhotse.CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    if kind == "mosaic":
        import streaming

        columns = {"input_ids": "json"}
        with streaming.MDSWriter(out=str(folder / kind), columns=columns, size_limit=900) as writer:
            return [writer.write(row) for _, shard in shards() for row in shard]
    if kind == "litdata":
        import litdata.streaming

        cache = litdata.streaming.Cache(str(folder / kind), chunk_size=20)
        for number, row in enumerate(row for _, shard in shards() for row in shard):
            cache[number] = {"input_ids": torch.tensor(row["input_ids"])}
        return cache.done(), cache.merge()
    for number, rows in shards():
        if kind == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(rows), folder / f"{number}.parquet", 25
            )
            continue
        import webdataset

        with webdataset.TarWriter(str(folder / f"{number}.tar")) as shard:
            for row in rows:
                shard.write({"__key__": str(row["input_ids"][0]), "json": row})


def notes(run):
    return [[*map(json.loads, (run / f"{rank}.jsonl").read_text().splitlines())] for rank in (0, 1)]


def check_kill_and_restart(kind, loop, folder):
    """Killed twice, a run has the batches and ends with the weights of one that is not."""
    write(kind, folder)
    whole, cut = folder / "whole", folder / "cut"
    for run, fatal in ((whole, -1), (cut, 7), (cut, 11), (cut, -1)):
        run.mkdir(exist_ok=True)
        done = launch.torchrun(
            "tests/ranks/real_streams.py", kind, loop, folder, run, fatal, check=fatal < 0
        )
        assert (fatal > 0) == ("SIGKILL" in done.stderr), done.stderr[-4000:]
    assert notes(cut) == notes(whole)
    torch.testing.assert_close(torch.load(cut / "0.pt"), torch.load(whole / "0.pt"))
    first = [
        n
        for own in notes(whole)
        for epoch, _, filler, some in own
        if not (epoch or filler)
        for n in some
    ]
    assert sorted(first) == [*range(COUNT)]
    assert notes(whole)[0][-1][0] > 0  # it has reached the second epoch


def check_restarts_on_other_ranks(kind, loop, folder):
    """Killed on two ranks and then on one, a run on three finishes the epoch with each sample."""
    write(kind, folder)
    (run := folder / "run").mkdir()
    for ranks, fatal in ((2, 2), (1, 4), (3, -1)):
        arguments = f"{kind} shards", loop, folder, run, fatal
        done = launch.torchrun(
            "tests/ranks/real_streams.py", *arguments, ranks=ranks, check=fatal < 0
        )
        assert (fatal > 0) == ("SIGKILL" in done.stderr), done.stderr[-4000:]
    lines = [json.loads(line) for path in run.glob("*.jsonl") for line in path.open()]
    for number in (0, 1):
        seen = [
            n for epoch, _, filler, some in lines if epoch == number and not filler for n in some
        ]
        assert sorted(seen) == [*range(COUNT)]
    assert (run / "2.jsonl").read_text().startswith("[0, 4, ")
