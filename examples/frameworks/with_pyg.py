"""PyTorch Geometric's DataLoader, on an in-memory dataset that knows its nodes."""

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.utils import scatter

import evenbatch

run = toy.Run()
dist.init_process_group("gloo")
sequences, dataset, model, step = toy.Sequences(), InMemoryDataset(), toy.Model(), 0
graphs = [Data(x=sequences[i]["values"], number=i) for i in range(len(sequences))]
dataset.data, dataset.slices = dataset.collate(graphs)

sampler = evenbatch.DistributedBatchSampler(dataset, max_total=toy.CAP)
loader = DataLoader(dataset, batch_sampler=sampler, num_workers=2)
loader = evenbatch.WeightedLoader(loader, over="step")
if run.checkpoint.exists():
    saved = torch.load(run.checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    step = saved["step"]

parallel = DistributedDataParallel(model)
optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
for epoch in range(loader.epoch, toy.EPOCHS):
    loader.set_epoch(epoch)
    for batch, info in loader:
        run.note(step, epoch, batch.number)
        pooled = [scatter(batch.x, batch.batch, reduce=how) for how in ("mean", "max")]
        optimiser.zero_grad()
        (info.weight * parallel(torch.stack(pooled, 1), batch.number)["loss"]).backward()
        optimiser.step()
        step += 1
        if step % toy.SAVE_EVERY == 0:
            run.save({"model": model.state_dict(), "loader": loader.state_dict(), "step": step})
run.finish(model.state_dict())
dist.destroy_process_group()
