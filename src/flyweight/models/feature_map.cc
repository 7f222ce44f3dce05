#include "flyweight/models/feature_map.h"

#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/zeros.h>

#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

constexpr double kEpsilon = 1e-6;

/// [rows, width, channels].
at::Tensor as_pixels(const at::Tensor& band) {
  return band.squeeze(0).permute({1, 2, 0}).contiguous();
}
at::Tensor as_band(const at::Tensor& pixels) { return pixels.unsqueeze(0).permute({0, 3, 1, 2}); }

FeatureMap with_rows(FeatureMap like, decltype(FeatureMap::rows) rows) {
  like.rows = std::move(rows);
  return like;
}

}  // namespace

FeatureMap FeatureMap::of(const at::Tensor& values) {
  return {values.size(1), values.size(2), values.size(3), values.options(),
          [pixels = as_pixels(values)](std::int64_t first, std::int64_t end) {
            return as_band(pixels.slice(0, first, end));
          }};
}

std::int64_t FeatureMap::bytes() const {
  return channels * height * width * static_cast<std::int64_t>(options.dtype().itemsize());
}

void FeatureMap::for_each_band(
    const std::function<void(std::int64_t, const at::Tensor&)>& body) const {
  for (std::int64_t first = 0; first < height; first += kBandRows) {
    body(first, rows(first, std::min(height, first + kBandRows)));
  }
}

MapStore::MapStore(std::int64_t budget_bytes, std::function<void()> tick)
    : free_bytes_(std::make_shared<std::int64_t>(budget_bytes)), tick_(std::move(tick)) {}

FeatureMap MapStore::keep(const FeatureMap& map, std::int64_t copies) const {
  const std::int64_t bytes = map.bytes();
  if (copies * bytes > *free_bytes_) return map;
  *free_bytes_ -= bytes;
  const std::shared_ptr<void> loan(nullptr, [free = free_bytes_, bytes](void*) { *free += bytes; });
  const at::Tensor values =
      as_band(weight_storage({map.height, map.width, map.channels},
                             map.options.dtype().toScalarType(), map.options.device()));
  map.for_each_band([&](std::int64_t first, const at::Tensor& band) {
    values.narrow(2, first, band.size(2)).copy_(band);
    tick();
  });
  return with_rows(map,
                   [stored = FeatureMap::of(values), loan](std::int64_t first, std::int64_t end) {
                     return stored.rows(first, end);
                   });
}

FeatureMap convolved(const FeatureMap& input, const Convolution& convolution) {
  FeatureMap result = with_rows(input, [input, &convolution](std::int64_t first, std::int64_t end) {
    const std::int64_t top = std::max<std::int64_t>(0, first - convolution.reach());
    const std::int64_t bottom = std::min(input.height, end + convolution.reach());
    const bool at_edge = bottom - top < end - first + 2 * convolution.reach();
    const at::Tensor band = convolution(input.rows(top, bottom), at_edge);
    return at_edge ? band.narrow(2, first - top, end - first) : band;
  });
  result.channels = convolution.outputs();
  return result;
}

FeatureMap upsampled(const FeatureMap& input) {
  FeatureMap result = with_rows(input, [input](std::int64_t first, std::int64_t end) {
    const at::Tensor small = as_pixels(input.rows(first / 2, (end + 1) / 2));
    const at::Tensor large = small.unsqueeze(1)
                                 .unsqueeze(3)
                                 .expand({-1, 2, -1, 2, -1})
                                 .reshape({-1, 2 * input.width, input.channels});
    return as_band(large.narrow(0, first % 2, end - first));
  });
  result.height *= 2;
  result.width *= 2;
  return result;
}

FeatureMap summed(const FeatureMap& branch, const FeatureMap& shortcut) {
  return with_rows(branch, [branch, shortcut](std::int64_t first, std::int64_t end) {
    const at::Tensor band = branch.rows(first, end);
    return band.add(shortcut.rows(first, end));
  });
}

FeatureMap shared_by_two(const FeatureMap& input) {
  struct Band {
    std::int64_t first = 0, end = 0;
    at::Tensor values = {};
  };
  return with_rows(input,
                   [input, last = std::make_shared<Band>()](std::int64_t first, std::int64_t end) {
                     if (const Band earlier = std::exchange(*last, {});
                         earlier.first <= first && end <= earlier.end) {
                       return earlier.values.narrow(2, first - earlier.first, end - first);
                     }
                     *last = {first, end, input.rows(first, end)};
                     return last->values;
                   });
}

ChannelAffine group_norm_of(const FeatureMap& input, std::int64_t groups, const Vector& weight,
                            const Vector& bias, const MapStore& store) {
  // Each channel's mean and mean square, in f64 so that their difference keeps its digits.
  const at::TensorOptions f32 = input.options.dtype(at::kFloat);
  const at::Tensor mean = at::zeros({input.channels}, f32.dtype(at::kDouble));
  const at::Tensor mean_square = mean.clone();
  const at::Tensor unused = at::zeros({2, input.channels}, f32);  // makes the statistics f32
  input.for_each_band([&](std::int64_t, const at::Tensor& band) {
    const auto [band_mean, band_variance] =
        at::batch_norm_update_stats(band, unused[0], unused[1], 0);
    const double share = static_cast<double>(band.size(2)) / static_cast<double>(input.height);
    mean.add_(band_mean, share);
    mean_square.add_(band_mean.to(at::kDouble).square().add_(band_variance), share);
    store.tick();
  });
  const auto by_group = [&](const at::Tensor& by_channel) {
    const at::Tensor grouped = by_channel.view({groups, -1});
    return grouped.mean(1, /*keepdim=*/true).expand_as(grouped).flatten();
  };
  const at::Tensor centre = by_group(mean);
  const at::Tensor scale = by_group(mean_square)
                               .sub(centre.square())
                               .clamp_min_(0)
                               .add_(kEpsilon)
                               .rsqrt_()
                               .mul_(weight.like(unused));
  return {scale.to(at::kFloat), bias.like(unused).sub(centre.mul(scale)).to(at::kFloat)};
}

FeatureMap silu_after(const FeatureMap& input, const ChannelAffine& affine) {
  // On the CPU a whole row of pixels is one token, or narrow maps would be all overhead.
  const std::int64_t together = input.options.device().is_cpu() ? input.width : 1;
  const ActivationExtras extras{.scale = affine.scale.repeat(together),
                                .shift = affine.shift.repeat(together)};
  return with_rows(input, [input, extras](std::int64_t first, std::int64_t end) {
    const at::Tensor pixels = as_pixels(input.rows(first, end));
    return as_band(activate(pixels.view({-1, extras.scale.numel()}), kSilu, extras)
                       .values()
                       .view(pixels.sizes()));
  });
}

}  // namespace flyweight
