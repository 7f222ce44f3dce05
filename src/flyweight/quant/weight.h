#pragma once

#include <ATen/core/Tensor.h>

#include "flyweight/quant/format.h"
#include "flyweight/quant/shape.h"

namespace flyweight {

/// How codes and scales make a tensor's values. See kernels::MatrixView for tiles and rotations.
struct Layout {
  Format format = Format::kF32;
  at::DimVector shape = {};
  std::int32_t rotation = 1;
  std::int32_t tile_rows = 0, tile_columns = 0;
  bool wants_precise_products = false;  ///< its file asks that inputs never be rounded to 8 bits

  /// The shape itself, unless the format has blocks. Then it is [rows, bytes], or [blocks, bytes]
  /// if blocks straddle rows.
  [[nodiscard]] at::DimVector codes_shape() const;

  /// The layout of the same tensor after it has been written in another format.
  [[nodiscard]] Layout as(Format target) const;

  /// With a narrower rotation if the new rows need one.
  [[nodiscard]] Layout with_shape(at::IntArrayRef new_shape) const;
};

/// A tensor as it is stored. Immutable; copies share memory, which may be a read-only mapping of a
/// file.
class Weight {
 public:
  /// `scales` is undefined, or has one value, or one for each index of the first dimension.
  explicit Weight(const at::Tensor& codes, const at::Tensor& scales = {});
  Weight(const at::Tensor& codes, const at::Tensor& scales, Layout layout);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Format format() const { return layout_.format; }
  [[nodiscard]] Scaling scaling() const;
  [[nodiscard]] at::IntArrayRef shape() const { return layout_.shape; }
  [[nodiscard]] at::Device device() const { return codes_.device(); }
  [[nodiscard]] std::int64_t stored_bytes() const;

  /// Contiguous.
  [[nodiscard]] const at::Tensor& codes() const { return codes_; }
  /// The codes, as bytes if they have one each: torch cannot index or unpickle FP8 everywhere.
  [[nodiscard]] at::Tensor bits() const {
    return codes_.element_size() == 1 ? codes_.view(at::kByte) : codes_;
  }
  /// f32 of shape [], [rows] or [tiles down, tiles across], or undefined.
  [[nodiscard]] const at::Tensor& scales() const { return scales_; }

  /// The same weight, given a copy of its codes that lies elsewhere.
  [[nodiscard]] Weight with_codes(const at::Tensor& codes) const {
    return {codes, scales_, layout_};
  }
  [[nodiscard]] Weight to(at::Device device) const;

  /// The rows at `indices`, which is 1-D.
  [[nodiscard]] Weight select_rows(const at::Tensor& indices) const;

  /// Its values times a rotation, without computing them where that can be left to a reader.
  [[nodiscard]] Weight rotated(std::int32_t rotation) const;

  /// The values, in new memory on the weight's device.
  [[nodiscard]] at::Tensor decode(at::ScalarType type) const;

  /// Whether the codes are the values, in this type, so that there is nothing to decode.
  [[nodiscard]] bool is_plain(at::ScalarType type) const {
    return !scales_.defined() && codes_.scalar_type() == type && layout_.rotation == 1 &&
           !traits(format()).has_blocks();
  }

  /// False where blocks straddle rows.
  [[nodiscard]] bool has_whole_rows() const;

 private:
  at::Tensor codes_;
  at::Tensor scales_;
  Layout layout_;
};

/// A weight with no values, on the meta device.
Weight outline(const Layout& layout, Scaling scaling);

/// `scales` shaped to broadcast over the rows of a tensor of `dimensions` dimensions.
at::Tensor along_rows(const at::Tensor& scales, std::int64_t dimensions);

/// `Weight::decode` in ATen calls: the path for devices that have no kernels.
at::Tensor decode_with_aten(const Weight& weight, at::ScalarType type);

}  // namespace flyweight
