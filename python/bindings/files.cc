#include "bindings.h"
#include "flyweight/io/load.h"
#include "flyweight/io/weight_writer.h"

namespace flyweight::python {

void bind_files(py::module_& module) {
  py::class_<ModelLoader>(module, "ModelLoader")
      .def(py::init([](const std::filesystem::path& path, std::vector<ParameterInfo> parameters,
                       std::string model_prefix, bool mapped) {
        const py::gil_scoped_release released;
        return ModelLoader(path, std::move(parameters), {std::move(model_prefix), mapped});
      }))
      .def_property_readonly("owners", &ModelLoader::owners)
      .def_property_readonly("unused", &ModelLoader::unused)
      .def("weight", &ModelLoader::weight, WithoutGil())
      .def("tensor", &ModelLoader::tensor, WithoutGil());

  module.def("save_weights", save_weights, WithoutGil());
}

}  // namespace flyweight::python
