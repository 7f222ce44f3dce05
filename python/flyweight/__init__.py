"""Run PyTorch models from 8-bit weights, with any stack of live LoRAs."""

from importlib.metadata import version

from flyweight import _torch_version as _torch_version  # first: it guards the extension

# isort: split
from flyweight import _layers as _layers
from flyweight._checkpoints import load, save
from flyweight._empty import empty
from flyweight._guidance import bypass_guidance
from flyweight._place import place
from flyweight._placement import Plan, drain
from flyweight._quantize import quantize
from flyweight._reports import AdapterReport, AdapterWarning, MergeReport, StorageReport, storage
from flyweight._stack import AdapterStack, adapters
from flyweight._stored_tensor import StoredTensor

__version__ = version("flyweight")

__all__ = [
    "AdapterReport",
    "AdapterStack",
    "AdapterWarning",
    "MergeReport",
    "Plan",
    "StorageReport",
    "StoredTensor",
    "adapters",
    "bypass_guidance",
    "drain",
    "empty",
    "load",
    "place",
    "quantize",
    "save",
    "storage",
]
