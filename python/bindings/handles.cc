#include "handles.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <random>
#include <unordered_map>

namespace flyweight::python {
namespace {

struct Target {
  std::shared_ptr<LiveWeight> weight;
  std::int64_t number = 0;  ///< the handle's memory
};

/// A number, not an address, so that a stale or copied handle is an error and never a crash.
class Registry {
 public:
  /// Never destroyed: tensors can outlive static objects.
  static Registry& instance() {
    static auto* registry = new Registry();
    return *registry;
  }

  at::Tensor add(Target target) {
    const auto shared = std::make_shared<Target>(std::move(target));
    {
      const std::scoped_lock lock(mutex_);
      shared->number = next_++;
      targets_[shared->number] = shared;
    }
    const c10::InferenceMode ordinary_tensor(false);
    return at::from_blob(
        &shared->number, {}, [this, shared, number = shared->number](void*) { erase(number); },
        at::kLong);
  }

  std::shared_ptr<const Target> find(const at::Tensor& handle) {
    TORCH_CHECK(handle.is_cpu() && handle.numel() == 1, "This tensor is not a weight's handle.");
    const std::scoped_lock lock(mutex_);
    const auto found = targets_.find(*handle.const_data_ptr<std::int64_t>());
    TORCH_CHECK(found != targets_.end(), "This Flyweight weight no longer exists in this process. ",
                "Save models with fw.save or torch.save, not as traced or exported graphs.");
    return found->second;
  }

 private:
  void erase(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    targets_.erase(number);
  }

  std::mutex mutex_;
  std::unordered_map<std::int64_t, std::shared_ptr<const Target>> targets_;
  /// Starts at random, so that another process's handle finds nothing.
  std::int64_t next_ = std::int64_t{std::random_device()()} << 30;
};

}  // namespace

at::Tensor make_handle(std::shared_ptr<LiveWeight> weight) {
  return Registry::instance().add({std::move(weight)});
}

std::shared_ptr<LiveWeight> weight_of(const at::Tensor& handle) {
  return Registry::instance().find(handle)->weight;
}

}  // namespace flyweight::python
