#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

namespace flyweight {

/// Remembers a small tensor's copy on a device. A streamed weight's scales stay there, because
/// copying them for each use would make the host wait.
class DeviceCopy {
 public:
  /// `source` may be undefined.
  at::Tensor of(const at::Tensor& source, at::Device device) {
    if (!source.defined() || source.device() == device) return source;
    const std::scoped_lock lock(mutex_);
    if (!source_.is_same(source) || copy_.device() != device) {
      copy_ = source.to(device);
      source_ = source;
    }
    return copy_;
  }

 private:
  std::mutex mutex_;
  at::Tensor source_, copy_;
};

}  // namespace flyweight
