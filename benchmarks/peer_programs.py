"""What a user would run in place of Flyweight's commands. Each imports only what it needs."""

import sys
from collections.abc import Callable


def diffusers_with_casting(folder: str, output: str, pixels: str, steps: str, dtype: str) -> None:
    import diffusers
    import torch

    compute = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    pipeline = diffusers.FluxPipeline.from_pretrained(folder, torch_dtype=compute)
    pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, compute)
    size = {"width": int(pixels), "height": int(pixels), "max_sequence_length": 256}
    pipeline("a fox", num_inference_steps=int(steps), **size).images[0].save(output)


def stable_diffusion_cpp(folder: str, output: str, pixels: str, steps: str, threads: str) -> None:
    from stable_diffusion_cpp import StableDiffusion

    parts = ("diffusion_model", "t5xxl", "clip_l", "vae")
    paths = {f"{part}_path": f"{folder}/{part}.gguf" for part in parts}
    model = StableDiffusion(**paths, vae_decode_only=True, n_threads=int(threads))
    size = {"width": int(pixels), "height": int(pixels)}
    model.generate_image("a fox", sample_steps=int(steps), cfg_scale=1, **size)[0].save(output)


def list_tensors(file: str) -> None:
    from safetensors import safe_open

    with safe_open(file, "numpy") as opened:
        names = opened.keys()
        print([(name, opened.get_slice(name).get_shape()) for name in names])


def merge(base: str, lora: str, output: str) -> None:
    from safetensors.torch import load_file, save_file

    tensors, factors = load_file(base), load_file(lora)
    for key, down in factors.items():
        if key.endswith(".lora_A.weight"):
            name = key.removeprefix("transformer.").replace(".lora_A", "")
            up = factors[key.replace("lora_A", "lora_B")]
            tensors[name] = tensors[name].float().addmm_(up.float(), down.float()).bfloat16()
    save_file(tensors, output)


if __name__ == "__main__":
    program: Callable[..., None] = globals()[sys.argv[1]]
    program(*sys.argv[2:])
