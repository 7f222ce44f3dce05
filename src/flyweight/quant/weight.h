#pragma once

#include <ATen/core/Tensor.h>

#include "flyweight/quant/format.h"

namespace flyweight {

/// A tensor as it is stored: codes, times one scale or a scale per row. Immutable; copies share
/// memory, which may be a read-only mapping of a file.
class Weight {
 public:
  /// `scales` is undefined, or has one value, or one for each index of the first dimension.
  explicit Weight(const at::Tensor& codes, const at::Tensor& scales = {});

  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] Scaling scaling() const;
  [[nodiscard]] at::IntArrayRef shape() const { return codes_.sizes(); }
  [[nodiscard]] at::Device device() const { return codes_.device(); }
  [[nodiscard]] std::int64_t stored_bytes() const;

  /// Contiguous.
  [[nodiscard]] const at::Tensor& codes() const { return codes_; }
  /// f32 of shape [] or [rows], or undefined.
  [[nodiscard]] const at::Tensor& scales() const { return scales_; }

  [[nodiscard]] Weight to(at::Device device) const;

  /// The rows at `indices`, which is 1-D.
  [[nodiscard]] Weight select_rows(const at::Tensor& indices) const;

  /// The values, in new memory on the weight's device.
  [[nodiscard]] at::Tensor decode(at::ScalarType type) const;

  /// Whether the codes are the values, in this type, so that there is nothing to decode.
  [[nodiscard]] bool is_plain(at::ScalarType type) const {
    return !scales_.defined() && codes_.scalar_type() == type;
  }

 private:
  at::Tensor codes_;
  at::Tensor scales_;
  Format format_;
};

/// `scales` shaped to broadcast over the rows of a tensor of `dimensions` dimensions.
at::Tensor along_rows(const at::Tensor& scales, std::int64_t dimensions);

/// `Weight::decode` in ATen calls: the path for every device but the CPU.
at::Tensor decode_with_aten(const Weight& weight, at::ScalarType type);

}  // namespace flyweight
