"""Real architectures at a tiny size, each with samples of its task."""

import numpy as np
import torch
import transformers

from contract.adapters import text
from contract.adapters.text import FIRST_ID, IGNORED, VOCABULARY, causal_sample, tokens, words

IMAGE_TOKEN, IMAGE_TOKENS, AUDIO_STRIDE = 5, 4, 20
WIDTH = 16
# Each is set where a config has it.
TINY = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TINY |= {"decoder_start_token_id": 1, "cls_token_id": 1, "sep_token_id": 2}
TINY |= {"initializer_range": 0.1, "init_std": 0.1, "max_position_embeddings": 128}
for value, names in {
    WIDTH: "hidden_size d_model dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim classifier_proj_size",
    WIDTH // 2: "head_dim d_kv",
    2: "num_hidden_layers num_attention_heads num_key_value_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads",
    1: "encoder_layers decoder_layers num_decoder_layers",
    4: "num_experts num_local_experts state_size mamba_d_state",
}.items():
    TINY |= dict.fromkeys(names.split(), value)

_AUDIO = {"conv_dim": (8,), "conv_stride": (10,), "conv_kernel": (10,), "mask_time_prob": 0.0}
_AUDIO |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}
_AUDIO |= {"feat_extract_norm": "layer", "num_feat_extract_layers": 1}
SPECIAL = {
    "t5": {"decoder_start_token_id": 1},
    "falcon": {"ffn_hidden_size": WIDTH},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "whisper": {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None},
    "wav2vec2": _AUDIO | {"ctc_loss_reduction": "sum"},
    "hubert": _AUDIO | {"ctc_loss_reduction": "mean"},
}


def config_of(family, **more):
    usual = transformers.AutoConfig.for_model(family)
    known = {*vars(usual), *usual.attribute_map}
    options = {name: value for name, value in TINY.items() if name in known}
    options |= {name: 0.0 for name in vars(usual) if "drop" in name and "residual" not in name}
    options |= {name: 0.0 for name in vars(usual) if name.endswith("dropout")}
    return transformers.AutoConfig.for_model(family, **options | SPECIAL.get(family, {}) | more)


def _with_vision(family):
    vision = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
    parts = {"text_config": config_of("llama", use_cache=False), "image_token_index": IMAGE_TOKEN}
    parts["vision_config"] = config_of("clip_vision_model", **vision)
    parts["keys_to_ignore_at_inference"] = ["image_outputs", "image_hidden_states"]
    return transformers.AutoConfig.for_model(family, vision_feature_layer=-1, **parts)


def _masked(i):
    ids = tokens(i)
    return {"input_ids": ids, "labels": [w if n % 3 == 1 else IGNORED for n, w in enumerate(ids)]}


def _speech(i):
    values = np.random.RandomState(i).randn(AUDIO_STRIDE * text.length(i)).tolist()
    labels = [FIRST_ID + i, *words(i % 3, i)]
    return {"input_values": values, "attention_mask": [1] * len(values), "labels": labels}


def _pictured(i):
    sample, picture = causal_sample(i), np.random.RandomState(i).randn(3, 8, 8).tolist()
    ids, labels = sample["input_ids"], sample["labels"]
    return {
        "input_ids": ids[:1] + [IMAGE_TOKEN] * IMAGE_TOKENS + ids[1:],
        "labels": [IGNORED] * IMAGE_TOKENS + labels,
        "pixel_values": picture,
    }


def _choices(i):
    width = 2 + text.length(i) // 2
    first = [FIRST_ID + i, *words(width - 1, i)]
    return {"input_ids": [first, words(width, i + 1), words(width, i + 2)], "labels": i % 3}


# For each task: the class of transformers, options of the config, and a sample by its id.
TASKS = {
    "causal": ("CausalLM", {}, causal_sample),
    "masked": ("MaskedLM", {}, _masked),
    "tags": ("TokenClassification", {"num_labels": VOCABULARY}, _masked),
    "classes": (
        "SequenceClassification",
        {"num_labels": 2},
        lambda i: {"input_ids": tokens(i), "labels": int(i % 10 == 3)},
    ),
    "regression": (
        "SequenceClassification",
        {"num_labels": 1},
        lambda i: {"input_ids": tokens(i), "labels": i % 5 / 5},
    ),
    "spans": (
        "QuestionAnswering",
        {},
        lambda i: {"input_ids": tokens(i), "start_positions": 1, "end_positions": 2 + i % 2},
    ),
    "choices": ("MultipleChoice", {}, _choices),
    "pairs": (
        "Seq2SeqLM",
        {},
        lambda i: {"input_ids": tokens(i), "labels": words(2 + i * 5 % 17, i)},
    ),
    "transcripts": (
        "SpeechSeq2Seq",
        {},
        lambda i: {
            "input_features": np.random.RandomState(i).randn(4, 12).tolist(),
            "labels": tokens(i),
        },
    ),
    "ctc": ("CTC", {}, _speech),
    "pictures": ("ImageTextToText", {}, _pictured),
}


def parts_of(name):
    """The family, the task and the extras in a name such as "bert classes lora"."""
    family, *words = name.split()
    task = next((word for word in words if word in TASKS), "causal")
    return family, task, set(words) - {task}


def model_for(name):
    family, task, extras = parts_of(name)
    kind, options, _ = TASKS[task]
    if "router" in extras:
        options = {**options, "output_router_logits": True, "router_aux_loss_coef": 5.0}
    config = _with_vision(family) if task == "pictures" else config_of(family, **options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    if "router" in extras:  # the samples differ only in their ids, which must not change the routes
        table = model.get_input_embeddings().weight.data
        table[FIRST_ID : text.FIRST_WORD] = table[FIRST_ID].clone()
    return _with_lora(model) if "lora" in extras else model


def _with_lora(model):
    import peft

    head, linear = model.get_output_embeddings(), (torch.nn.Linear, transformers.Conv1D)
    # PEFT refuses the two parts of a state-space layer that its kernels use directly.
    names = [
        name
        for name, part in model.named_modules()
        if isinstance(part, linear)
        and part is not head
        and not name.endswith(("out_proj", "dt_proj"))
    ]
    options = {"r": 2, "lora_alpha": 2, "init_lora_weights": "gaussian"}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=names, **options))


def sample_for(name, i):
    _, task, extras = parts_of(name)
    if "router" in extras:
        ids = [FIRST_ID + i, *words(7, 0)]
        return {"input_ids": ids, "labels": [IGNORED, *ids[1:]]}
    return TASKS[task][2](i)


def collate(samples):
    if np.ndim(samples[0].get("input_ids")) < 2:
        return text.collate(samples)
    rows = text.collate([{"input_ids": row} for s in samples for row in s["input_ids"]])
    batch = {name: part.view(len(samples), -1, part.shape[-1]) for name, part in rows.items()}
    return batch | {"labels": torch.tensor([sample["labels"] for sample in samples])}
