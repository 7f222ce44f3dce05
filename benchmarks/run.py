"""Times Flyweight beside its peers, on random weights at real sizes."""

import argparse
import dataclasses
import json
import warnings
from pathlib import Path

import diffusers
import torch

import adapter_changes
import flux_slice
import flyweight as fw
import linear_layers
import streaming
from harness import HEADINGS, WIDTHS, table_line

TARGETS = {
    "P1": flux_slice.against_casting,
    "P2": flux_slice.against_resident,
    "P3": linear_layers.many_rows,
    "P4": linear_layers.few_rows,
    "P5": flux_slice.live_loras,
    "P6": adapter_changes.adding,
    "P7": adapter_changes.merging,
    "P8": streaming.within_a_budget,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, type=str.upper, default=list(TARGETS))
    parser.add_argument("--full", action="store_true", help="add the largest sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    arguments = parser.parse_args()
    diffusers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    kernel = fw.storage(torch.nn.Module()).kernel
    print(
        f"{kernel}, torch {torch.__version__}, diffusers {diffusers.__version__}. Random weights.\n"
    )
    print(table_line(HEADINGS), table_line(["-" * width for width in WIDTHS]), sep="\n")
    rows = []
    for target in arguments.only:
        for row in TARGETS[target](arguments.full):
            print(table_line(row.cells()), flush=True)
            rows.append(dataclasses.asdict(row))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
