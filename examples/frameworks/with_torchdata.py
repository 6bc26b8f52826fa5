"""torchdata's StatefulDataLoader, which saves the sampler's state with its own."""

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch

run = toy.Run()
dist.init_process_group("gloo")
dataset, model, first_epoch, step = toy.Sequences(), toy.Model(), 0, 0
sampler = evenbatch.DistributedBatchSampler(dataset, max_total=toy.CAP)
loader = StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=toy.collate, num_workers=2)
if run.checkpoint.exists():
    saved = torch.load(run.checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    first_epoch, step = saved["epoch"], saved["step"]

parallel = DistributedDataParallel(model)
optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
for epoch in range(first_epoch, toy.EPOCHS):
    sampler.set_epoch(epoch)
    for batch, info in evenbatch.WeightedLoader(loader, over="step"):
        run.note(step, epoch, batch["index"])
        optimiser.zero_grad()
        (info.weight * parallel(**batch)["loss"]).backward()
        optimiser.step()
        step += 1
        if step % toy.SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "epoch": epoch, "step": step}
            run.save({**state, "loader": loader.state_dict()})
run.finish(model.state_dict())
dist.destroy_process_group()
