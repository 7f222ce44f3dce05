"""Tiny checkpoints under their authors' names, and what diffusers' converters make of them."""

import re
import types

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils as converters

import tiny_models


def renamed(model, rules):
    """Random tensors under a model's names after these substitutions. The converters check them."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        tensors[name] = torch.randn_like(tensor) / 10
    return tensors


def layers(shapes):
    tensors = {}
    for name, shape in shapes.items():
        tensors |= {
            f"{name}.weight": torch.randn(shape) / 10,
            f"{name}.bias": torch.randn(shape[0]),
        }
    return tensors


def bfl_flux(width=64):
    shapes = {
        "img_in": (width, 16),
        "txt_in": (width, 48),
        "final_layer.linear": (16, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    for name, inputs in (("time", 256), ("guidance", 256), ("vector", 24)):
        shapes |= {f"{name}_in.in_layer": (width, inputs), f"{name}_in.out_layer": (width, width)}
    norms = [f"single_blocks.{i}" for i in range(2)]
    for block in norms:
        shapes[f"{block}.modulation.lin"] = (3 * width, width)
        shapes[f"{block}.linear1"] = (7 * width, width)
        shapes[f"{block}.linear2"] = (width, 5 * width)
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        norms.append(f"{stream}_attn")
        for name, times in (("mod.lin", 6), ("attn.qkv", 3), ("attn.proj", 1), ("mlp.0", 4)):
            shapes[f"{stream}_{name}"] = (times * width, width)
        shapes[f"{stream}_mlp.2"] = (width, 4 * width)
    scales = [f"{name}.norm.{side}_norm.scale" for name in norms for side in ("query", "key")]
    return layers(shapes) | {name: torch.rand(32) + 0.5 for name in scales}


def convert_flux(tensors):
    """The converter has FLUX.1's width as a constant."""
    function = converters.convert_flux_transformer_checkpoint_to_diffusers
    width = len(tensors["img_in.bias"])
    constants = tuple(width if value == 3072 else value for value in function.__code__.co_consts)
    code = function.__code__.replace(co_consts=constants)
    return types.FunctionType(code, function.__globals__)(dict(tensors))


def flux():
    original = bfl_flux()
    return tiny_models.flux, original, convert_flux(original)


def wan():
    def build():
        changes = {"image_dim": 24, "added_kv_proj_dim": 72}
        return diffusers.WanTransformer3DModel.from_config({**tiny_models.wan().config, **changes})

    image = "condition_embedder.image_embedder."
    rules = [
        (r"condition_embedder.(time|text)_embedder.linear_1", r"\1_embedding.0"),
        (r"condition_embedder.(time|text)_embedder.linear_2", r"\1_embedding.2"),
        ("condition_embedder.time_proj", "time_projection.1"),
        (image + "norm1", "img_emb.proj.0"),
        (image + "ff.net.0.proj", "img_emb.proj.1"),
        (image + "ff.net.2", "img_emb.proj.3"),
        (image + "norm2", "img_emb.proj.4"),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        ("to_out.0", "o"),
        ("to_([qkv])", r"\1"),
        ("add_([kv])_proj", r"\1_img"),
        ("norm_added_k", "norm_k_img"),
        ("norm2", "norm3"),
        (r"net\.(\d)(.proj)?", r"\1"),
        ("^scale_shift_table", "head.modulation"),
        ("scale_shift_table", "modulation"),
        ("^proj_out", "head.head"),
    ]
    original = renamed(build(), rules)
    return build, original, converters.convert_wan_transformer_to_diffusers(dict(original))


def unet(resnets=1, **changes):
    def build():
        config = {**tiny_models.unet().config, "layers_per_block": resnets, **changes}
        return diffusers.UNet2DConditionModel(**{k: v for k, v in config.items() if k[0] != "_"})

    model, step = build(), resnets + 1

    def block(found):
        way, level, kind, number = found[1], int(found[2]), found[3], int(found[4])
        if way == "down" and kind == "downsamplers":
            return f"input_blocks.{step * (level + 1)}.0.op"
        if kind == "upsamplers":
            place = 1 + hasattr(model.up_blocks[level], "attentions")
            return f"output_blocks.{step * level + resnets}.{place}.conv"
        side, first = ("input", 1) if way == "down" else ("output", 0)
        return f"{side}_blocks.{step * level + number + first}.{int(kind == 'attentions')}"

    rules = [
        (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
        (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
        ("conv1", "in_layers.2"),
        ("conv2", "out_layers.3"),
        ("time_emb_proj", "emb_layers.1"),
        ("conv_shortcut", "skip_connection"),
        (r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)(\.conv\b)?", block),
        (r"mid_block.resnets.(\d)", lambda found: f"middle_block.{2 * int(found[1])}"),
        ("mid_block.attentions.0", "middle_block.1"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
        (r"time_embedding.linear_(\d)", lambda found: f"time_embed.{2 * int(found[1]) - 2}"),
        (r"add_embedding.linear_(\d)", lambda found: f"label_emb.0.{2 * int(found[1]) - 2}"),
    ]
    original = renamed(model, rules)
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in original.items()}
    return build, original, converters.convert_ldm_unet_checkpoint(prefixed, model.config)


def sd_unet():
    """As in SD 1: its first upsampler follows no attention."""
    return unet(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )


def sdxl_unet():
    return unet(
        resnets=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )


def vae():
    def build():
        return diffusers.AutoencoderKL(
            block_out_channels=(4, 8, 12),
            down_block_types=["DownEncoderBlock2D"] * 3,
            up_block_types=["UpDecoderBlock2D"] * 3,
            norm_num_groups=2,
        )

    rules = [
        (r"up_blocks.(\d)", lambda found: f"up.{2 - int(found[1])}"),
        ("down_blocks", "down"),
        (r"mid_block.resnets.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]
    model = build()
    original = {
        n: t[..., None, None] if t.dim() == 2 else t for n, t in renamed(model, rules).items()
    }
    return build, original, converters.convert_ldm_vae_checkpoint(dict(original), model.config)


def open_clip():
    def build():
        config = tiny_models.clip().config
        config.projection_dim = 64
        return transformers.CLIPTextModelWithProjection(config)

    original = {
        "token_embedding.weight": torch.randn(1100, 64),
        "positional_embedding": torch.randn(77, 64),
        "text_projection": torch.randn(64, 64),
    } | layers({"ln_final": (64,)})
    for block in ("transformer.resblocks.0", "transformer.resblocks.1"):
        shapes = {"ln_1": (64,), "ln_2": (64,), "attn.out_proj": (64, 64)}
        shapes |= {"mlp.c_fc": (100, 64), "mlp.c_proj": (64, 100)}
        original |= layers({f"{block}.{name}": shape for name, shape in shapes.items()})
        original[f"{block}.attn.in_proj_weight"] = torch.randn(192, 64)
        original[f"{block}.attn.in_proj_bias"] = torch.randn(192)
    return build, original, converters.convert_open_clip_checkpoint(build(), original, prefix="")


ORIGINALS = {make.__name__: make for make in (flux, wan, sd_unet, sdxl_unet, vae, open_clip)}
