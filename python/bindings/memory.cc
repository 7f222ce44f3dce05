#include "bindings.h"
#include "flyweight/memory/placement.h"
#include "flyweight/memory/size.h"

namespace flyweight::python {

void bind_memory(py::module_& module) {
  using OptionalBytes = std::optional<std::int64_t>;
  module.def("parse_size", parse_size);
  module.def("device_bytes",
             [](const std::vector<std::string>& devices, const std::vector<std::int64_t>& vram) {
               std::vector<std::int64_t> bytes;
               for (const DeviceBudget& budget : device_budgets(devices, vram))
                 bytes.push_back(budget.bytes);
               return bytes;
             });
  py::class_<ModelTensor>(module, "ModelTensor")
      .def(py::init<std::string, std::string, LayerKind, std::shared_ptr<LiveWeight>, std::int64_t,
                    std::string>());
  py::class_<Inventory>(module, "Inventory")
      .def(py::init([](const std::vector<ModelTensor>& tensors, std::set<std::string> block_names) {
        return take_inventory(tensors, std::move(block_names));
      }))
      .def_readonly("block_of", &Inventory::block_of)
      .def("default_ram_bytes", default_ram_bytes)
      .def("plan", [](const Inventory& inventory,
                      const std::vector<std::pair<std::string, std::int64_t>>& devices,
                      std::int64_t ram, OptionalBytes reserve, OptionalBytes other_models) {
        Budgets budgets{{}, ram, reserve, other_models};
        for (const auto& [name, bytes] : devices) budgets.devices.push_back({name, bytes});
        return make_plan(inventory.blocks, budgets);
      });
  py::class_<Plan>(module, "Plan").def("text", &Plan::text).def("json", &Plan::json);
  py::class_<Placement>(module, "Placement")
      .def(py::init([](const std::vector<ModelTensor>& tensors, const Inventory& inventory,
                       const Plan& plan) { return Placement(tensors, inventory, plan); }))
      .def("drain", &Placement::drain, WithoutGil());
}

}  // namespace flyweight::python
