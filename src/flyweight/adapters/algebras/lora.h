#pragma once

#include "flyweight/adapters/algebra.h"

namespace flyweight {

/// The patch whose delta is `scale * up * down`, for `down` [rank, in, kernel...] and `up`
/// [out, rank]. Products fuse such patches, so the library knows this one algebra by sight.
Patch low_rank_patch(const at::Tensor& down, const at::Tensor& up, double scale);

bool is_low_rank(const Patch& patch);

}  // namespace flyweight
