#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace flyweight {

/// While one lives, this thread's kernels write their large outputs into memory that earlier ones
/// have left. malloc would return it to the system, which zeroes it again for each tensor.
class OutputRecycler {
 public:
  /// It holds at most `most_bytes`.
  explicit OutputRecycler(std::int64_t most_bytes);
  ~OutputRecycler();
  OutputRecycler(const OutputRecycler&) = delete;
  OutputRecycler& operator=(const OutputRecycler&) = delete;

  /// An uninitialised tensor on the CPU, from this thread's recycler if it has one.
  static at::Tensor empty(at::IntArrayRef shape, at::ScalarType type);

 private:
  OutputRecycler* outer_;
  std::int64_t bytes_left_;
  std::vector<c10::Storage> storages_;
};

}  // namespace flyweight
