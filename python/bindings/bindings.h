#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

namespace flyweight::python {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_weights(py::module_& module);
void bind_files(py::module_& module);
void bind_adapters(py::module_& module);
void bind_memory(py::module_& module);
void bind_fused(py::module_& module);
void bind_text(py::module_& module);

}  // namespace flyweight::python
