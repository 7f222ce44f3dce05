#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace flyweight::tokenizing {

/// The rules of byte-pair encoding, on ids.
class BytePairs {
 public:
  /// Earlier rules apply first.
  void add_rule(std::int32_t left, std::int32_t right, std::int32_t merged);

  /// Merges neighbours until no rule applies, in n log n time.
  [[nodiscard]] std::vector<std::int32_t> merge(std::vector<std::int32_t> word) const;

 private:
  struct Rule {
    std::int32_t rank;
    std::int32_t merged;
  };

  [[nodiscard]] const Rule* find(std::int32_t left, std::int32_t right) const;

  std::unordered_map<std::uint64_t, Rule> rules_;
  std::int32_t next_rank_ = 0;
};

}  // namespace flyweight::tokenizing
