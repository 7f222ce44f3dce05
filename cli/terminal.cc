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

void report_adapter(std::ostream& summary, const AdapterUse& use, const AdapterReport& report) {
  const std::string name = use.path.string();
  summary << printable(name + c10::str(" at strength ", use.strength, ": ") + report.summary())
          << '\n'
          << std::flush;
  if (const std::string problems = report.problems(); !problems.empty()) {
    warn(name + " does not apply in full:" + problems);
  }
}

ProgressBar::ProgressBar(std::string label) : label_(std::move(label)) {
  for (std::size_t i = 0; i < kStopSignals.size(); ++i) {
    earlier_handlers[i] = std::signal(kStopSignals[i], [](int) { stop_requested = true; });
    if (earlier_handlers[i] == SIG_IGN) std::signal(kStopSignals[i], SIG_IGN);  // as under nohup
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a file past its size limit is then an ordinary write error
}

ProgressBar::~ProgressBar() {
  for (std::size_t i = 0; i < kStopSignals.size(); ++i)
    std::signal(kStopSignals[i], earlier_handlers[i]);
  if (!shown_.empty()) std::cerr << kClearLine;
}

void ProgressBar::update(std::int64_t done, std::int64_t total) {
  if (stop_requested.exchange(false))
    throw std::runtime_error("interrupted; the unfinished file was not written");
  if (first_done_ < 0) first_done_ = done;
  if (done == first_done_) return;
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<std::int64_t>(seconds * static_cast<double>(total - done) /
                                              static_cast<double>(done - first_done_));
  const std::int64_t percent = 100 * done / total;
  const std::string figures =
      c10::str(percent, "%, ",
               left < 120 ? c10::str(left, " s") : c10::str((left + 30) / 60, " min"), " left");
  if (isatty(STDERR_FILENO) == 0) {
    if (now - last_line_ < std::chrono::seconds(10)) return;
    last_line_ = now;
    std::cerr << label_ << ": " << figures << '\n';
  } else if (std::exchange(shown_, figures) != figures) {
    constexpr std::int64_t kWidth = 30;
    const std::int64_t filled = percent * kWidth / 100;
    // Without wrapping, or a narrow terminal would fill with bars.
    std::cerr << kClearLine << "\033[?7l" << label_ << " [" << std::string(filled, '#')
              << std::string(kWidth - filled, ' ') << "] " << figures << "\033[?7h";
  }
}

}  // namespace flyweight::cli
