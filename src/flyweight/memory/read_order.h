#pragma once

#include <cstddef>
#include <vector>

namespace flyweight {

/// Foretells which of a numbered set of items is read next. At first it goes by their numbers, and
/// then by what followed each one last time. A wrong guess costs time and nothing else.
class ReadOrder {
 public:
  explicit ReadOrder(std::size_t items);

  void record(std::size_t item, bool backward);

  /// Up to `most` items, in the order expected after the last one recorded.
  [[nodiscard]] std::vector<std::size_t> upcoming(std::size_t most) const;

 private:
  static constexpr std::size_t kNone = -1;

  /// Backward passes meet the same items in another order, so they have steps of their own:
  /// step 2 * item + 1.
  std::vector<std::size_t> next_step_;
  std::vector<bool> seen_;
  std::size_t first_step_ = kNone;
  std::size_t last_step_ = kNone;
};

}  // namespace flyweight
