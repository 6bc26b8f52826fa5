"""Ray Train. Start it with `python with_ray.py`: Ray launches the ranks."""

from pathlib import Path

import ray.train
import ray.train.torch
import torch
import toy
from torch.utils.data import DataLoader

import evenbatch


def train(config: dict) -> None:
    run, dataset, model, step = config["run"], toy.Sequences(), toy.Model(), 0
    sampler = evenbatch.DistributedBatchSampler(dataset, max_total=toy.CAP)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=toy.collate)
    loader = ray.train.torch.prepare_data_loader(loader, add_dist_sampler=False)
    loader = evenbatch.WeightedLoader(loader, over="step")
    if run.checkpoint.exists():
        saved = torch.load(run.checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    parallel = ray.train.torch.prepare_model(model)
    optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
    for epoch in range(loader.epoch, toy.EPOCHS):
        loader.set_epoch(epoch)
        for batch, info in loader:
            run.note(step, epoch, batch["index"])
            optimiser.zero_grad()
            (info.weight * parallel(**batch)["loss"]).backward()
            optimiser.step()
            step += 1
            if step % toy.SAVE_EVERY == 0:
                run.save({"model": model.state_dict(), "loader": loader.state_dict(), "step": step})
    run.finish(model.state_dict())


if __name__ == "__main__":
    run = toy.Run()
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).absolute().parent)}})
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"run": run},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(run.folder / "ray")),
    ).fit()
