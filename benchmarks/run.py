"""Times Flyweight on the CPU beside its peers, on random weights at real sizes."""

import sys

import torch

import adapter_changes
import commands
import flux_slice
import flyweight as fw
import generation
import linear_layers
import other_models
import streaming
from table import parser_for, run_cases

_GROUPS = (
    flux_slice,
    linear_layers,
    adapter_changes,
    streaming,
    commands,
    generation,
    other_models,
)
_ORDER = [*(f"P{number}" for number in range(1, 11)), "M", "A", "F", "S"]

if __name__ == "__main__":
    cases = sorted((c for g in _GROUPS for c in g.CASES), key=lambda c: _ORDER.index(c.target))
    machine = fw.storage(torch.nn.Module()).kernel
    sys.exit(run_cases(cases, parser_for(__doc__).parse_args(), machine))
