"""Real architectures at a tiny size, one for each kind of loss, and a training step on them."""

import copy
import os
import tempfile
import warnings

import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from evenbatch.integrations.transformers import EvenBatchTrainer

VOCABULARY = 13
LENGTHS = {"accumulation": [3, 4, 5, 6, 7, 9, 11, 12, 12], "filler": [9, 10, 12]}
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
BERT = {**SMALL, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 8, "dropout": 0, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
}
SEQ2SEQ |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def ids(count):
    return torch.randint(3, VOCABULARY, (count,))


def text(n, labels):
    return {
        "input_ids": ids(n),
        "attention_mask": torch.ones(n, dtype=torch.long),
        "labels": labels,
    }


def some_labels(n):
    labels = ids(n)
    labels[1 : n // 3] = -100
    return labels


def tokens(n):
    return text(n, some_labels(n))


def pair(n):
    return text(n, ids(1 + n * 7 % 5))


def one_class(n):
    return text(n, torch.tensor(n % 2))


def speech(n):
    mask = torch.ones(40 * n, dtype=torch.long)
    return {
        "input_values": torch.randn(40 * n),
        "attention_mask": mask,
        "labels": ids(1 + n * 7 % 4),
    }


def wav2vec2(reduction):
    quiet = dict.fromkeys(
        ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"),
        0.0,
    )
    convolutions = {
        "conv_dim": (8,),
        "conv_stride": (10,),
        "conv_kernel": (10,),
        "feat_extract_norm": "layer",
    }
    positions = {
        "num_conv_pos_embeddings": 2,
        "num_conv_pos_embedding_groups": 2,
        "mask_time_prob": 0.0,
    }
    config = hf.Wav2Vec2Config(
        **SMALL, **quiet, **convolutions, **positions, ctc_loss_reduction=reduction
    )
    return hf.Wav2Vec2ForCTC(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))


def bert_classifier(labels=2):
    return hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=labels))


def bert_tagger():
    return hf.BertForTokenClassification(hf.BertConfig(**BERT, num_labels=VOCABULARY))


def t5():
    sizes = {
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    )


def whisper():
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=4, max_source_positions=6)
    config.begin_suppress_tokens = None
    return hf.WhisperForConditionalGeneration(config)


def own_loss(outputs, labels, num_items_in_batch=None):
    return (
        cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="sum") / num_items_in_batch
    )


def own_mean(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits.transpose(1, 2), labels)


SMOOTH = {"label_smoothing_factor": 0.2}
HEADS = {
    "causal": (llama, tokens, {}),
    "causal, smoothed": (llama, tokens, SMOOTH),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)), tokens, {}),
    "t5": (t5, pair, {}),
    "t5, smoothed": (t5, pair, SMOOTH),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), pair, {}),
    "whisper": (whisper, lambda n: {"input_features": torch.randn(4, 12), "labels": ids(n)}, {}),
    "ctc, summed": (lambda: wav2vec2("sum"), speech, {}),
    "ctc, mean": (lambda: wav2vec2("mean"), speech, {}),
    "token classes": (bert_tagger, tokens, {}),
    "bert classes": (bert_classifier, one_class, {}),
    "bert classes, smoothed": (bert_classifier, one_class, SMOOTH),
    "llama classes": (
        lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SMALL)),
        one_class,
        {},
    ),
    "regression": (lambda: bert_classifier(1), lambda n: text(n, torch.tensor(n / 5)), {}),
    "own loss": (bert_tagger, tokens, {"compute_loss_func": own_loss}),
    "own mean": (bert_tagger, tokens, {"compute_loss_func": own_mean}),
}


def collate(samples):
    def joined(name):
        parts = [sample[name] for sample in samples]
        if parts[0].ndim != 1:
            return torch.stack(parts)
        return pad_sequence(parts, batch_first=True, padding_value=-100 * (name == "labels"))

    return {name: joined(name) for name in samples[0]}


def arguments(folder, **others):
    plain = {
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "max_steps": 1,
    }
    plain |= {
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "remove_unused_columns": False,
    }
    if "WORLD_SIZE" in os.environ:
        plain |= {"ddp_backend": "gloo"}
    return hf.TrainingArguments(str(folder), **plain | others)


def whole_gradient(model, samples, options, handed_count):
    """Of one process on one batch of all samples, with no part of evenbatch."""
    batch = collate(samples)
    if options:
        labels = batch["labels"]
        if model.config.is_encoder_decoder:
            outputs = model(**batch)
        else:
            outputs = model(**{name: part for name, part in batch.items() if name != "labels"})
        if "compute_loss_func" in options:
            loss = own_mean(outputs, labels)
        else:
            smoother = hf.trainer_pt_utils.LabelSmoother(options["label_smoothing_factor"])
            loss = smoother(outputs, labels, shift_labels="CausalLM" in type(model).__name__)
    elif handed_count and isinstance(model, hf.LlamaForCausalLM) and hf.__version__ < "5":
        # In version 4 the Trainer divides by all labels, each row's first included.
        loss = model(**batch, num_items_in_batch=(batch["labels"] != -100).sum()).loss
    else:
        loss = model(**batch).loss
    loss.backward()
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def flat(tensors):
    return torch.cat([tensor.detach().ravel() for tensor in tensors])


def gradient_error(head, kind, ranks=1, trainer_class=EvenBatchTrainer, **given):
    """The relative error of a step that holds all samples, in four batches."""
    torch.manual_seed(0)
    make_model, make_sample, options = HEADS[head]
    model, samples = make_model().double(), [make_sample(n) for n in LENGTHS[kind]]
    samples = [
        {k: v.double() if v.is_floating_point() else v for k, v in s.items()} for s in samples
    ]
    expected, before = (
        whole_gradient(copy.deepcopy(model), samples, options, trainer_class is EvenBatchTrainer),
        flat(model.parameters()),
    )

    def collator(some):
        batch = collate(some)
        if model.config.is_encoder_decoder and options:  # the Trainer takes the labels away
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(
                batch["labels"]
            )
        return batch

    smoothing = {name: value for name, value in options.items() if name in SMOOTH}
    scale = 40 if make_sample is speech else 1
    batching = {
        "sizes": [scale * n for n in LENGTHS[kind]],
        "global_batch_size": 12,
        "padded": True,
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", module="evenbatch")
        warnings.filterwarnings("ignore", ".*fillers")
        trainer = trainer_class(
            model,
            arguments(folder, gradient_accumulation_steps=4 // ranks, **smoothing),
            data_collator=collator,
            train_dataset=samples,
            compute_loss_func=options.get("compute_loss_func"),
            batching=batching,
            **({"loss_unit": "labels"} if "compute_loss_func" in options else {}) | given,
        )
        trainer.train()
    assert trainer.batch_sampler.plan.stats().fillers == (kind == "filler")
    return float((before - flat(model.parameters()) - expected).norm() / expected.norm())
