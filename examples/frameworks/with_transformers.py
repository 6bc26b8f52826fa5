"""The Hugging Face Trainer, with accumulation."""

import toy
from transformers import TrainingArguments

from evenbatch.integrations.transformers import EvenBatchTrainer

run = toy.Run()
arguments = TrainingArguments(
    output_dir=str(run.folder),
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=toy.EPOCHS,
    gradient_accumulation_steps=2,
    optim="sgd",
    learning_rate=toy.RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_steps=toy.SAVE_EVERY,
    dataloader_num_workers=2,
    remove_unused_columns=False,
    disable_tqdm=True,
    report_to=[],
)
model = toy.Model()
trainer = EvenBatchTrainer(
    model,
    arguments,
    data_collator=toy.collate,
    train_dataset=toy.Sequences(),
    batching={"max_total": toy.CAP, "padded": False},  # the toy's collator does not pad
    loss_unit="samples",  # what the model's own loss is a mean over
)


def note(model, _, batch):
    if model.training:  # the trainer also tries the loss out before the first step
        run.note(trainer.state.global_step, trainer.batch_sampler.epoch, batch["index"])


model.register_forward_pre_hook(note, with_kwargs=True)
trainer.train(resume_from_checkpoint=any(run.folder.glob("checkpoint-*")))
run.finish(model.state_dict())
