#include "flyweight/memory/read_order.h"

#include <algorithm>

namespace flyweight {

ReadOrder::ReadOrder(std::size_t items) : next_step_(2 * items, kNone), seen_(2 * items) {}

void ReadOrder::record(std::size_t item, bool backward) {
  const std::size_t step = 2 * item + (backward ? 1 : 0);
  if (last_step_ == kNone) first_step_ = step;
  if (last_step_ != kNone && last_step_ != step) next_step_[last_step_] = step;
  seen_[step] = true;
  last_step_ = step;
}

std::vector<std::size_t> ReadOrder::upcoming(std::size_t most) const {
  std::vector<std::size_t> items;
  // False once the list is full, or has come round to an item that it has.
  const auto add = [&](std::size_t step) {
    if (items.size() == most || std::ranges::count(items, step / 2) > 0) return false;
    items.push_back(step / 2);
    return true;
  };
  const auto follow = [&](std::size_t step) {
    while (next_step_[step] != kNone && add(next_step_[step])) step = next_step_[step];
    return step;
  };
  const std::size_t end = follow(last_step_);
  if (next_step_[end] != kNone) return items;

  // Layers run in about the order of their definition, so look at those just behind as well.
  constexpr std::ptrdiff_t kStepsBehind = 12;
  const std::ptrdiff_t stride = end % 2 == 0 ? 2 : -2;
  for (std::ptrdiff_t n = -kStepsBehind; items.size() < most; ++n) {
    const std::size_t step = end + n * stride;
    if (step >= seen_.size() && n > 0) break;
    if (step < seen_.size() && !seen_[step]) add(step);
  }
  if (first_step_ != last_step_ && add(first_step_)) follow(first_step_);  // the next pass
  return items;
}

}  // namespace flyweight
