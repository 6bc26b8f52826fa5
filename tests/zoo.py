"""Each class of transformers that computes a loss, at a tiny size and with a batch for it."""

import contextlib
import copy
import inspect
import re
import warnings

import torch
import transformers
from contract.adapters import families

ROWS, WIDTH, CLASSES = 5, 16, 3
MOST_PARAMETERS = 4_000_000
IGNORED, VOCABULARY = -100, families.VOCABULARY
HEADS = "For[A-Z]|LMHead|DoubleHeads|EncoderDecoderModel|MTModel|GenerationDecoder|Seamless"
HEADS += "|CLIP|Siglip"

# Each is set where a config has it, beside those of the contract's families.
SMALLER = {"num_labels": CLASSES, "image_size": 32, "patch_size": 8, "projection_dim": 16}
for value, names in {
    16: "n_embd n_inner embed_dim d_inner dff emb_dim dim_model dim_ff d_embed true_hidden_size "
    "intra_bottleneck_size feed_forward_size out_hidden_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size ffn_hidden_size "
    "attention_hidden_size lru_width dense_intermediate_size input_embedding_size entity_emb_size "
    "output_embedding_size hidden_size_per_layer_input decoder_hidden_size mm_embed_dim "
    "decoder_intermediate_size encoder_hidden_size text_hidden_size vision_output_dim "
    "xvector_output_dim conv_channels",
    8: "kv_lora_rank q_lora_rank v_head_dim d_head attention_head_size dim_head kv_channels "
    "linear_key_head_dim linear_value_head_dim global_head_dim index_head_dim",
    4: "qk_rope_head_dim qk_nope_head_dim rotary_dim n_routed_experts moe_num_experts",
    2: "n_layer n_layers num_layers depth n_head n_heads num_heads attention_heads moe_k moe_topk "
    "linear_num_key_heads linear_num_value_heads num_encoder_attention_heads index_n_heads "
    "num_decoder_attention_heads decoder_num_attention_heads num_kv_heads",
    1: "n_group topk_group first_k_dense_replace num_encoder_layers decoder_num_hidden_layers "
    "l_layers x_layers r_layers speech_encoder_layers t2u_encoder_layers t2u_decoder_layers",
    VOCABULARY: "src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size t2u_vocab_size",
}.items():
    SMALLER |= dict.fromkeys(names.split(), value)
SMALLER |= families.TINY
SMALLER |= {"encoder_stride": 8, "mamba_chunk_size": 8, "mamba_n_groups": 1, "n_shared_experts": 1}
# By model type.
SPECIAL = {
    "funnel": {"block_sizes": [1, 1]},
    "bamba|granitemoehybrid|falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_ssm": 32},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "zamba2?": {"attention_hidden_size": 32, "attention_head_dim": 16, "kv_channels": 8},
    "zamba2": {"chunk_size": 8, "n_mamba_heads": 4, "mamba_headdim": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 24, "channel_shrink_ratio": 1},
    "layoutlmv3": {"hidden_size": 24, "coordinate_size": 4, "shape_size": 4, "visual_embed": False},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 16},
    "roc_bert": {"enable_shape": False, "enable_pronunciation": False},
    "swin(v2)?|donut-swin": {"num_heads": [2], "depths": [1], "window_size": 2},
    "perceiver": {"d_latents": 16, "num_latents": 4, "num_self_attends_per_block": 1},
}
_HEADS = [name for name in SMALLER if re.search("heads?$|head_dim|head_size|_rank|d_kv", name)]
_LAYERS = [name for name in SMALLER if re.search("layers?$|depth", name)]
# Configs tie their sizes together in many ways. These are tried in turn: what to leave as it is.
KEPT = ([], _LAYERS, ["image_size", "patch_size"], _HEADS, [*_HEADS, *_LAYERS])


class Unbuilt(Exception):
    """A class does not build and run at a tiny size."""


def names():
    """Return the names of the classes that may have a head. None of them is imported yet."""
    exported = transformers._class_to_module
    return sorted(
        name
        for name, module in exported.items()
        if ".modeling_" in module and ".auto." not in module and re.search(HEADS, name)
        if name[0].isupper() and "PreTrainedModel" not in name
    )


def takes_targets(kind):
    arguments = inspect.signature(kind.forward).parameters
    targets = {"labels", "start_positions", "return_loss", "bool_masked_pos", "noise"}
    return issubclass(kind, transformers.PreTrainedModel) and bool(targets & arguments.keys())


def _options(config, kept):
    """Return the arguments that make a config like this one small, with its parts."""
    options = {}
    for name in {*vars(config), *config.attribute_map} & SMALLER.keys() - set(kept):
        value = getattr(config, name, None)
        is_derived = value is None and name.endswith(("size", "dim")) and name != "vocab_size"
        if isinstance(value, (int, float)) or (value is None and not is_derived):
            options[config.attribute_map.get(name, name)] = SMALLER[name]
    for name, part in vars(config).items():
        if isinstance(part, transformers.PretrainedConfig):
            options[name] = _options(part, kept) | {"model_type": part.model_type}
    if config.model_type == "funnel":  # it counts its layers in blocks
        options = {name: options[name] for name in options.keys() - _LAYERS}
    if "qk_rope_head_dim" in options and "head_dim" in options:
        options["head_dim"] = options["qk_rope_head_dim"]
    if config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    if "conv_dim" in vars(config):
        options |= families._AUDIO
    if "hidden_sizes" in vars(config) and "depths" in vars(config):
        options["depths"] = [1] * len(config.depths)
        options["hidden_sizes"] = [40] * len(config.hidden_sizes)
    if isinstance(getattr(config, "attention_window", None), int):
        options["attention_window"] = 4
    if getattr(config, "languages", None):
        options["default_language"] = config.languages[0]
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in rope or re.search("vl|glm4v|omni|ocr", config.model_type):
        options["rope_parameters"] = {"rope_theta": 1e4, **rope, "mrope_section": [2, 1, 1]}
    for pattern, special in SPECIAL.items():
        options |= special if re.fullmatch(pattern, config.model_type) else {}
    return options


def _configs(kind):
    if "EncoderDecoder" in kind.__name__:
        encoder = {"Speech": "wav2vec2", "Vision": "vit"}.get(kind.__name__[:6], "bert")
        usual = transformers.AutoConfig.for_model(encoder)
        config = kind.config_class.from_encoder_decoder_configs(
            type(usual)(**_options(usual, [])), families.config_of("bert")
        )
        config.pad_token_id, config.decoder_start_token_id = 0, 1
        yield config
        return
    usual = kind.config_class()
    for kept in KEPT:
        with contextlib.suppress(Exception):
            config = kind.config_class(**_options(usual, kept))
            config.num_labels = 2 if "Question" in kind.__name__ else CLASSES
            config.use_cache = False
            yield config
    with contextlib.suppress(Exception):
        yield families.config_of(usual.model_type)


def _token_labels(classes, width=WIDTH):
    """Rows of very different counts. All have a first label, which only some models predict."""
    labels = torch.randint(min(3, classes - 1), classes, (ROWS, width))
    for row, count in enumerate((2, width, 3, width - 2, 5)):
        labels[row, count:] = IGNORED
    return labels


def _targets(model, inputs):
    """Yield each kind of target that this model's head may take."""
    name = type(model).__name__
    classes = torch.tensor([0, IGNORED, 1, 1, 0])
    if "PreTraining" in name or "MaskedImage" in name:
        for second in ("next_sentence_label", "sentence_order_label", "sentence_image_labels"):
            yield {"labels": _token_labels(VOCABULARY), second: classes.clamp(min=0)}
        patches = torch.arange(16) < torch.tensor([2, 16, 3, 9, 5])[:, None]
        yield {"labels": torch.randint(2, (ROWS, WIDTH))}
        yield from ({"bool_masked_pos": patches}, {"noise": torch.rand(ROWS, 16)})
    elif "QuestionAnswering" in name:
        starts = torch.tensor([1, 99, 2, 3, 4])
        yield {"start_positions": starts, "end_positions": starts + 1}
        yield {"start_positions": starts % 7, "end_positions": starts % 5}
        yield from ({"labels": classes}, {"labels": torch.rand(ROWS, CLASSES)})
        yield {"labels": _token_labels(VOCABULARY), "decoder_input_ids": inputs.get("input_ids")}
    elif "Segmentation" in name:
        pixels = _token_labels(CLASSES, 32)[:, None].repeat(1, 32, 1)
        yield {"labels": pixels.masked_fill(pixels == IGNORED, 255)}
    elif "Frame" in name:
        with contextlib.suppress(Exception):  # these inputs are not its kind
            frames = model(**inputs).logits.shape[:2]
            yield {"labels": torch.eye(CLASSES)[torch.randint(CLASSES, frames)]}
    elif "Token" in name:
        yield {"labels": _token_labels(CLASSES)}
    elif re.search("Classification|Choice|Sentence|XVector|Reasoning", name):
        yield {"labels": classes}
        yield {"labels": classes.clamp(min=0)}
    elif re.search(r"(CLIP\w*|Siglip2?)Model", name):
        yield {"return_loss": True}
    else:
        yield {"labels": _token_labels(VOCABULARY, 6 if "CTC" in name else WIDTH)}


def _inputs(model):
    """Yield ways to feed a model, the simplest first."""
    config = model.config
    parts = [config, *(p for p in vars(config).values() if hasattr(p, "model_type"))]

    def setting(*names, otherwise):
        found = (getattr(part, name, None) for part in parts for name in names)
        return next((each for each in found if isinstance(each, int)), otherwise)

    side, bins = setting("image_size", otherwise=32), setting("num_mel_bins", otherwise=80)
    ids = torch.randint(8, VOCABULARY - 1, (ROWS, WIDTH))
    ids[:, -1] = 2  # some classifiers look for the end of the text
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "MultipleChoice" in type(model).__name__:
        text = {name: part[:, None].repeat(1, 2, 1) for name, part in text.items()}
        text["input_ids"][:, 1, 0] = 7
    image = {"pixel_values": torch.randn(ROWS, 3, side, side)}
    frames = 2 * setting("max_source_positions", otherwise=100)
    features = setting("input_feat_per_channel", "feature_projection_input_dim", otherwise=bins)
    yield from (text, image, text | image, {"input_values": torch.randn(ROWS, 1600)})
    yield text | {"entity_ids": ids[:, :2], "entity_position_ids": ids[:, :2, None] % WIDTH}
    yield from (
        text | {"global_attention_mask": torch.zeros_like(text["input_ids"])},
        {"input_ids": ids},
    )
    yield {"input_features": torch.randn(ROWS, 200, features)}
    yield {"input_features": torch.randn(ROWS, bins, min(frames, 3000))}
    yield {
        "input_features": torch.randn(ROWS, 200, features),
        "attention_mask": torch.ones(ROWS, 200),
    }
    video = torch.randn(ROWS, setting("num_frames", otherwise=2), 3, side, side)
    yield from ({"pixel_values": video}, {"pixel_values_videos": video})
    yield text | {"visual_feats": torch.randn(ROWS, 2, 2048), "visual_pos": torch.rand(ROWS, 2, 4)}
    seen = {
        "visual_embeds": torch.randn(ROWS, 1, 512),
        "visual_attention_mask": torch.ones(ROWS, 1),
    }
    yield text | seen
    yield {
        "flattened_patches": torch.rand(
            ROWS, 4, 2 + setting("patch_embed_hidden_size", otherwise=0)
        )
    }


def built(kind):
    """Return a tiny model of this class in evaluation mode, and a batch that gives it a loss."""
    reasons = []
    arguments = inspect.signature(kind.forward).parameters
    try:
        configs = list(_configs(kind))
    except Exception as error:
        raise Unbuilt(f"{error!r:.150}") from error
    for config in configs:
        try:
            with torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if kind(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config).eval()
        except Exception as error:
            reasons.append(f"{error!r:.150}")
            continue
        for inputs in _inputs(model):
            if not inputs.keys() - {"attention_mask"} <= arguments.keys():
                continue
            inputs = {name: inputs[name] for name in inputs.keys() & arguments.keys()}
            for targets in _targets(model, inputs):
                try:
                    if targets.keys() <= arguments.keys() and _has_loss(model, inputs | targets):
                        return model, inputs | targets
                except Exception as error:
                    reasons.append(f"{error!r:.150}")
    raise Unbuilt(reasons[0] if reasons else "no config is small enough, or no input fits")


def _has_loss(model, batch):
    loss = model(**copy.deepcopy(batch))["loss"]
    if not (loss.requires_grad and loss.isfinite().all()):
        return False
    # In evaluation mode, some models refuse a backward pass, or a second one.
    loss.sum().backward()
    model(**copy.deepcopy(batch))["loss"].sum().backward()
    model.zero_grad()
    return True
