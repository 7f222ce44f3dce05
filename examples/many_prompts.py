"""Spreads prompts over processes, on one machine or several.

    torchrun --nproc-per-node 2 examples/many_prompts.py FLUX_FOLDER "a red fox" "a blue whale"

Ranks on one machine share one copy of the weights, because `fw.load` maps them from the file. So
quantize once and save the result, instead of quantizing in each rank.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import FluxPipeline, FluxTransformer2DModel

import flyweight as fw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a diffusers FLUX pipeline")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--transformer", type=Path, help="its weights, as fw.save wrote them")
    parser.add_argument("--lora", type=Path)
    parser.add_argument("--ram", help="each rank's budget")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--output", type=Path, default=Path("out"))
    arguments = parser.parse_args()
    dist.init_process_group("gloo")  # the ranks exchange only file names

    with fw.empty():
        config = FluxTransformer2DModel.load_config(arguments.folder / "transformer")
        transformer = FluxTransformer2DModel.from_config(config).eval()
    fw.load(
        transformer, arguments.transformer or arguments.folder / "transformer", dtype=torch.bfloat16
    )
    pipe = FluxPipeline.from_pretrained(
        arguments.folder, transformer=transformer, torch_dtype=torch.bfloat16
    )
    if arguments.lora:
        fw.adapters(pipe).add(arguments.lora)
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    fw.place(pipe, devices=device, ram=arguments.ram)

    arguments.output.mkdir(exist_ok=True)
    written = []
    for index in range(dist.get_rank(), len(arguments.prompts), dist.get_world_size()):
        picture = pipe(
            arguments.prompts[index],
            width=arguments.size,
            height=arguments.size,
            num_inference_steps=arguments.steps,
            generator=torch.Generator().manual_seed(
                index
            ),  # the same picture whichever rank draws it
        ).images[0]
        written.append(arguments.output / f"{index}.png")
        picture.save(written[-1])

    by_rank: list[list[Path]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, written)
    if dist.get_rank() == 0:
        print(*sorted(path for paths in by_rank for path in paths), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
