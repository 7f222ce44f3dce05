"""The two style LoRAs, trained with PEFT and saved in two spellings."""

from pathlib import Path

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from .fitting import fit
from .flow import FlowLoss, embed_prompts

Tensors = dict[str, torch.Tensor]

_RANKS = {"outline": 16, "stripes": 8}
_KOHYA_ALPHA = 4  # Not the rank, so that a loader which ignores alpha shows it.
_STEPS = {"outline": 2000, "stripes": 600}
_PICTURES_PER_SCENE = 8

_DOUBLE_LAYERS = {
    "img_mod_lin": ["norm1.linear"],
    "img_attn_qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn_proj": ["attn.to_out.0"],
    "img_mlp_0": ["ff.net.0.proj"],
    "img_mlp_2": ["ff.net.2"],
    "txt_attn_qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
}
_SINGLE_LAYERS = {
    "modulation_lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
}


def _layers(model: FluxTransformer2DModel) -> dict[str, list[str]]:
    """Maps kohya's name of each adapted BFL layer to the diffusers modules that hold its rows."""
    return {
        f"lora_unet_{bfl_blocks}_{index}_{layer}": [f"{blocks}.{index}.{part}" for part in parts]
        for bfl_blocks, blocks, layers in (
            ("double_blocks", "transformer_blocks", _DOUBLE_LAYERS),
            ("single_blocks", "single_transformer_blocks", _SINGLE_LAYERS),
        )
        for index in range(len(getattr(model, blocks)))
        for layer, parts in layers.items()
    }


def _train_factors(style: str, model: FluxTransformer2DModel, loss: FlowLoss) -> Tensors:
    fit(style, model.parameters(), loss, _STEPS[style], rate=6e-3)
    factors = get_peft_model_state_dict(model)
    return {key: factor.bfloat16() for key, factor in factors.items()}


def _diffusers_lora(style: str, model: FluxTransformer2DModel, loss: FlowLoss) -> Tensors:
    modules = [module for parts in _layers(model).values() for module in parts]
    model.add_adapter(LoraConfig(r=_RANKS[style], lora_alpha=_RANKS[style], target_modules=modules))
    factors = _train_factors(style, model, loss)
    return {f"transformer.{key}": factor for key, factor in factors.items()}


def _kohya_lora(style: str, model: FluxTransformer2DModel, loss: FlowLoss) -> Tensors:
    # diffusers splits a kohya `linear1` at FLUX.1's own width, so it could not load that layer.
    layers = {name: parts for name, parts in _layers(model).items() if "linear1" not in name}
    modules = [module for parts in layers.values() for module in parts]
    model.add_adapter(LoraConfig(r=_RANKS[style], lora_alpha=_KOHYA_ALPHA, target_modules=modules))
    for first, *others in layers.values():  # A fused layer has one down factor for all its parts.
        for other in others:
            model.get_submodule(other).lora_A.default = model.get_submodule(first).lora_A.default
    factors = _train_factors(style, model, loss)
    tensors = {}
    for name, parts in layers.items():
        ups = [factors[f"{part}.lora_B.weight"] for part in parts]
        tensors[f"{name}.lora_down.weight"] = factors[f"{parts[0]}.lora_A.weight"]
        tensors[f"{name}.lora_up.weight"] = torch.cat(ups)
        tensors[f"{name}.alpha"] = torch.tensor(_KOHYA_ALPHA, dtype=torch.bfloat16)
    return tensors


def train(pipeline_folder: Path) -> None:
    embeddings = None
    for style, make_lora in (("outline", _diffusers_lora), ("stripes", _kohya_lora)):
        pipeline = FluxPipeline.from_pretrained(pipeline_folder, dtype=torch.float32)
        embeddings = embeddings or embed_prompts(pipeline)
        loss = FlowLoss(pipeline, embeddings, style, _PICTURES_PER_SCENE)
        tensors = make_lora(style, pipeline.transformer, loss)
        save_file(tensors, pipeline_folder.parent / f"{style}.safetensors", {"format": "pt"})
