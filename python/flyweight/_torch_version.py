"""Refuses, on import, a torch that the extension was not built for."""

import torch

from _flyweight_start import require_torch_of_build

require_torch_of_build(torch.__version__)
