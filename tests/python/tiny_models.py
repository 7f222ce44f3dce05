"""Tiny random models of real architectures, and a forward pass for each."""

import diffusers
import tokenizers
import torch
import transformers


def flux(**changes):
    config = {
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 2,
        "attention_head_dim": 32,
        "num_attention_heads": 2,
        "joint_attention_dim": 48,
        "pooled_projection_dim": 24,
        "guidance_embeds": True,
        "axes_dims_rope": (8, 12, 12),
    }
    return diffusers.FluxTransformer2DModel(**config | changes).eval()


def wan():
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=36,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        freq_dim=32,
        ffn_dim=100,
        num_layers=2,
        rope_max_seq_len=32,
    ).eval()


def wan_vae():
    return diffusers.AutoencoderKLWan(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    ).eval()


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    ).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=1100,
        d_model=64,
        d_kv=16,
        d_ff=100,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config).eval()


def clip(width=64):
    config = transformers.CLIPTextConfig(
        vocab_size=1100,
        hidden_size=width,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    return transformers.CLIPTextModel(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=1100,
        n_embd=64,
        n_layer=2,
        n_head=2,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).eval()


BUILDERS = {build.__name__: build for build in (flux, wan, wan_vae, unet, t5, clip, gpt2)}


def inputs(model):
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    match type(model).__name__:
        case "FluxTransformer2DModel":
            return {
                "hidden_states": noise(2, 20, model.config.in_channels),
                "encoder_hidden_states": noise(2, 7, model.config.joint_attention_dim),
                "pooled_projections": noise(2, model.config.pooled_projection_dim),
                "timestep": torch.tensor([0.5, 0.25]),
                "guidance": torch.tensor([3.5, 1.0]) if model.config.guidance_embeds else None,
                "img_ids": torch.arange(60.0).view(20, 3) % 5,
                "txt_ids": torch.zeros(7, 3),
            }
        case "WanTransformer3DModel":
            return {
                "hidden_states": noise(1, 4, 2, 8, 8),
                "timestep": torch.tensor([500]),
                "encoder_hidden_states": noise(1, 11, 32),
            }
        case "AutoencoderKLWan":
            return {"sample": noise(1, 3, 5, 16, 16)}
        case "UNet2DConditionModel":
            return {
                "sample": noise(1, 4, 8, 8),
                "timestep": 10,
                "encoder_hidden_states": noise(1, 11, 32),
            }
    return {"input_ids": torch.randint(3, 1100, (2, 13), generator=generator)}


@torch.no_grad()
def run(model, **changes):
    return model(**inputs(getattr(model, "_orig_mod", model)) | changes)[0]


def flux_pipeline():
    """Whole, from prompt to picture."""

    def tokenizer(length):
        words = {word: i for i, word in enumerate(["?", "pad", "end", "a", "red", "blue", "fox"])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="pad", model_max_length=length
        )

    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
    transformer = flux(joint_attention_dim=64, pooled_projection_dim=64)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(
        scheduler, vae, clip(), tokenizer(16), t5(), tokenizer(512), transformer
    )
