#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "flyweight/adapters/report.h"

namespace flyweight::cli {

void warn(const std::string& message);

/// Says to `summary` what applies, and warns of what does not.
void report_adapter(std::ostream& summary, const AdapterUse& use, const AdapterReport& report);

/// Shows progress on standard error: a bar on a terminal, and else a line now and then. While it
/// lives, Ctrl-C and SIGTERM make the next `update` throw, so that the work unwinds and cleans up
/// after itself.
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
  Clock::time_point last_line_ = start_;
  std::int64_t first_done_ = -1;  ///< when `start_` was taken
  std::string shown_;
};

}  // namespace flyweight::cli
