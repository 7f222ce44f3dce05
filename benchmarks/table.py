"""Running cases, and printing their rows."""

import argparse
import dataclasses
import gc
import json
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import diffusers
import torch
import transformers

from harness import HEADINGS, WIDTHS, Case, table_line


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--only", nargs="+", metavar="CASE", help="targets, or parts of cases' names"
    )
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--full", action="store_true", help="add the largest sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    return parser


def _is_chosen(case: Case, arguments: argparse.Namespace) -> bool:
    if arguments.only is None:
        return arguments.full or not case.full_only
    return any(
        part.lower() in case.name.lower()
        if len(part) > 3
        else part.upper() == case.target and (arguments.full or not case.full_only)
        for part in arguments.only
    )


def run_cases(cases: Sequence[Case], arguments: argparse.Namespace, machine: str) -> int:
    """Returns the exit status. A case that fails does not stop the others."""
    chosen = [case for case in cases if _is_chosen(case, arguments)]
    if arguments.list or not chosen:
        print(*(f"{c.target:4}{c.name}{' (--full)' * c.full_only}" for c in cases), sep="\n")
        return 0 if arguments.list else 2
    diffusers.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_grad_enabled(False)

    versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
    print(f"{machine}, {versions}. Random weights.\n")
    print(table_line(HEADINGS), table_line(["-" * width for width in WIDTHS]), sep="\n")
    rows, status = [], 0
    for case in chosen:
        torch.manual_seed(0)
        try:
            for row in case.measure():
                print(table_line([case.target, *row.cells()]), flush=True)
                rows.append({"target": case.target, **dataclasses.asdict(row)})
        except Exception:
            traceback.print_exc()
            status = 1
        gc.collect()
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2))
    return status
