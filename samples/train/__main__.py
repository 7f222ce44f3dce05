"""Makes the sample: `python -m samples.train [STAGE ...]`.

Each stage is seeded on its own and reads the earlier ones from disk, so one can be redone alone.
"""

import argparse
import importlib
import random
from pathlib import Path

import torch

STAGES = ("vae", "text", "transformer", "loras")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parents[1],
        help="the folder that receives shapes/ and the LoRAs (default: samples/)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"unknown stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    torch.set_num_threads(1)  # The order of summation, and so the weights, depend on the count.
    for seed, name in enumerate(STAGES):
        if name in (arguments.stages or STAGES):
            stage = importlib.import_module(f".{name}", __package__)
            random.seed(seed)
            torch.manual_seed(seed)
            stage.train(arguments.output / "shapes")


if __name__ == "__main__":
    main()
