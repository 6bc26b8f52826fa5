"""Hugging Face's Trainer and Seq2SeqTrainer. TRL's trainers build on this adapter."""

import copy
import dataclasses
import functools
import inspect
import shutil
import signal
import sys
import threading
import types

import accelerate
import datasets
import numpy as np
import own_losses
import torch
import transformers
from torch.utils.data import DataLoader, WeightedRandomSampler

from contract import hardware, recorder
from contract.adapters import families, loop, sharding, text
from contract.adapters.text import is_model, read
from contract.row import COUNT

PRELOAD = [*loop.PRELOAD, "transformers.trainer", "transformers.trainer_seq2seq", "datasets"]
RESUMES = "step"
RESUMES_UNDER_CHANGES = hasattr(transformers.Trainer, "_run_epoch")  # an older one is refused
STREAM_STEPS = 24  # two epochs or more, on one rank too
USUAL = {"use_cpu": True, "optim": "sgd", "learning_rate": text.RATE, "max_grad_norm": 0}
USUAL |= {"report_to": [], "disable_tqdm": True, "num_train_epochs": text.EPOCHS}
USUAL |= {"dataloader_pin_memory": False, "save_strategy": "no", "logging_steps": 1}
SAVE_IN_THEIR_OWN_WAY = {"enable_jit_checkpoint", "save_strategy"}
# These say how the stock trainer would make and count batches, which the replay does itself.
NOT_FOR_THE_REPLAY = (
    *("gradient_accumulation_steps", "accelerator_config", "auto_find_batch_size"),
    *("dataloader_drop_last", "train_sampling_strategy", "per_device_eval_batch_size"),
    *("dataloader_persistent_workers", "eval_strategy", "save_strategy", "enable_jit_checkpoint"),
    *("fsdp", "fsdp_config", "torch_compile", "torch_compile_backend"),
)


def settings(kind=None):
    kinds = [kind or transformers.Seq2SeqTrainingArguments]
    kinds.append(transformers.trainer_pt_utils.AcceleratorConfig)
    fields = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    return [*fields, *inspect.signature(transformers.Trainer).parameters]


def samples(row):
    return COUNT if "router" in row.model else text.SAMPLES


def tolerance(row):
    return 0.05 if row.settings.keys() & {"bf16", "bf16_full_eval"} else None


def caps(job):
    task, (cap,) = families.parts_of(job.row.model)[1], text.caps(job).values()
    if task == "ctc":
        return {"input_values": cap * families.AUDIO_STRIDE}
    if task == "transcripts":
        return {"labels": cap}
    return {"input_ids": cap} | ({"labels": cap} if job.row.trainer == "seq2seq" else {})


class Setup:
    """The parts of a run, which a twist may change before the trainer is made.

    Attributes:
        stock, ours: the trainer's class, and the module and name of our subclass.
        mixins: the user's own subclass.
        arguments, options: for the training arguments, and for the trainer.
        own_options: for our subclass alone.
    """

    def __init__(self, job):
        row, self.job = job.row, job
        prefix = "Seq2Seq" if row.trainer == "seq2seq" else ""
        self.stock = getattr(transformers, f"{prefix}Trainer")
        self.config = getattr(transformers, f"{prefix}TrainingArguments")
        self.ours, self.mixins = ("transformers", f"EvenBatch{prefix}Trainer"), []
        self.arguments = USUAL | row.settings
        if "ctc" in row.model:  # its loss is a hundred times as large
            self.arguments["learning_rate"] /= 100
        self.train, self.valid = (self.dataset(ids) for ids in (range(samples(row)), text.VALID))
        self.options = {"model": families.model_for(row.model), "data_collator": families.collate}
        self.options["compute_metrics"] = lambda found: {
            "first": _first_numbers(found.predictions).sum()
        }
        name, cap = next(iter(caps(job).items()))
        batching = {"padded": True, **row.ours, "max_total": cap}
        if name == "labels":
            batching["column"] = name
        if row.mode == "count":
            batching["global_batch_size"] = COUNT
        self.own_options = {"batching": batching}

    def dataset(self, ids):
        return datasets.Dataset.from_list([families.sample_for(self.job.row.model, i) for i in ids])

    def trainer(self):
        job, arguments = self.job, dict(self.arguments)
        if job.is_stock:
            arguments = {n: v for n, v in arguments.items() if n not in NOT_FOR_THE_REPLAY}
            arguments |= {"max_steps": len(job.steps), "save_strategy": "no"}
            arguments["per_device_eval_batch_size"] = len(self.valid)
            bases, options = (_replaying(job.steps), *self.mixins, self.stock), {}
        else:
            self._split(arguments)
            arguments |= self._our_arguments()
            module = __import__(f"evenbatch.integrations.{self.ours[0]}", fromlist=["*"])
            ours = getattr(module, self.ours[1])
            bases = (*self.mixins, ours, *[self.stock] * (not issubclass(ours, self.stock)))
            options = self.own_options
        options |= {"train_dataset": self.train, "eval_dataset": self.valid, **self.options}
        kind = bases[0] if len(bases) == 1 else type("UsersTrainer", bases, {})
        trainer = kind(args=self.config("out", **arguments), **options)
        if hardware.scalers:
            trainer.accelerator.scaler = hardware.scalers[0]
        return trainer

    def _split(self, arguments):
        """Split the model as the row says: by an argument, or else as it is loaded."""
        split = self.job.row.split
        if split.keys() & {"cp", "sp"}:
            sizes = {f"{way}_size": split.get(way, 1) for way in ("cp", "sp")}
            arguments["parallelism_config"] = accelerate.ParallelismConfig(**sizes)
        if "zero" in split:
            automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
            config = sharding.deepspeed_config(self.job) | {"gradient_clipping": "auto"}
            arguments["deepspeed"] = config | dict.fromkeys(automatic, "auto")
        elif split and "fsdp" not in arguments:
            self.options["model"] = sharding.loaded_in_parts(self.options["model"], self.job)

    def _our_arguments(self):
        job, arguments = self.job, {}
        arguments["use_cpu"] = hardware.accelerate_uses_cpu(job)
        if job.ranks > 1 and arguments["use_cpu"]:
            arguments["ddp_backend"] = "gloo"
        if hardware.device.type == "second":  # DDP's search for them needs pinned memory
            arguments["ddp_find_unused_parameters"] = False
        if job.row.restarts and not job.row.settings.keys() & SAVE_IN_THEIR_OWN_WAY:
            arguments |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        if job.row.source != "plan":
            arguments["max_steps"] = STREAM_STEPS
            if sharded := job.row.source == "parts":
                is_first = sharding.replica_of(job)[1] == 0
                self.train = self.train.select(range(15, 24) if is_first else range(15))
            options = {"sharded": sharded}
            if job.row.source == "shards":
                options = {"shards": range(text.SHARDS)}
                self.train = functools.partial(text.shard_of, self.train)
            else:
                self.train = self.train.to_iterable_dataset()
            self.own_options["batching"] |= options | {"buffer": text.SAMPLES}
        return arguments

    def fit(self, trainer):
        trainer.train(resume_from_checkpoint=self.job.resumes or None)

    def figures(self, trainer):
        # A checkpoint brings its own logging_steps, so an old one's run may log no loss.
        *_, last_step = {}, *(log for log in trainer.state.log_history if "loss" in log)
        metrics = {
            name: last_step[name] for name in last_step.keys() - {"grad_norm"}
        } | trainer.evaluate()
        figures = {n: v for n, v in metrics.items() if not n.endswith(_NOT_FIGURES)}
        if self.job.is_stock and "wav2vec2" in self.job.row.model:  # a sum over its one batch
            figures["eval_loss"] /= len(self.valid)
        if "overflow" in self.job.row.stand_ins:  # the replay lacks the step that was skipped
            del figures["step"]
        if self.job.row.split and not self.job.resumes:
            figures["samples"] = self._samples_trained_on(trainer)
        return figures | self.predictions(trainer)

    def _samples_trained_on(self, trainer):
        """By the speed that the trainer reports."""
        if self.job.is_stock:
            return sum(map(len, self.job.steps))
        (end,) = (log for log in trainer.state.log_history if "train_runtime" in log)
        return round(end["train_samples_per_second"] * end["train_runtime"])

    def predictions(self, trainer):
        found = trainer.predict(trainer.eval_dataset).predictions
        return {} if found is None else {"predictions": _first_numbers(found).tolist()}


_NOT_FIGURES = ("runtime", "second", "epoch", "preparation_time", "num_tokens", "tokens_seen")


def _first_numbers(predictions):
    """Of each sample. They come before any padding."""
    first = predictions
    if isinstance(first, tuple):  # a router's loss comes before the logits
        first = next(part for part in predictions if np.ndim(part) > 1)
    if isinstance(first, list):  # of batches
        return np.concatenate([_first_numbers(batch) for batch in first])
    return first.reshape(len(first), -1)[:, :2].astype(float)


def _replaying(steps):
    class Replaying:
        def get_train_dataloader(self):
            usual = super().get_train_dataloader()
            return DataLoader(usual.dataset, batch_sampler=steps, collate_fn=usual.collate_fn)

    return Replaying


def _save_what_can_be_resumed():
    """transformers 5.27 renames some models' weights as it saves, and resumes without them."""
    kind = transformers.PreTrainedModel
    kind.save_pretrained = functools.partialmethod(kind.save_pretrained, save_original_format=False)


def _on_numbered_cpu(storage, location):
    """On CPU ranks the Trainer loads its optimiser to "cpu:0", which torch 2.2 does not know."""
    return storage if location == "cpu:0" else None


if torch.__version__ < "2.13":
    torch.serialization.register_package(99, lambda _: None, _on_numbered_cpu)


def run(job, kind=Setup, twists=None):
    _save_what_can_be_resumed()
    setup = kind(job)
    if job.row.twist:
        (globals() | (twists or {}))[job.row.twist](setup)
    trainer = setup.trainer()
    setup.fit(trainer)
    return setup.figures(trainer)


# The twists.


def own_loss(setup, is_stated=True):
    """The loss of `own_losses` whose name the row's begins with."""
    job, loss = setup.job, own_losses.LOSSES[setup.job.row.name.partition(",")[0]]
    setup.train, setup.valid = (
        datasets.Dataset.from_list([*map(loss.sample, ids)]) for ids in (text.TRAIN, text.VALID)
    )
    mixins, options = loss.set_up(setup.options["model"], job.is_stock)
    setup.mixins += mixins
    setup.options |= options
    setup.arguments |= {"remove_unused_columns": False, "label_names": ["labels"]}
    setup.own_options["loss_unit"] = loss.unit if is_stated else None
    if loss.unit == "batch":
        setup.own_options["batching"] = {"batch_size": COUNT}
    figures = setup.figures

    def as_stock_has_them(trainer):
        found = figures(trainer)
        if isinstance(loss.unit, dict) and not job.is_stock:
            for prefix in ("", "eval_"):
                terms = [found.pop(f"{prefix}{term}_loss") for term in loss.unit]
                assert np.isclose(sum(terms), found[f"{prefix}loss"], atol=1e-3)
        if loss.unit == "sum" and job.is_stock:
            found["eval_loss"] /= len(setup.valid)
        return found

    setup.figures = as_stock_has_them


def unstated_loss(setup):
    own_loss(setup, is_stated=False)


def class_weights_as_samples(setup):
    own_loss(setup)
    setup.own_options["loss_unit"] = "samples"


def negatives_under_a_cap(setup):
    batching = setup.own_options["batching"]
    own_loss(setup)
    setup.own_options["batching"] = batching


def gathered_by_sample(setup):
    class Gathering:
        def compute_loss(self, model, inputs, *arguments, **options):
            self.accelerator.gather_for_metrics(inputs["attention_mask"])
            return super().compute_loss(model, inputs, *arguments, **options)

    setup.mixins.append(Gathering)
    setup.own_options["loss_unit"] = "shifted_labels"


def counted_over_ranks(setup):
    class Counting:
        def get_batch_samples(self, *arguments):
            batches, _ = super().get_batch_samples(*arguments)
            own = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
            return batches, self.accelerator.gather(own).sum()

    setup.mixins.append(Counting)


def divided_by_all_ranks(setup):
    class Reducing:
        def compute_loss(self, model, inputs, *_, **__):
            logits, labels = model(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
            total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
            return total / self.accelerator.reduce((labels != -100).sum().float(), "mean").item()

    setup.mixins.append(Reducing)
    setup.own_options["loss_unit"] = "shifted_labels"


def usual_batching(setup):
    """The README's recipe, which names only a cap."""
    del setup.own_options["batching"]["padded"]


def evaluated_first(setup):
    fit = setup.fit
    setup.fit = lambda trainer: (trainer.evaluate(), fit(trainer))


def looked_at(setup):
    """A callback of the first rank looks at the loaders all the time, and logs what it sees."""
    trainer_of = setup.trainer

    def trainer():
        made = trainer_of()

        class Looking(transformers.TrainerCallback):
            def look(self, args, state, control, train_dataloader, **_):
                if state.is_world_process_zero:
                    assert next(iter(train_dataloader))["input_ids"].numel() <= text.CAP

            on_train_begin = on_epoch_begin = on_step_end = look

            def on_step_begin(self, args, state, control, **_):
                if state.is_world_process_zero:
                    made.log({"probe_loss": 1.0})

        if not setup.job.is_stock:
            made.add_callback(Looking())
        return made

    setup.trainer = trainer


def only_logits(setup):
    """A router's other outputs have a row for each token."""
    setup.options["preprocess_logits_for_metrics"] = lambda outputs, _: outputs[1]


def decoder_inputs(setup):
    """Under label smoothing the Trainer takes the labels away, so the collator must shift them."""
    shifted = setup.options["model"].prepare_decoder_input_ids_from_labels

    def collate(some):
        batch = families.collate(some)
        return batch | {"decoder_input_ids": shifted(batch["labels"])}

    setup.options["data_collator"] = collate


def own_sampler(setup):
    class Sampling:
        def _get_train_sampler(self, train_dataset=None):
            return WeightedRandomSampler([9.0] * 4 + [1.0] * 20, text.SAMPLES)

    setup.mixins.append(Sampling)


def own_sampler_replaced(setup):
    own_sampler(setup)
    setup.own_options["replace_batches"] = True


def own_loader(setup):
    class Loading:
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)

    setup.mixins.append(Loading)


def logging_subclass(setup):
    """It overrides the methods that make batches, and changes nothing."""

    class Logging:
        def get_train_dataloader(self):
            print("loading")
            return super().get_train_dataloader()

        def training_step(self, *arguments, **options):
            return super().training_step(*arguments, **options)

    setup.mixins.append(Logging)


def groups(setup):
    """A collator that cannot join samples of two groups, as with two modalities."""

    def collate(some):
        kinds = {sample["input_ids"][0] % 2 for sample in some}
        assert len(kinds) == 1 or setup.job.is_stock, "the collator got two groups"
        return families.collate(some)

    for name in ("train", "valid"):
        data = getattr(setup, name)
        setattr(setup, name, data.add_column("kind", [ids[0] % 2 for ids in data["input_ids"]]))
    setup.options["data_collator"] = collate
    setup.own_options["batching"]["groups"] = list(setup.train["kind"])
    setup.own_options["eval_batching"] = {"groups": list(setup.valid["kind"])}


def groups_of_training_only(setup):
    groups(setup)
    del setup.own_options["eval_batching"]
    setup.arguments["eval_strategy"] = "epoch"


def packed(setup):
    if not setup.job.is_stock:
        from evenbatch.integrations.transformers import PackedCollator

        setup.options["data_collator"] = PackedCollator(
            setup.own_options["batching"]["max_total"] // setup.job.row.ours.get("rows", 1)
        )
        setup.own_options["batching"] |= {
            "padded": False,
            "max_total": setup.options["data_collator"].pad_to,
        }


def out_of_memory(setup):
    """The device holds the usual cap, and the run begins with four times that."""
    limit = setup.own_options["batching"]["max_total"]
    setup.own_options["batching"]["max_total"] *= 4
    recorded = torch.nn.Module.__call__

    def call(module, *arguments, **options):
        if is_model(module) and read(arguments, options)[1]["input_ids"] > limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return recorded(module, *arguments, **options)

    if not setup.job.is_stock:
        torch.nn.Module.__call__ = call


def out_of_memory_later(setup):
    """The third step fails once, on all ranks, after its backward pass."""

    class Failing(transformers.TrainerCallback):
        has_failed = False

        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2 and not self.has_failed:
                self.has_failed = True
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    if not setup.job.is_stock:
        setup.options["callbacks"] = [Failing()]


def watched(setup):
    setup.own_options["watch"] = True


def memory_limit(setup):
    batching = setup.own_options["batching"]
    del batching["max_total"]
    batching["memory_limit"] = f"{int(450 * setup.job.share)}kB"


def _after_another_run(setup, change):
    """The trainer has run before, under other settings, and its model is as it was."""
    fit = setup.fit

    def fit_twice(trainer):
        if not setup.job.is_stock:
            undo, first = change(trainer), copy.deepcopy(trainer.model.state_dict())
            saving, trainer.args.save_strategy = trainer.args.save_strategy, "no"
            with recorder.paused():
                trainer.train()
            trainer.args.save_strategy = saving
            trainer.model.load_state_dict(first)
            trainer.optimizer = None
            undo()
        fit(trainer)

    setup.fit = fit_twice


def after_other_accumulation(setup):
    def change(trainer):
        wanted, trainer.args.gradient_accumulation_steps = (
            trainer.args.gradient_accumulation_steps,
            1,
        )
        return lambda: setattr(trainer.args, "gradient_accumulation_steps", wanted)

    _after_another_run(setup, change)


def after_other_data(setup):
    def change(trainer):
        wanted, trainer.train_dataset = (
            trainer.train_dataset,
            trainer.train_dataset.select(range(23, 3, -1)),
        )
        return lambda: setattr(trainer, "train_dataset", wanted)

    _after_another_run(setup, change)


def fillers_are_nan(setup):
    """A filler's loss is infinite, and its gradient NaN even after a product with 0."""

    class OwnMean:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            # A loss is not told of fillers, so this asks our trainer.
            if getattr(self, "_is_on_filler", False) and torch.is_grad_enabled():
                loss = loss / 0.0
            return (loss, outputs) if return_outputs else loss

    setup.mixins.append(OwnMean)
    setup.own_options["loss_unit"] = "shifted_labels"


def several_gpus(setup):
    """One process sees two GPUs, as after a plain `python train.py`."""
    fit = setup.fit

    def fit_on_two(trainer):
        trainer.args._n_gpu = 2
        fit(trainer)

    setup.fit = fit_on_two


def evaluated_on_several_gpus(setup):
    figures = setup.figures

    def figures_on_two(trainer):
        trainer.args._n_gpu = 1 if setup.job.is_stock else 2
        return figures(trainer)

    setup.figures = figures_on_two


def packed_under_flash(setup):
    packed(setup)
    if not setup.job.is_stock:
        model = setup.options["model"]
        flash = type(model)._from_config(model.config, attn_implementation="flash_attention_2")
        flash.load_state_dict(model.state_dict())
        setup.options["model"] = flash


def model_init(setup):
    del setup.options["model"]
    setup.options["model_init"] = lambda: families.model_for(setup.job.row.model)


def sigterm(setup):
    """The Trainer would wait three seconds after the signal, and the run is shorter than that."""
    sys.modules[__name__].KILL = signal.SIGTERM
    threading.Timer = lambda _, function: types.SimpleNamespace(start=function)


def uploaded(setup):
    """What would go to the hub is copied, and is all that a restart has."""

    class Uploading:
        def init_hf_repo(self, token=None):
            self.push_in_progress = None

        def _push_from_checkpoint(self, folder):
            if self.is_world_process_zero():
                shutil.copytree(folder, "hub", dirs_exist_ok=True)

    setup.mixins.append(Uploading)
    setup.fit = lambda trainer: trainer.train("hub" if setup.job.resumes else None)


def two_evaluations(setup):
    def figures(trainer):
        halves = setup.valid.select(range(3)), setup.valid.select(range(3, 7))
        return {"losses": [trainer.evaluate(half)["eval_loss"] for half in halves]}

    setup.figures = figures


def named_evaluations(setup):
    setup.options["eval_dataset"] = {"a": setup.valid.select(range(3)), "b": setup.valid}
    setup.predictions = lambda _: {}


def streamed_evaluation(setup):
    setup.options["eval_dataset"] = setup.valid.to_iterable_dataset()


def given_sizes(setup):
    setup.own_options["batching"]["sizes"] = [len(ids) for ids in setup.train["input_ids"]]


def length_column(setup):
    setup.train = setup.train.add_column("n", [len(ids) for ids in setup.train["input_ids"]])


def metrics_by_batch(setup):
    totals = []

    def compute_metrics(found, compute_result):
        totals.append(float(found.predictions[:, 0, :2].sum()))
        return {"first": sum(totals.pop() for _ in totals[:])} if compute_result else {}

    setup.options["compute_metrics"], setup.predictions = compute_metrics, lambda _: {}


def with_inputs_and_losses(setup):
    def compute_metrics(found):
        return {
            "ids": float(found.inputs[:, 0] @ np.arange(len(found.inputs))),
            "n": len(found.losses),
        }

    setup.options["compute_metrics"] = compute_metrics


def reduced_logits(setup):
    setup.options["preprocess_logits_for_metrics"] = lambda logits, _: logits.max(dim=-1).values


def unlabelled(setup):
    def predictions(trainer):
        found = trainer.predict(setup.valid.remove_columns("labels")).predictions
        return {"predictions": _first_numbers(found).tolist()}

    setup.predictions = predictions


def evaluation_cap(setup):
    setup.own_options["eval_batching"] = {"max_total": 48}
