#pragma once

#include <set>

#include "flyweight/adapters/adapter.h"

namespace flyweight {

/// What became of every tensor of an adapter.
struct AdapterReport {
  /// Starts with what reading the adapter found.
  explicit AdapterReport(const Adapter& adapter)
      : skipped(adapter.skipped), notes(adapter.notes), warnings(adapter.warnings) {}

  std::vector<std::string> applied;  ///< keys
  SkippedKeys skipped;
  std::set<std::string> parameters;              ///< the model's, that it changes
  std::map<std::string, std::int64_t> algebras;  ///< how many patches of each
  std::set<std::string> dialects;
  std::set<std::int64_t> ranks;
  std::set<double> scales;  ///< alpha over rank
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  /// Counts in one layer that applies.
  void add(const AdapterLayer& layer);

  [[nodiscard]] std::int64_t skipped_count() const;
  /// The skipped tensors and the warnings, a line for each kind; empty if all is well.
  [[nodiscard]] std::string problems() const;
  /// What applies, and how.
  [[nodiscard]] std::string summary() const;
  [[nodiscard]] std::string text() const { return summary() + problems(); }
};

}  // namespace flyweight
