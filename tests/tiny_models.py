"""Real architectures of transformers, at the smallest sizes."""

import torch
import transformers

VOCABULARY = 64
PACKABLE = ["llama", "qwen3", "gpt2", "mistral", "gemma3_text", "gpt_neox", "phi3", "opt", "falcon"]


def causal(family, attention=None, **more):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family in ("llama", "qwen3", "mistral", "gemma3_text", "phi3"):
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | more)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def samples(lengths):
    generator = torch.Generator().manual_seed(0)
    return [
        {"input_ids": torch.randint(3, VOCABULARY, (n,), generator=generator).tolist()}
        for n in lengths
    ]


def logits_by_sample(model, batch, lengths):
    """The logits of each sample in a packed batch."""
    batch = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in batch.items()}
    logits = model(**batch).logits.flatten(0, 1)
    starts = (batch["position_ids"].flatten() == 1).nonzero().flatten() - 1
    return [logits[start : start + n] for start, n in zip(starts, lengths, strict=True)]


def logits_alone(model, some):
    rows = (torch.tensor([sample["input_ids"]], device=model.device) for sample in some)
    return [model(row, use_cache=False).logits[0] for row in rows]
