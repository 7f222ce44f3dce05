#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace flyweight::cli {

void warn(const std::string& message);

/// Shows progress on standard error if that is a terminal. While it lives, Ctrl-C and SIGTERM make
/// the next `update` throw, so that the work unwinds and cleans up after itself.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void update(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  Clock::time_point start_ = Clock::now();
  int shown_percent_ = -1;
};

}  // namespace flyweight::cli
