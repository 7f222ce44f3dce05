"""Random FLUX pipelines on disk, and what diffusers draws with them."""

from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

SAMPLES = Path(__file__).parents[2] / "samples"
SHAPES = SAMPLES / "shapes"


def _unsettle(model):
    """Gains of one and biases of zero would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 10
    return model.eval()


def random_pipeline(dev=True, heads=2, head_width=32, axes=(8, 12, 12), levels=(16, 24), **t5):
    clip_tokenizer = transformers.CLIPTokenizer.from_pretrained(SHAPES / "tokenizer")
    t5_tokenizer = transformers.AutoTokenizer.from_pretrained(
        SHAPES / "tokenizer_2", model_max_length=200
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=len(clip_tokenizer),
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=2,
        hidden_act="quick_gelu" if dev else "gelu",
    )
    t5 = {"feed_forward_proj": "gated-gelu"} | t5
    t5 = transformers.T5Config(
        vocab_size=len(t5_tokenizer), d_model=40, d_kv=8, d_ff=72, num_layers=2, num_heads=3, **t5
    )
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=head_width,
        num_attention_heads=heads,
        joint_attention_dim=40,
        pooled_projection_dim=48,
        guidance_embeds=dev,
        axes_dims_rope=axes,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=levels,
        down_block_types=["DownEncoderBlock2D"] * len(levels),
        up_block_types=["UpDecoderBlock2D"] * len(levels),
        norm_num_groups=4,
        use_quant_conv=not dev,
        use_post_quant_conv=not dev,
        scaling_factor=1.5,
        shift_factor=0.1,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=dev, shift=3)
    pipeline = diffusers.FluxPipeline(
        scheduler,
        _unsettle(vae),
        _unsettle(transformers.CLIPTextModel(clip)),
        clip_tokenizer,
        _unsettle(transformers.T5EncoderModel(t5)),
        t5_tokenizer,
        _unsettle(transformer),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_pipeline(folder):
    pipeline = diffusers.FluxPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, prompt, width, height, steps, seed=0, guidance=3.5, length=None):
    (image,) = pipeline(
        prompt,
        width=width,
        height=height,
        num_inference_steps=steps,
        guidance_scale=guidance,
        max_sequence_length=length or pipeline.tokenizer_2.model_max_length,
        generator=torch.Generator().manual_seed(seed),
    ).images
    return np.asarray(image)


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def psnr(a, b):
    """In dB."""
    assert a.shape == b.shape
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))


def bfl_names(tensors):
    """A diffusers FLUX transformer's tensors in BFL's layout, by the published correspondence."""
    tensors, result = dict(tensors), {}

    def move(name, *parts):
        for leaf in ("weight", "bias"):
            if f"{parts[0]}.{leaf}" in tensors:
                own = "scale" if name.endswith("_norm") else leaf
                result[f"{name}.{own}"] = torch.cat([tensors.pop(f"{p}.{leaf}") for p in parts])

    move("img_in", "x_embedder")
    move("txt_in", "context_embedder")
    for name, other in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance")):
        move(f"{name}_in.in_layer", f"time_text_embed.{other}_embedder.linear_1")
        move(f"{name}_in.out_layer", f"time_text_embed.{other}_embedder.linear_2")
    move("final_layer.linear", "proj_out")
    for leaf in ("weight", "bias"):
        scale, shift = tensors.pop(f"norm_out.linear.{leaf}").chunk(2)
        result[f"final_layer.adaLN_modulation.1.{leaf}"] = torch.cat([shift, scale])
    for i in range(8):
        for stream, context, qkv, norm, out in (
            ("img", "", "to_{}", "norm_{}", "to_out.0"),
            ("txt", "_context", "add_{}_proj", "norm_added_{}", "to_add_out"),
        ):
            new, old = f"double_blocks.{i}.{stream}", f"transformer_blocks.{i}"
            move(f"{new}_mod.lin", f"{old}.norm1{context}.linear")
            move(f"{new}_attn.qkv", *(f"{old}.attn.{qkv.format(x)}" for x in "qkv"))
            move(f"{new}_attn.norm.query_norm", f"{old}.attn.{norm.format('q')}")
            move(f"{new}_attn.norm.key_norm", f"{old}.attn.{norm.format('k')}")
            move(f"{new}_attn.proj", f"{old}.attn.{out}")
            move(f"{new}_mlp.0", f"{old}.ff{context}.net.0.proj")
            move(f"{new}_mlp.2", f"{old}.ff{context}.net.2")
        new, old = f"single_blocks.{i}", f"single_transformer_blocks.{i}"
        move(f"{new}.modulation.lin", f"{old}.norm.linear")
        move(f"{new}.linear1", *(f"{old}.attn.to_{x}" for x in "qkv"), f"{old}.proj_mlp")
        move(f"{new}.norm.query_norm", f"{old}.attn.norm_q")
        move(f"{new}.norm.key_norm", f"{old}.attn.norm_k")
        move(f"{new}.linear2", f"{old}.proj_out")
    assert not tensors
    return result
