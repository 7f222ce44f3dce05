"""A linear layer in ggml, through its Python bindings."""

import ctypes
from typing import Any

import ggml
import torch
from torch import Tensor


def _type(format: str) -> Any:
    return getattr(ggml, f"GGML_TYPE_{format}")


def quantized(weight: Tensor, format: str) -> Tensor:
    """The bytes of each row of an f32 weight, as ggml stores it."""
    outputs, inputs = weight.shape
    rows = torch.empty(outputs, ggml.ggml_row_size(_type(format), inputs), dtype=torch.uint8)
    values = ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float))
    ggml.ggml_quantize_chunk(_type(format), values, rows.data_ptr(), 0, outputs, inputs, None)
    return rows


class GgmlLinear:
    """Multiplies one f32 input by each of `copies` copies of a weight in turn."""

    def __init__(self, rows: Tensor, x: Tensor, format: str, copies: int) -> None:
        outputs, (tokens, inputs) = len(rows), x.shape
        size = copies * (rows.nbytes + 4 * tokens * (outputs + inputs) + 2**20) + 2 * x.nbytes
        self._context = ggml.ggml_init(ggml.ggml_init_params(mem_size=size, mem_buffer=None))
        source = ggml.ggml_new_tensor_2d(self._context, ggml.GGML_TYPE_F32, inputs, tokens)
        ctypes.memmove(ggml.ggml_get_data(source), x.data_ptr(), x.nbytes)
        self._turns: list[tuple[Any, Any, Any]] = []
        for _ in range(copies):
            stored = ggml.ggml_new_tensor_2d(self._context, _type(format), inputs, outputs)
            ctypes.memmove(ggml.ggml_get_data(stored), rows.data_ptr(), rows.nbytes)
            product = ggml.ggml_mul_mat(self._context, stored, source)
            graph = ggml.ggml_new_graph(self._context)
            ggml.ggml_build_forward_expand(graph, product)
            plan = ggml.ggml_graph_plan(graph, torch.get_num_threads(), None)
            if not self._turns:
                self._work = (ctypes.c_uint8 * (plan.work_size + 1))()
            plan.work_data = self._work
            result = (ctypes.c_float * (tokens * outputs)).from_address(ggml.ggml_get_data(product))
            self._turns.append(
                (
                    graph,
                    ctypes.pointer(plan),
                    torch.frombuffer(result, dtype=torch.float32).view(tokens, outputs),
                )
            )

    def __call__(self) -> Tensor:
        graph, plan, result = turn = self._turns.pop(0)
        self._turns.append(turn)
        ggml.ggml_graph_compute(graph, plan)
        output: Tensor = result
        return output

    def __del__(self) -> None:
        ggml.ggml_free(self._context)
