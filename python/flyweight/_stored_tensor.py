"""A weight that lives in the C++ core and looks like an ordinary tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from flyweight import _core, _operators
from flyweight._read_only import read_only

aten = torch.ops.aten

Matmul = Literal["precise", "fast"]


class StoredTensor(Tensor):
    """Reports the shape, compute type and device of a weight; reading it gives the effective
    values, with live adapters included. Storage stays as it is whatever the tensor is cast to."""

    _handle: Tensor
    _stands_for: Tensor | None = None
    """The parameter that waits while adapters act on this one."""

    @staticmethod
    def __new__(
        cls: type[StoredTensor],
        handle: Tensor,
        shape: Any = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        **as_parameter: Any,
    ) -> StoredTensor:
        if shape is None:  # accelerate rebuilds parameters so, and would drop their adapters
            raise RuntimeError(
                "accelerate cannot offload Flyweight's weights. "
                "Use fw.place(model, vram=..., ram=...)."
            )
        # An inference tensor could never be used in training, or be a view of an ordinary one.
        with torch.inference_mode(False):
            tensor: StoredTensor = Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=device
            )
        tensor._handle = handle
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def format(self) -> str:
        """How it is stored, such as "fp8_e4m3"."""
        return stored_weight(self).format

    @property
    def stored_bytes(self) -> int:
        return stored_weight(self).stored_bytes

    def dequantize(self) -> Tensor:
        """The effective values, as an ordinary tensor of their own."""
        return decode(self, self.dtype, self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        kind = self.format if _is_real(self) else "traced"
        return f"StoredTensor({kind}, {list(self.shape)}, {self.dtype}, {self.device})"

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    def share_memory_(self) -> StoredTensor:
        return self  # nothing writes to a weight's memory, so a forked process shares it already

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    # safetensors and foreign kernels read raw memory. They get true values, in a copy that lives
    # as long as this object.

    def _materialized(self) -> Tensor:
        with torch.inference_mode(False):
            values = self.dequantize()
        kept: Tensor = self.__dict__.setdefault("_values", values)
        return kept.copy_(values)

    def data_ptr(self) -> int:
        return self._materialized().data_ptr()

    def storage(self) -> Any:
        return self._materialized()._typed_storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, arguments = self.__reduce_ex__(0)
        duplicate: Tensor = rebuild(*copy.deepcopy(arguments, memo))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        is_parameter = isinstance(self, nn.Parameter)
        return _rebuild, (live_weight(self), self.dtype, is_parameter, self.requires_grad)

    def _stable_hash_for_caching(self) -> str:
        return f"StoredTensor {list(self.shape)} {self.dtype} {self.device} {self.requires_grad}"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, torch.device]]:
        return ["_handle"], (self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[torch.dtype, torch.device], shape: Any, _: Any
    ) -> StoredTensor:
        return StoredTensor(inner["_handle"], shape, *context)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            handler = HANDLERS.get(func)
            if handler is not None:
                return handler(func, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return _succeeding(args[0], _recast(args[0], args[0].dtype, args[0].device))
        if func is aten._to_copy.default:
            return _to_copy(*args, **kwargs)
        # In inference mode, `to` and its like arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func._schema.is_mutable:
            return _run_writing(func, args, kwargs)
        if not func.is_view or not _is_real(args[0]):
            return _run_decoded(func, args, kwargs)
        with torch.inference_mode(False):
            return tree_map_only(Tensor, read_only, _run_decoded(func, args, kwargs))


def wrap(weight: _core.LiveWeight, dtype: torch.dtype) -> StoredTensor:
    return StoredTensor(_core.make_handle(weight), weight.shape, dtype, weight.stored.device)


def as_parameter(weight: _core.LiveWeight, dtype: torch.dtype) -> nn.Parameter:
    tensor: Any = wrap(weight, dtype)
    tensor._is_param = True  # all that nn.Parameter does to a subclass, without a second wrapper
    return cast(nn.Parameter, tensor)


def stored_parameter(cell: _core.WeightCell, dtype: torch.dtype) -> nn.Parameter:
    """A parameter with no adapters."""
    return as_parameter(_core.LiveWeight(cell), dtype)


def new_cell(
    old: Tensor, weight: _core.Weight, requested: _core.Quantization | None, matmul: Matmul | None
) -> _core.WeightCell:
    """For the weight that replaces `old`, whose settings stay unless they are given. `requested` is
    the format that later loads are converted to."""
    earlier = live_weight(old).cell if isinstance(old, StoredTensor) else _core.WeightCell(weight)
    return _core.WeightCell(weight, requested or earlier.requested, matmul or earlier.matmul)


def live_weight(tensor: Tensor) -> _core.LiveWeight:
    """The weight behind a stored tensor, or one that shares an ordinary tensor's memory."""
    if isinstance(tensor, StoredTensor):
        return _core.weight_of(tensor._handle)
    return _core.LiveWeight(_core.WeightCell(_core.Weight(tensor)))


def stored_weight(tensor: Tensor) -> _core.Weight:
    """What is stored: merged adapters are in it, and live ones are not."""
    return live_weight(tensor).stored


def _rebuild(
    weight: _core.LiveWeight, dtype: torch.dtype, is_parameter: bool, requires_grad: bool
) -> Tensor:
    tensor = as_parameter(weight, dtype) if is_parameter else wrap(weight, dtype)
    return tensor.requires_grad_(requires_grad)


def _is_real(tensor: StoredTensor) -> bool:
    return type(tensor._handle) is Tensor


def _recast(tensor: StoredTensor, dtype: torch.dtype, device: torch.device) -> StoredTensor:
    return StoredTensor(tensor._handle, tensor.shape, dtype, device)


def _succeeding(old: StoredTensor, new: StoredTensor) -> StoredTensor:
    """`Module.to` puts a converted, detached copy in a parameter's place."""
    if old._stands_for is not None:
        new._stands_for = old._stands_for
    return new


def decode(
    tensor: StoredTensor, dtype: torch.dtype, device: torch.device, borrow: bool = False
) -> Tensor:
    values: Tensor = _operators.decode(tensor._handle, tensor.shape, dtype, device, borrow)
    return values


def _to_copy(tensor: StoredTensor, **options: Any) -> Tensor:
    dtype = options.get("dtype") or tensor.dtype
    device = options.get("device") or tensor.device
    if not dtype.is_floating_point or dtype.itemsize == 1 or options.get("pin_memory"):
        copied: Tensor = aten._to_copy.default(tensor.dequantize(), **options)
        return copied
    if not _is_real(tensor):
        return _recast(tensor, dtype, device)
    # A copy has its own place for a base weight, so that a write to it leaves the original alone.
    device = torch.empty(0, device=device).device  # with the index that tensors report
    return _succeeding(tensor, wrap(live_weight(tensor).to(device), dtype))


def _run_decoded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(StoredTensor, StoredTensor.dequantize, (args, kwargs))
    return func(*args, **kwargs)


def _check_writable(tensor: StoredTensor, replaces_all: bool) -> None:
    live = live_weight(tensor)
    if live.merged is not None or live.shape != live.cell.weight.shape:
        raise RuntimeError(
            "This weight has adapters merged in or is widened by one. "
            "Remove them first, with fw.adapters(model)."
        )
    if not replaces_all and (live.edit_count or live.cell.weight.quantized):
        raise RuntimeError(
            f"This {tensor.format} weight cannot be changed in place: rounding would lose the "
            "change. For a LoRA, use fw.adapters(model).add(...) and, to fuse it, .merge(). "
            "If this was fuse_lora(), undo its part with unfuse_lora(). To replace the weight, use "
            "load_state_dict() or fw.load(); to train it, leave it out with fw.quantize(keep=...)."
        )


def _store(tensor: StoredTensor, values: Tensor) -> None:
    cell = live_weight(tensor).cell
    values = values if values.shape == tensor.shape else values.expand(tensor.shape)
    if isinstance(values, StoredTensor) and not live_weight(values).edit_count:
        source = stored_weight(values)
    else:
        values = values.dequantize() if isinstance(values, StoredTensor) else values
        source = _core.Weight(values if values.is_floating_point() else values.float())
    if source.quantized or cell.requested or cell.weight.quantized:
        cell.store(source.stored_like(cell.weight), cell.requested)
    else:  # as precise as an ordinary parameter of this compute type
        device = "cpu" if cell.weight.placed else tensor.device  # the next plan finds it a home
        cell.store(_core.Weight(source.decode(tensor.dtype).to(device)), None)


def _run_writing(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator that writes to an argument, and stores what it wrote to a weight."""
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    targets = [leaf for leaf in tree_leaves(written) if isinstance(leaf, StoredTensor)]
    if torch.Tag.inplace_view in func.tags and targets:
        raise RuntimeError(f"{func} cannot reshape a Flyweight weight in place.")
    for target in targets:
        # load_state_dict copies to the parameter. Fusing a LoRA copies to its `.data`.
        _check_writable(target, func is aten.copy_.default and isinstance(target, nn.Parameter))
    if targets and func is aten.copy_.default:
        _store(args[0], args[1])
        return args[0]
    decoded = {id(target): target.dequantize() for target in targets}
    args, kwargs = tree_map_only(StoredTensor, lambda t: decoded.get(id(t), t), (args, kwargs))
    result = _run_decoded(func, args, kwargs)
    for target in targets:
        _store(target, decoded[id(target)])
    originals = {id(decoded[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)


def _set_item(func: Callable[..., None], tensor: Tensor, index: Any, value: Any) -> None:
    if not isinstance(tensor, StoredTensor):
        return func(tensor, index, value)
    _check_writable(tensor, replaces_all=False)
    values = tensor.dequantize()
    values[index] = value
    return _store(tensor, values)


def _set_data(func: Callable[..., None], tensor: Tensor, value: Tensor) -> None:
    if not isinstance(tensor, StoredTensor):
        return func(tensor, value.dequantize())
    if not isinstance(value, StoredTensor):
        if value.itemsize == 1:
            raise RuntimeError(
                "A Flyweight weight cannot be cast to 8 bits. "
                "Use fw.quantize in place of layerwise casting."
            )
        resizes = value.shape != tensor.shape and not live_weight(tensor).edit_count
        _check_writable(tensor, replaces_all=resizes)
        value = wrap(live_weight(value), value.dtype)
    func(tensor, value)
    tensor._handle = value._handle
    tensor.__dict__.pop("_values", None)
    return None


def _set_requires_grad(
    func: Callable[..., Any], tensor: StoredTensor, requires_grad: bool = True
) -> Any:
    if tensor._stands_for is not None and isinstance(tensor, nn.Parameter):
        tensor._stands_for.requires_grad_(requires_grad)
    return func(tensor, requires_grad)


# What to do in place of a torch function that is given a stored tensor. Layers add theirs.
HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.__setitem__: _set_item,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _set_requires_grad,
}

torch.serialization.add_safe_globals(
    [_rebuild, _core.LiveWeight, _core.WeightCell, _core.Weight, _core.Quantization]
)
