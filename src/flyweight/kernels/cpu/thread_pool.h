#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// The host program's threads. Kernels never start their own.
struct ThreadPool {
  int size = 1;
  /// Calls `work(0)` to `work(workers - 1)`, concurrently where it can, and waits for them all.
  void (*run)(int workers, const std::function<void(int)>& work) = nullptr;

  /// No more threads than `work` justifies, given that waking one pays off at `work_per_thread`.
  [[nodiscard]] ThreadPool sized_for(std::int64_t work, std::int64_t work_per_thread) const {
    return {static_cast<int>(std::clamp<std::int64_t>(work / work_per_thread, 1, size)), run};
  }

  /// Calls `body(task, worker)` for each task below `tasks`. Workers pull tasks as they finish,
  /// so a slow core delays nobody.
  template <class Body>
  void for_each(std::int64_t tasks, const Body& body) const {
    std::atomic<std::int64_t> next{0};
    const auto work = [&](int worker) {
      for (std::int64_t task = next++; task < tasks; task = next++) body(task, worker);
    };
    const int workers = static_cast<int>(std::min<std::int64_t>(size, tasks));
    if (workers > 1) {
      run(workers, std::cref(work));
    } else {
      work(0);
    }
  }

  /// Calls `body(row, worker)` for each row of a matrix, a run of rows to a task.
  template <class Body>
  void for_each_row(std::int64_t rows, std::int64_t columns, const Body& body) const {
    constexpr std::int64_t kElementsPerTask = 1 << 16;
    const std::int64_t run_rows = ceil_div(kElementsPerTask, std::max<std::int64_t>(columns, 1));
    for_each(ceil_div(rows, run_rows), [&](std::int64_t task, int worker) {
      const std::int64_t end = std::min(rows, (task + 1) * run_rows);
      for (std::int64_t row = task * run_rows; row < end; ++row) body(row, worker);
    });
  }
};

}  // namespace flyweight::kernels
