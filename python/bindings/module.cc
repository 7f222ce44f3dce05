#include "bindings.h"
#include "cli/main.h"
#include "flyweight/io/text.h"
#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/ops/attention.h"

namespace flyweight::python {
namespace {

/// Messages quote names from files, which need not be UTF-8.
void raise(PyObject* type, const c10::Error& error) {
  const std::string& text = error.msg();
  py::set_error(type, py::reinterpret_steal<py::object>(
                          PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const std::filesystem::filesystem_error& error) {
    py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.code().message(),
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
  module.def("attention_on_cpu", attention_on_cpu, WithoutGil());
  module.def("instruction_set", [] { return kernels::current_instruction_set().name(); });
  module.def("size_text", size_text);
  module.def("some_of", [](const std::vector<std::string>& names) { return some_of(names); });
  module.def("run_command", cli::run, WithoutGil());
}

}  // namespace flyweight::python
