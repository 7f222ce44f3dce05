#include "cli/terminal.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <iostream>
#include <stdexcept>

#include "flyweight/io/text.h"

namespace flyweight::cli {
namespace {

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};
constexpr std::string_view kClearLine = "\r\033[K";

std::atomic<bool> stop_requested = false;
std::array<void (*)(int), kStopSignals.size()> earlier_handlers;

}  // namespace

void warn(const std::string& message) { std::cerr << "warning: " << printable(message) << '\n'; }

ProgressBar::ProgressBar(std::string label) : label_(std::move(label)) {
  stop_requested = false;
  for (std::size_t i = 0; i < kStopSignals.size(); ++i) {
    earlier_handlers[i] = std::signal(kStopSignals[i], [](int) { stop_requested = true; });
    if (earlier_handlers[i] == SIG_IGN) std::signal(kStopSignals[i], SIG_IGN);  // as under nohup
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a file past its size limit is then an ordinary write error
}

ProgressBar::~ProgressBar() {
  for (std::size_t i = 0; i < kStopSignals.size(); ++i)
    std::signal(kStopSignals[i], earlier_handlers[i]);
  if (shown_percent_ >= 0) std::cerr << kClearLine;
}

void ProgressBar::update(std::int64_t done, std::int64_t total) {
  if (stop_requested) throw std::runtime_error("interrupted; nothing was written");
  if (done == 0 || isatty(STDERR_FILENO) == 0) return;
  const int percent = static_cast<int>(100 * done / total);
  if (percent == shown_percent_) return;
  shown_percent_ = percent;
  constexpr int kWidth = 30;
  const int filled = percent * kWidth / 100;
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  const double left = seconds * static_cast<double>(total - done) / static_cast<double>(done);
  std::cerr << kClearLine << label_ << " [" << std::string(filled, '#')
            << std::string(kWidth - filled, ' ') << "] " << percent << "%, "
            << static_cast<std::int64_t>(left) << " s left";
}

}  // namespace flyweight::cli
