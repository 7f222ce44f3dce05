#include "bindings.h"
#include "flyweight/adapters/merge.h"
#include "flyweight/io/text.h"

namespace flyweight::python {
namespace {

using KeyConverter = decltype(ReadOptions::convert_key);
using TensorSets = std::vector<std::map<std::string, at::Tensor>>;

/// Passes progress on, and lets Ctrl-C stop the work.
Progress interruptible(const Progress& progress) {
  return [&progress](std::int64_t done, std::int64_t total) {
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (progress) progress(done, total);
  };
}

template <class Source>
Adapter read_from(const Source& source, const KeyConverter& convert_key, const Progress& progress) {
  return read_adapter(source, {convert_key, interruptible(progress)});
}

void bind_reports(py::module_& module) {
  py::class_<AdapterReport>(module, "AdapterReport")
      .def_readonly("applied", &AdapterReport::applied)
      .def_readonly("skipped", &AdapterReport::skipped)
      .def_readonly("parameters", &AdapterReport::parameters)
      .def_readonly("algebras", &AdapterReport::algebras)
      .def_readonly("ranks", &AdapterReport::ranks)
      .def_readonly("scales", &AdapterReport::scales)
      .def_readonly("notes", &AdapterReport::notes)
      .def_readonly("warnings", &AdapterReport::warnings)
      .def("problems", [](const AdapterReport& r) { return printable(r.problems()); })
      .def("text", [](const AdapterReport& r) { return printable(r.text()); });
  py::class_<MergeQuality>(module, "MergeQuality")
      .def_property_readonly("kept", &MergeQuality::kept)
      .def_property_readonly("noise", &MergeQuality::noise)
      .def("__add__", [](MergeQuality a, const MergeQuality& b) { return a += b; })
      .def("text", &MergeQuality::text);
}

}  // namespace

void bind_adapters(py::module_& module) {
  bind_reports(module);
  py::class_<Adapter>(module, "Adapter")
      .def_static("from_file", read_from<std::filesystem::path>, WithoutGil())
      .def_static("from_tensors", read_from<TensorSets>, WithoutGil())
      .def(
          "bind",
          [](const Adapter& adapter, const std::vector<ParameterInfo>& parameters,
             const std::vector<std::string>& component_names, bool strict) {
            std::vector<Component> components;
            components.reserve(component_names.size());
            for (const std::string& name : component_names) {
              components.push_back({name, name.empty() ? name : name + "."});
            }
            return bind_adapter(adapter, parameters, components,
                                strict ? Matching::kAll : Matching::kSome);
          },
          WithoutGil());
  py::class_<BoundAdapter>(module, "BoundAdapter")
      .def_readonly("report", &BoundAdapter::report)
      .def(
          "attach",
          [](const BoundAdapter& bound, const SharedStrength& strength,
             const LiveWeights& weights) { attach(bound.patches, strength, weights); },
          WithoutGil());

  module.def(
      "merge_all",
      [](const LiveWeights& weights, const std::optional<std::string>& rounding,
         const Progress& progress) {
        return merge_all(weights,
                         rounding ? std::optional(parse_rounding(*rounding)) : std::nullopt,
                         interruptible(progress));
      },
      WithoutGil());
}

}  // namespace flyweight::python
