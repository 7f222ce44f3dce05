#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace flyweight::tokenizing {

/// Finds which of many strings a text starts with. A sorted list, which is quicker to build than
/// a trie.
class PrefixTable {
 public:
  struct Entry {
    std::string key;
    std::size_t index;  ///< the key's place in the list given
  };

  PrefixTable() = default;

  /// Of equal keys, the last counts.
  explicit PrefixTable(std::vector<std::string> keys) {
    for (std::size_t i = keys.size(); i-- > 0;) entries_.push_back({std::move(keys[i]), i});
    std::ranges::stable_sort(entries_, {}, &Entry::key);
    entries_.erase(std::ranges::unique(entries_, {}, &Entry::key).begin(), entries_.end());
  }

  /// Calls `visit` with each entry, other than "", that starts `text`, shortest first.
  template <class Visit>
  void for_each_prefix(std::string_view text, const Visit& visit) const {
    std::span<const Entry> candidates = entries_;
    for (std::size_t i = 0; i < text.size(); ++i) {
      candidates = std::ranges::equal_range(
          candidates, int{static_cast<std::uint8_t>(text[i])}, {}, [i](const Entry& entry) {
            return i < entry.key.size() ? static_cast<std::uint8_t>(entry.key[i]) : -1;
          });
      if (candidates.empty()) return;
      if (candidates.front().key.size() == i + 1) visit(candidates.front());
    }
  }

  [[nodiscard]] std::optional<std::size_t> find(std::string_view key) const {
    const auto found = std::ranges::lower_bound(entries_, key, {}, &Entry::key);
    if (found == entries_.end() || found->key != key) return std::nullopt;
    return found->index;
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace flyweight::tokenizing
