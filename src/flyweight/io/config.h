#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace flyweight {

/// A model's or a scheduler's JSON settings, or none.
class Config {
 public:
  Config() = default;
  /// None if the file does not exist.
  explicit Config(const std::filesystem::path& path);

  [[nodiscard]] bool exists() const { return contents_ != nullptr; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Nullopt if the key is absent or null. T is bool, std::int64_t, double, std::string or
  /// std::vector<std::int64_t>.
  template <class T>
  [[nodiscard]] std::optional<T> get(const std::string& key) const;

 private:
  struct Contents;

  std::filesystem::path path_;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace flyweight
