#include "bindings.h"
#include "cli/main.h"
#include "flyweight/io/file.h"
#include "flyweight/io/text.h"
#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/ops/attention.h"
#include "flyweight/quant/devices.h"

namespace flyweight::python {
namespace {

/// Messages quote names from files, which may be anything.
void raise(PyObject* type, const c10::Error& error) {
  py::set_error(type, printable(error.msg()).c_str());
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const std::filesystem::filesystem_error& error) {
    py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), printable(reason_of(error)),
                                                py::str(py::cast(error.path1()))));
  } catch (const c10::ValueError& error) {
    raise(PyExc_ValueError, error);
  } catch (const c10::Error& error) {
    raise(PyExc_RuntimeError, error);
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(translate);
  bind_weights(module);
  bind_files(module);
  bind_adapters(module);
  bind_memory(module);
  bind_fused(module);
  bind_text(module);
  module.def("attention_on_cpu", attention_on_cpu, WithoutGil());
  module.def("instruction_set", [] { return kernels::current_instruction_set().name(); });
  module.def("cuda_capability", cuda_capability);
  module.def("size_text", size_text);
  module.def("some_of",
             [](const std::vector<std::string>& names) { return printable(some_of(names)); });
  module.def("run_command", cli::run, WithoutGil());
}

}  // namespace flyweight::python
