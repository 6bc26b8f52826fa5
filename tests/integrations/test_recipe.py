"""`global_batch_size` under a cap trains as one process does with that batch size."""

import pytest
import toy
import transformers
from ranks import recipe

from evenbatch import PlanError

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("recipe")]


@pytest.mark.skipif(not hasattr(transformers.Trainer, "_run_epoch"), reason="it would be refused")
@pytest.mark.parametrize("lengths", [{}, {"max_steps": 30}])
def test_the_trainer_goes_on_under_a_lower_cap_and_then_again(tmp_path, lengths):
    """Each epoch then has more steps than the Trainer's count would suggest."""
    seen = {}

    def train(cap, checkpoint=None):
        trainer = recipe.new_trainer(tmp_path, {"max_total": cap}, num_train_epochs=3, **lengths)

        def note(model, _, batch):
            if model.training:
                seen[trainer.state.global_step] = (
                    trainer.batch_sampler.epoch,
                    batch["index"].tolist(),
                )

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        assert trainer.state.global_step == trainer.state.max_steps == len(seen)

    train(200)
    train(120, 7)
    train(120, 14)
    epochs = [[i for e, batch in seen.values() if e == epoch for i in batch] for epoch in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(48))] * 3


def test_the_trainer_reports_true_samples_a_second_and_what_it_overrides(tmp_path, caplog):
    metrics = (
        recipe.new_trainer(tmp_path, max_steps=7, per_device_train_batch_size=99).train().metrics
    )
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(68, 1e-3)
    assert "per_device_train_batch_size has no effect" in caplog.text


def test_a_fixed_accumulation_or_a_plain_loader_is_refused(tmp_path):
    import lightning

    with pytest.raises(PlanError, match="Leave gradient_accumulation_steps at 1"):
        recipe.new_trainer(tmp_path, gradient_accumulation_steps=2).train()

    class Module(lightning.LightningModule, toy.Model):
        def training_step(self, batch):
            raise AssertionError

        def configure_optimizers(self):
            return recipe.optimised(self)[0]

    quiet = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    with pytest.raises(PlanError, match="WeightedLoader"):
        lightning.Trainer(**quiet).fit(Module(), recipe.new_loader())
