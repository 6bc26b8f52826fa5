"""Plain DDP, or FSDP with `--fsdp`. It can resume on another number of ranks."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import evenbatch

run = toy.Run()
dist.init_process_group("gloo")
dataset, model, step = toy.Sequences(), toy.Model(), 0
sampler = evenbatch.DistributedBatchSampler(dataset, max_total=toy.CAP)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=toy.collate, num_workers=2)
if run.checkpoint.exists():
    saved = torch.load(run.checkpoint)
    model.load_state_dict(saved["model"])
    sampler.load_state_dict(saved["sampler"])
    step = saved["step"]
sampler.check_ranks()

if run.arguments.fsdp:
    model = fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = DistributedDataParallel(model)
optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
whole = StateDictOptions(full_state_dict=True)

for epoch in range(sampler.epoch, toy.EPOCHS):
    sampler.set_epoch(epoch)
    weighted = zip(loader, sampler.loss_weights(over="step"), strict=True)
    for steps_done, (batch, weight) in enumerate(weighted, sampler.start_step + 1):
        run.note(step, epoch, batch["index"] if weight else batch["index"][:0])
        optimiser.zero_grad()
        (weight * model(**batch)["loss"]).backward()
        optimiser.step()
        step += 1
        if step % toy.SAVE_EVERY == 0:
            state = {"model": get_model_state_dict(model, options=whole), "step": step}
            run.save({**state, "sampler": sampler.state_dict(steps_done)})
run.finish(get_model_state_dict(model, options=whole))
dist.destroy_process_group()
