"""A run that is stopped again and again, each time from the checkpoint of the run before."""

import contextlib

import lightning
import pytest
import torch
from oracle import heavy_tailed
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, Stream, WeightedLoader
from evenbatch.integrations.lightning import ElasticResume

pytestmark = pytest.mark.frameworks

SIZES, EPOCHS, ACCUMULATED = heavy_tailed(40, top=60) + 1, 3, 2
OPTIONS = {"max_total": int(SIZES.sum()) // 6 + 60, "accumulation_steps": ACCUMULATED}


def planned():
    return DataLoader(range(len(SIZES)), batch_sampler=DistributedBatchSampler(SIZES, **OPTIONS))


def streamed():
    stream = Stream(range(len(SIZES)), measure=SIZES.__getitem__, buffer=12, **OPTIONS)
    return DataLoader(stream, batch_size=None, collate_fn=torch.tensor)


class Stopped(Exception):
    pass


class Module(lightning.LightningModule):
    def __init__(self, seen, path=None, every=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.path, self.left = seen, path, every and every * ACCUMULATED

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def training_step(self, pair, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, pair[0].tolist()))
        return self.weight.square()

    def on_train_batch_end(self, *_):
        if self.left:
            self.left -= 1
            if not self.left:
                self.trainer.save_checkpoint(self.path)
                raise Stopped


def fit(module, loader, callbacks=(), checkpoint=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"accelerator": "cpu", "enable_checkpointing": False, "callbacks": [*callbacks]}
    trainer = lightning.Trainer(max_epochs=EPOCHS, accumulate_grad_batches=ACCUMULATED, **quiet)
    trainer.fit(module, WeightedLoader(loader()), ckpt_path=checkpoint)


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize(
    ("loader", "callbacks"), [(planned, []), (planned, [ElasticResume()]), (streamed, [])]
)
def test_restarts_in_a_row_also_from_an_epochs_last_batch(
    loader, callbacks, every, tmp_path, recwarn
):
    whole, seen, path = [], [], tmp_path / "last.ckpt"
    fit(Module(whole), loader)
    for _ in whole:
        with contextlib.suppress(Stopped):
            fit(Module(seen, path, every), loader, callbacks, path if seen else None)
            break
    assert [(epoch, batch) for epoch, _, batch in seen] == [(e, batch) for e, _, batch in whole]
    miscounts = not hasattr(lightning.Trainer(logger=False).fit_loop, "restarted_mid_epoch")
    assert miscounts or seen == whole
    assert miscounts == any("one batch short" in str(warning.message) for warning in recwarn)
    assert not any("Lightning starts" in str(warning.message) for warning in recwarn)


def test_a_checkpoint_that_passes_for_the_end_of_an_epoch_is_warned_of(tmp_path):
    """Such are those of a run that evenbatch 0.1 resumed from an epoch's last batch."""
    path = tmp_path / "last.ckpt"
    with pytest.raises(Stopped):
        fit(Module([], path, every=4), planned)
    checkpoint = torch.load(path, weights_only=False)
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts["ready"] = counts["started"] = counts["processed"]
    torch.save(checkpoint, path)
    with pytest.warns(UserWarning, match="starts epoch 1 again, .* step 1,"):
        fit(Module([]), planned, checkpoint=path)
