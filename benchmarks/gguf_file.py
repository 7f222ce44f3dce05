"""Writing GGUF files for benchmarks to read."""

from collections.abc import Iterable
from pathlib import Path

import gguf
from torch import Tensor


def write_gguf(path: Path, tensors: Iterable[tuple[str, Tensor, str | None]]) -> Path:
    """Each is a name, values and None; or a name, the bytes of each row and their type's name."""
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor, format in tensors:
        kind = gguf.GGMLQuantizationType[format] if format else None
        writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
