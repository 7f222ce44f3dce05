#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "flyweight/memory/read_order.h"
#include "flyweight/memory/transfer.h"

namespace flyweight {

/// Brings tensors through one staging buffer just ahead of their use. The buffer bounds the bytes
/// in flight, and no part of it is written while anything may still be reading it.
class Streamer : public std::enable_shared_from_this<Streamer> {
 public:
  /// One tensor's way into the buffer. `read` runs on a worker thread, and returns a view of what
  /// it was given. While it is empty the item is not read ahead.
  struct Source {
    std::int64_t bytes = 0;
    std::function<at::Tensor(std::span<std::byte>)> read;
  };

  /// The transfer is made when it is first needed, and again after each `drain`.
  Streamer(std::function<std::unique_ptr<Transfer>()> make_transfer, std::size_t items);
  ~Streamer();
  Streamer(const Streamer&) = delete;
  Streamer& operator=(const Streamer&) = delete;

  /// Says where an item comes from. What was read ahead from its old source is dropped.
  void set_source(std::size_t item, Source source);

  /// The item's tensor, which holds its part of the buffer until it is destroyed. A thread must let
  /// go of one before it asks for another. Rethrows what reading it threw.
  at::Tensor fetch(std::size_t item, bool backward = false);

  /// Waits for every read, copy and use to end, then frees the buffer and the threads.
  void drain();

 private:
  enum class State : std::uint8_t {
    kQueued,
    kLoading,
    kReady,
    kLent,
    kRetiring,  ///< free once its fence has passed
  };

  /// A part of the buffer.
  struct Slot {
    std::size_t item;
    Source source;
    std::int64_t offset;
    std::int64_t bytes;
    State state = State::kQueued;
    bool claimed = false;  ///< a fetch is waiting for it
    bool stale = false;    ///< its source has changed
    Transfer::Delivery delivery = {};
    std::exception_ptr error = nullptr;
  };

  using Lock = std::unique_lock<std::mutex>;
  using Slots = std::list<Slot>;

  void start();
  [[nodiscard]] bool was_forked() const;
  void work();
  [[nodiscard]] Slots::iterator find_unclaimed(std::size_t item);
  [[nodiscard]] Slots::iterator try_to_queue(std::size_t item);
  Slots::iterator queue_now(std::size_t item, Lock& lock);
  bool drop_one_except(std::span<const std::size_t> wanted);
  void collect_retired();
  void read_ahead();
  void give_back(Slots::iterator slot) noexcept;

  const std::function<std::unique_ptr<Transfer>()> make_transfer_;
  std::mutex drain_mutex_;  ///< held while threads start or stop
  std::mutex mutex_;
  std::unique_ptr<std::condition_variable> changed_ = std::make_unique<std::condition_variable>();
  std::vector<Source> sources_;
  ReadOrder order_;
  std::unique_ptr<Transfer> transfer_;
  Slots slots_;  ///< in the order in which they were queued
  std::vector<std::thread> workers_;
  std::atomic<int> workers_process_ = 0;  ///< the id of the process that has them, or 0
  bool stopping_ = false;
};

}  // namespace flyweight
