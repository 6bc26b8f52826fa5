"""TRL's trainers, and other subclasses of the Trainer that its environment has."""

import copy
import functools
import importlib

import datasets
import numpy as np
import tokenizers
import transformers
import trl

from contract.adapters import text, trainer
from contract.adapters.text import FIRST_ID, FIRST_WORD, is_model, read, words  # noqa: F401
from contract.adapters.trainer import RESUMES, caps, samples, tolerance  # noqa: F401
from contract.row import COUNT

KINDS = {"sft": "SFT", "dpo": "DPO", "reward": "Reward"}
PRELOAD = [*trainer.PRELOAD, *(f"trl.trainer.{kind}_trainer" for kind in KINDS)]
NAMES = ["<pad>", "<s>", "</s>", "<unk>", "<x>", "<image>", *(f"w{n}" for n in range(6, 64))]


def settings():
    kinds = (getattr(trl, f"{name}Config") for name in KINDS.values())
    inherited = set(trainer.settings())
    return [name for kind in kinds for name in trainer.settings(kind) if name not in inherited]


def tokenizer():
    vocabulary = {name: number for number, name in enumerate(NAMES)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "additional_special_tokens": ["<image>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def spelt(ids):
    return "".join(f"{NAMES[token]} " for token in ids)


def pair(i, router):
    """The id is in the chosen row alone, so that a pair shows it once."""
    shape = 0 if router else i
    prompt, rejected = words(1 + shape % 3, shape), words(1 + shape * 5 % 11, shape + 99)
    chosen = [FIRST_ID + i, *words(text.length(shape) // 2, shape)]
    return {"prompt": spelt(prompt), "chosen": spelt(chosen), "rejected": spelt(rejected)}


class Setup(trainer.Setup):
    def __init__(self, job):
        super().__init__(job)
        name = KINDS[job.row.trainer]
        self.stock = getattr(trl, f"{name}Trainer")
        # On some GPUs TRL would pad to a multiple of 128, which is more than the rows' cap.
        self.config = functools.partial(getattr(trl, f"{name}Config"), pad_to_multiple_of=None)
        self.ours = "trl", f"EvenBatch{name}Trainer"
        self.arguments = {"bf16": False, "gradient_checkpointing": False} | self.arguments
        self.options = {"model": self.options["model"], "processing_class": tokenizer()}
        if name == "DPO" and "lora" not in job.row.model:
            self.options["ref_model"] = copy.deepcopy(self.options["model"])
        if "padded" not in job.row.ours:  # our classes take it from the collator
            del self.own_options["batching"]["padded"]

    def dataset(self, ids):
        if self.job.row.trainer == "sft":
            return super().dataset(ids)
        return datasets.Dataset.from_list([pair(i, "router" in self.job.row.model) for i in ids])

    def predictions(self, _):
        return {}


def run(job):
    return trainer.run(job, Setup, globals())


# The twists.


def _with_records(setup, record):
    setup.train, setup.valid = (
        datasets.Dataset.from_list([record(i) for i in ids]) for ids in (text.TRAIN, text.VALID)
    )


def raw_text(setup):
    _with_records(setup, lambda i: {"words": spelt(text.tokens(i))})


def completions(setup):
    def record(i):
        ids = text.tokens(i)
        return {"prompt": spelt(ids[: 1 + i % 3]), "completion": spelt(ids[1 + i % 3 :])}

    _with_records(setup, record)


def chats(setup):
    def record(i):
        ids = text.tokens(i)
        turns = ("user", ids[: 1 + i % 3]), ("assistant", ids[1 + i % 3 :])
        return {"messages": [{"role": role, "content": spelt(own)} for role, own in turns]}

    _with_records(setup, record)
    setup.options["processing_class"].chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}</s> {% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )


def pictures(setup):
    from PIL import Image

    def record(i):
        pixels = np.random.RandomState(i).randint(0, 255, (8, 8, 3), np.uint8)
        return {"text": f"<image> {spelt(text.tokens(i))}", "images": [Image.fromarray(pixels)]}

    _with_records(setup, record)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    shape = {"patch_size": 4, "vision_feature_select_strategy": "default"}
    setup.options["processing_class"] = transformers.LlavaProcessor(
        images, tokenizer(), num_additional_image_tokens=1, **shape
    )
    setup.arguments["remove_unused_columns"] = False


def in_a_shared_cache(setup):
    """TRL's rank 0 writes the reference values beside the dataset, where the others look."""
    setup.train, setup.valid = (
        datasets.Dataset.from_generator(
            _pairs, cache_dir="datasets", gen_kwargs={"ids": tuple(ids)}
        )
        for ids in (text.TRAIN, text.VALID)
    )


def _pairs(ids):
    yield from (pair(i, False) for i in ids)


def margins(setup):
    _with_records(setup, lambda i: pair(i, False) | {"margin": i % 4 / 4})


def packs_as_samples(setup):
    """TRL has packed the samples into rows, so the stock trainer replays them without packing."""
    if setup.job.is_stock:
        setup.arguments |= {"packing": False, "eval_packing": False}


def mixed_in(setup):
    """The user puts EvenBatchTrainer before a class that has no ready subclass."""
    setup.ours = "transformers", "EvenBatchTrainer"


def kto(setup):
    mixed_in(setup)
    setup.stock, setup.config = trl.KTOTrainer, trl.KTOConfig
    _with_records(
        setup,
        lambda i: {"prompt": "w40 ", "completion": spelt(text.tokens(i)), "label": i % 2 == 0},
    )


def grpo(setup):
    mixed_in(setup)
    setup.stock, setup.config = trl.GRPOTrainer, trl.GRPOConfig
    setup.options |= {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    setup.options.pop("ref_model")
    _with_records(setup, lambda i: {"prompt": spelt(text.tokens(i))})


def distillation(setup):
    mixed_in(setup)
    setup.stock, setup.config = trl.DistillationTrainer, trl.DistillationConfig
    setup.options["teacher_model"] = setup.options.pop("ref_model")
    setup.own_options["replace_batches"] = True
    _with_records(setup, lambda i: {"prompt": spelt(text.tokens(i))})


def equal_counts(setup):
    """As the refusals advise."""
    batching = setup.own_options["batching"]
    del batching["max_total"]
    batching |= {"batch_size": COUNT // setup.job.ranks, "drop_last": True}
    setup.arguments["per_device_eval_batch_size"] = len(setup.valid)


def terms_of_dpo(setup):
    figures = setup.figures
    terms = ("preference_loss", "sft_loss")
    setup.figures = lambda made: {n: v for n, v in figures(made).items() if not n.endswith(terms)}


def _experimental(setup, name):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    mixed_in(setup)
    setup.stock, setup.config = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    del setup.options["ref_model"]
    setup.options["processing_class"].bos_token = "<s>"
    setup.arguments |= {"remove_unused_columns": False, "max_length": 64}
    setup.own_options["loss_unit"] = "samples"
    setup.own_options["batching"]["measure"] = lambda pair: (
        2 * max(len(pair["chosen_input_ids"]), len(pair["rejected_input_ids"]))
    )


def cpo(setup):
    _experimental(setup, "CPO")


def cpo_by_count(setup):
    cpo(setup)
    equal_counts(setup)


def orpo(setup):
    _experimental(setup, "ORPO")


def orpo_by_count(setup):
    orpo(setup)
    equal_counts(setup)
    setup.own_options["loss_unit"] = "batch"


def negatives(setup):
    """With the unit that an earlier manual advised."""
    sentence_transformer(setup, "MultipleNegativesRankingLoss")
    _with_records(setup, lambda i: {"a": spelt(text.tokens(i)), "b": spelt(words(4, i))})


def negatives_by_count(setup):
    negatives(setup)
    equal_counts(setup)
    setup.own_options["loss_unit"] = "batch"


def sentence_transformer(setup, loss="CosineSimilarityLoss"):
    import sentence_transformers as library

    mixed_in(setup)
    for part in (setup.options["model"].base_model, tokenizer()):
        part.save_pretrained(f"encoder-{text.own_rank()}")
    model = library.SentenceTransformer(f"./encoder-{text.own_rank()}", device="cpu")
    setup.stock = library.SentenceTransformerTrainer
    setup.config = library.SentenceTransformerTrainingArguments
    losses = importlib.import_module("sentence_transformers.sentence_transformer.losses")
    setup.options = {"model": model, "loss": getattr(losses, loss)(model)}
    setup.own_options["loss_unit"] = "samples"
    _with_records(
        setup, lambda i: {"a": spelt(text.tokens(i)), "b": spelt(words(4, i)), "score": i % 3 / 3}
    )
    setup.own_options["batching"] |= {"padded": True, "measure": lambda s: len(s["a"].split())}


def named_training_sets(setup):
    sentence_transformer(setup)
    setup.train = datasets.DatasetDict({"a": setup.train, "b": setup.train})
