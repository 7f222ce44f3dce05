#include "bindings.h"
#include "flyweight/ops/linear.h"
#include "flyweight/quant/policy.h"
#include "handles.h"

namespace flyweight::python {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using namespace pybind11::literals;

OptionalTensor scales_of(const Weight& weight) {
  return weight.scales().defined() ? OptionalTensor(weight.scales()) : std::nullopt;
}

LazyWeight::Pointer in_memory(Weight weight) {
  return std::make_shared<LazyWeight>(std::move(weight));
}

py::tuple reduce(const py::handle& self, const py::tuple& arguments) {
  return py::make_tuple(py::type::of(self), arguments);
}

void bind_storage(py::module_& module) {
  py::class_<Quantization>(module, "Quantization")
      .def(py::init([](const std::string& format, const std::optional<std::string>& scaling) {
        return Quantization(parse_format(format),
                            scaling ? std::optional(parse_scaling(*scaling)) : std::nullopt);
      }))
      .def_property_readonly("format", [](const Quantization& q) { return traits(q.format).name; })
      .def("__reduce__", [](const py::object& self) {
        const auto& q = self.cast<const Quantization&>();
        return reduce(self, py::make_tuple(traits(q.format).name, scaling_name(q.scaling)));
      });

  py::class_<LazyWeight, LazyWeight::Pointer>(module, "Weight")
      .def(py::init([](const at::Tensor& values) { return in_memory(Weight(values)); }))
      .def(py::init([](const at::Tensor& bits, const OptionalTensor& scales,
                       const std::string& format_name, const std::vector<std::int64_t>& shape,
                       std::int32_t rotation, std::int32_t tile_rows, std::int32_t tile_columns,
                       bool wants_precise_products) {
        const auto format = std::ranges::find(all_formats(), format_name, &FormatTraits::name);
        TORCH_CHECK_VALUE(format != all_formats().end(), "Unknown weight format ", format_name,
                          ".");
        return in_memory(Weight(bits.view(format->code_type), scales.value_or(at::Tensor()),
                                {format->format, at::DimVector(shape.begin(), shape.end()),
                                 rotation, tile_rows, tile_columns, wants_precise_products}));
      }))
      .def_property_readonly("format",
                             [](const LazyWeight& w) { return traits(w.form().format()).name; })
      .def_property_readonly(
          "quantized", [](const LazyWeight& w) { return traits(w.form().format()).quantized(); })
      .def_property_readonly("shape", [](const LazyWeight& w) { return w.form().shape().vec(); })
      .def_property_readonly("stored_bytes",
                             [](const LazyWeight& w) { return w.form().stored_bytes(); })
      .def_property_readonly("device", &LazyWeight::device)
      .def_property_readonly("on_accelerator",
                             [](const LazyWeight& w) {
                               const std::optional<Weight>& memory = w.root().memory();
                               return memory && !memory->device().is_cpu() &&
                                      !memory->device().is_meta();
                             })
      .def_property_readonly("placed", [](const LazyWeight& w) { return w.residence() != nullptr; })
      .def("is_memory_of",
           [](const LazyWeight& weight, const at::Tensor& tensor) {
             return weight.memory() && weight.memory()->codes().is_alias_of(tensor);
           })
      .def("to", &LazyWeight::to, WithoutGil())
      .def("quantize", &LazyWeight::quantized, WithoutGil())
      .def(
          "decode",
          [](const LazyWeight& w, at::ScalarType type) {
            return w.values().to(w.device()).decode(type);
          },
          WithoutGil())
      .def(
          "stored_like",
          [](const LazyWeight& w, const LazyWeight& like) {
            return in_memory(store_like(w.values(), like.values()));
          },
          WithoutGil())
      .def("__reduce__",
           [](const py::object& self) {
             const Weight weight = self.cast<const LazyWeight&>().values();
             const Layout& layout = weight.layout();
             return reduce(
                 self, py::make_tuple(weight.bits(), scales_of(weight), traits(layout.format).name,
                                      weight.shape().vec(), layout.rotation, layout.tile_rows,
                                      layout.tile_columns, layout.wants_precise_products));
           })
      .def("__deepcopy__", [](const LazyWeight& lazy, const py::dict& memo) {
        if (lazy.root().file()) return lazy.twin();  // nothing can write to it
        const Weight weight = lazy.values();
        const py::object codes = py::module_::import("copy").attr("deepcopy")(weight.codes(), memo);
        return in_memory(weight.with_codes(codes.cast<at::Tensor>()));
      });
}

void bind_live_weights(py::module_& module) {
  py::class_<WeightCell, std::shared_ptr<WeightCell>>(module, "WeightCell")
      .def(py::init([](LazyWeight::Pointer weight, std::optional<Quantization> requested,
                       const std::string& matmul) {
             return std::make_shared<WeightCell>(std::move(weight), requested,
                                                 parse_matmul(matmul));
           }),
           "weight"_a, "requested"_a = py::none(), "matmul"_a = "precise")
      .def_property_readonly("matmul",
                             [](const WeightCell& cell) {
                               return cell.matmul() == Matmul::kFast ? "fast" : "precise";
                             })
      .def("holding", &WeightCell::holding)
      .def("become",
           [](WeightCell& cell, const WeightCell& other) {
             cell.store(other.weight(), other.requested());
             cell.set_matmul(other.matmul());
           })
      .def_property_readonly("weight", &WeightCell::weight)
      .def_property_readonly("requested", &WeightCell::requested)
      .def("store", &WeightCell::store)
      .def("__reduce__", [](const py::object& self) {
        return reduce(
            self, py::make_tuple(self.attr("weight"), self.attr("requested"), self.attr("matmul")));
      });

  py::class_<Strength, SharedStrength>(module, "Strength")
      .def(py::init<double>())
      .def("set", &Strength::set)
      .def("__reduce__", [](const py::object& self) {
        return reduce(self, py::make_tuple(self.cast<const Strength&>().get()));
      });

  py::class_<Patch>(module, "Patch")
      .def(py::init([](const std::string& algebra, std::map<std::string, at::Tensor> tensors,
                       double scale, std::vector<Patch> parts) {
        return Patch{&algebra_named(algebra), std::move(tensors), scale, std::move(parts)};
      }))
      .def("__reduce__", [](const py::object& self) {
        const auto& patch = self.cast<const Patch&>();
        return reduce(self, py::make_tuple(patch.algebra->name(), patch.tensors, patch.scale,
                                           py::cast(patch.parts, py::return_value_policy::copy)));
      });

  py::class_<Edit::Piece>(module, "Piece")
      .def(py::init<bool, std::int64_t, std::int64_t, std::string, std::shared_ptr<LiveWeight>>())
      .def("__reduce__", [](const py::object& self) {
        const auto& piece = self.cast<const Edit::Piece&>();
        return reduce(self, py::make_tuple(piece.own, piece.first_row, piece.rows, piece.parameter,
                                           piece.sibling));
      });

  py::class_<Edit>(module, "Edit")
      .def(py::init<Patch, SharedStrength, double, std::vector<Edit::Piece>, bool,
                    std::optional<std::int64_t>>())
      .def("__reduce__", [](const py::object& self) {
        auto edit = self.cast<Edit>();
        return reduce(self, py::make_tuple(std::move(edit.patch), edit.strength, edit.own_strength,
                                           std::move(edit.pieces), edit.transposed, edit.width));
      });

  py::class_<LiveWeight, std::shared_ptr<LiveWeight>>(module, "LiveWeight")
      .def(py::init([](std::shared_ptr<WeightCell> cell, std::vector<Edit> edits,
                       LazyWeight::Pointer merged) {
             auto weight = std::make_shared<LiveWeight>(std::move(cell));
             for (Edit& edit : edits) weight->add_edit(std::move(edit));
             weight->set_merged(std::move(merged));
             return weight;
           }),
           "cell"_a, "edits"_a = py::list(), "merged"_a = py::none())
      .def_property_readonly("cell", &LiveWeight::cell)
      .def_property_readonly("stored", &LiveWeight::stored)
      .def_property_readonly("merged", &LiveWeight::merged)
      .def_property_readonly("edit_count", [](const LiveWeight& w) { return w.edits().size(); })
      .def_property_readonly("shape", [](const LiveWeight& w) { return w.outline().shape; })
      .def("path",
           [](const LiveWeight& w, at::ScalarType type, std::int64_t tokens, at::Device device) {
             return choose_path(w.recipe_outline(), type, tokens, device).text();
           })
      .def("unmerge", [](LiveWeight& w) { w.set_merged(nullptr); })
      .def("remove_edits", &LiveWeight::remove_edits)
      .def("to", &LiveWeight::to, WithoutGil())
      .def("__reduce__", [](const py::object& self) {
        std::vector<Edit> edits;
        for (const auto& edit : self.cast<const LiveWeight&>().edits()) edits.push_back(*edit);
        return reduce(self,
                      py::make_tuple(self.attr("cell"), std::move(edits), self.attr("merged")));
      });

  module.def("check_matmul", [](const std::string& text) { parse_matmul(text); });
  module.def("update_siblings", [](const LiveWeights& weights) {
    for (const auto& [name, weight] : weights) weight->update_siblings(weights);
  });
  module.def("make_handle", make_handle);
  module.def("weight_of", weight_of);
}

void bind_parameters(py::module_& module) {
  py::enum_<LayerKind>(module, "LayerKind")
      .value("LINEAR", LayerKind::kLinear)
      .value("TRANSPOSED_LINEAR", LayerKind::kTransposedLinear)
      .value("CONVOLUTION", LayerKind::kConvolution)
      .value("EMBEDDING", LayerKind::kEmbedding)
      .value("NORM", LayerKind::kNorm)
      .value("OTHER", LayerKind::kOther);
  py::class_<ParameterInfo>(module, "ParameterInfo")
      .def(py::init<std::string, std::vector<std::int64_t>, LayerKind, bool, bool, bool, bool,
                    std::int64_t>(),
           "name"_a, "shape"_a, "layer"_a, "floating"_a, "pinned_to_f32"_a, "kept_by_class"_a,
           "may_gain_bias"_a, "identity"_a);
  module.def("reasons_to_keep", [](const std::vector<ParameterInfo>& parameters,
                                   const std::vector<std::string>& keep) {
    return reasons_to_keep(parameters, keep);
  });
}

}  // namespace

void bind_weights(py::module_& module) {
  bind_storage(module);
  bind_live_weights(module);
  bind_parameters(module);
}

}  // namespace flyweight::python
