// Workers only fill slots. Making and destroying them is left to the threads that fetch, because
// destroying a tensor can need Python's lock, which a thread that is waiting for a worker may hold.

#include "flyweight/memory/streamer.h"

#include <ATen/ops/from_blob.h>
#include <unistd.h>

#include <algorithm>

#include "flyweight/io/file.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight {
namespace {

constexpr int kWorkers = 2;  // so that a disk always has a request waiting
constexpr std::size_t kMostAhead = 64;

}  // namespace

Streamer::Streamer(std::function<std::unique_ptr<Transfer>()> make_transfer, std::size_t items)
    : make_transfer_(std::move(make_transfer)), sources_(items), order_(items) {}

Streamer::~Streamer() {
  if (was_forked()) {
    // The parent's workers are waiting on these, and can be neither woken nor joined from here.
    new (std::nothrow) auto(std::pair(std::move(workers_), std::move(changed_)));
    return;
  }
  try {
    drain();
  } catch (const c10::Error& error) {
    TORCH_WARN("A device failed while weights were being streamed to it: ", error.msg());
  }
}

bool Streamer::was_forked() const { return workers_process_ != 0 && workers_process_ != getpid(); }

void Streamer::set_source(std::size_t item, Source source) {
  const Lock lock(mutex_);
  std::swap(sources_.at(item), source);
  for (Slot& slot : slots_) slot.stale = slot.stale || slot.item == item;
}

void Streamer::start() {
  transfer_ = make_transfer_();
  workers_process_ = getpid();
  for (int i = 0; i < kWorkers; ++i) workers_.emplace_back([this] { work(); });
}

void Streamer::work() {
  Lock lock(mutex_);
  while (!stopping_) {
    auto slot = std::ranges::find_if(
        slots_, [](const Slot& s) { return s.state == State::kQueued && s.claimed; });
    if (slot == slots_.end()) slot = std::ranges::find(slots_, State::kQueued, &Slot::state);
    if (slot == slots_.end()) {
      changed_->wait(lock);
      continue;
    }
    slot->state = State::kLoading;
    lock.unlock();
    try {
      const at::Tensor staged =
          slot->source.read(transfer_->buffer().subspan(slot->offset, slot->bytes));
      slot->delivery = transfer_->deliver(staged, slot->offset);
    } catch (...) {
      slot->error = std::current_exception();
    }
    lock.lock();
    slot->state = State::kReady;
    changed_->notify_all();
  }
}

Streamer::Slots::iterator Streamer::find_unclaimed(std::size_t item) {
  return std::ranges::find_if(slots_, [&](const Slot& slot) {
    return slot.item == item && !slot.claimed && !slot.stale && slot.state != State::kRetiring;
  });
}

/// Takes the first gap that is large enough, from the newest slot on, as in a ring.
Streamer::Slots::iterator Streamer::try_to_queue(std::size_t item) {
  const std::int64_t bytes = kernels::round_up(sources_[item].bytes, kDiskBlockBytes);
  const auto is_free = [&](std::int64_t offset) {
    return offset + bytes <= std::ssize(transfer_->buffer()) &&
           std::ranges::none_of(slots_, [&](const Slot& slot) {
             return offset < slot.offset + slot.bytes && slot.offset < offset + bytes;
           });
  };
  std::vector<std::int64_t> starts{slots_.empty() ? 0 : slots_.back().offset + slots_.back().bytes,
                                   0};
  for (const Slot& slot : slots_) starts.push_back(slot.offset + slot.bytes);
  const auto start = std::ranges::find_if(starts, is_free);
  if (start == starts.end()) return slots_.end();
  changed_->notify_all();
  return slots_.insert(slots_.end(), {item, sources_[item], *start, bytes});
}

/// Drops the newest slot that was read ahead in vain.
bool Streamer::drop_one_except(std::span<const std::size_t> wanted) {
  const auto slot = std::find_if(slots_.rbegin(), slots_.rend(), [&](const Slot& s) {
    const bool idle = !s.claimed && (s.state == State::kQueued || s.state == State::kReady);
    return idle && (s.stale || std::ranges::count(wanted, s.item) == 0);
  });
  if (slot == slots_.rend()) return false;
  slot->state = State::kRetiring;  // its copy may still be under way
  collect_retired();
  return true;
}

void Streamer::collect_retired() {
  slots_.remove_if([](const Slot& slot) {
    return slot.state == State::kRetiring &&
           (!slot.delivery.arrived || slot.delivery.arrived->passed());
  });
}

Streamer::Slots::iterator Streamer::queue_now(std::size_t item, Lock& lock) {
  for (;;) {
    changed_->wait(lock, [&] { return !stopping_; });
    if (!transfer_) start();
    TORCH_CHECK(sources_.at(item).read && sources_[item].bytes <= std::ssize(transfer_->buffer()),
                "A weight of ", sources_[item].bytes,
                " bytes cannot be staged. Place the model again.");
    collect_retired();
    auto slot = find_unclaimed(item);
    if (slot == slots_.end()) slot = try_to_queue(item);
    if (slot != slots_.end()) return slot;
    if (const auto old = std::ranges::find(slots_, State::kRetiring, &Slot::state);
        old != slots_.end()) {
      const std::shared_ptr<Fence> fence = old->delivery.arrived;
      lock.unlock();  // the workers go on meanwhile
      fence->wait();
      lock.lock();
    } else if (!drop_one_except({})) {
      changed_->wait(lock);
    }
  }
}

void Streamer::read_ahead() {
  collect_retired();
  std::vector<std::size_t> wanted = order_.upcoming(kMostAhead);
  std::erase_if(wanted, [&](std::size_t item) { return !sources_[item].read; });
  for (std::size_t i = 0, bytes = 0; i < wanted.size(); ++i) {
    bytes += sources_[wanted[i]].bytes;
    if (bytes > transfer_->buffer().size()) wanted.resize(i);
  }
  for (const std::size_t item : wanted) {
    while (find_unclaimed(item) == slots_.end() && try_to_queue(item) == slots_.end()) {
      if (!drop_one_except(wanted)) return;
    }
  }
}

at::Tensor Streamer::fetch(std::size_t item, bool backward) {
  TORCH_CHECK(!was_forked(),
              "This process was forked from one that was streaming this model. Call fw.place "
              "again, or fw.drain before forking.");
  Lock lock(mutex_);
  const Slots::iterator slot = queue_now(item, lock);
  slot->claimed = true;
  order_.record(item, backward);
  try {
    read_ahead();
  } catch (...) {
    slot->claimed = false;
    throw;
  }
  changed_->wait(lock, [&] { return slot->state == State::kReady; });
  if (const std::exception_ptr error = slot->error) {
    slots_.erase(slot);
    for (Slot& other : slots_)
      other.stale = true;  // they may have failed too, and should try again
    changed_->notify_all();
    std::rethrow_exception(error);
  }
  slot->state = State::kLent;
  lock.unlock();

  const at::Tensor& tensor = slot->delivery.tensor;
  const std::shared_ptr<void> loan(
      nullptr, [self = shared_from_this(), slot](void*) { self->give_back(slot); });
  if (slot->delivery.arrived) slot->delivery.arrived->hold_back_compute();
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), [loan](void*) {}, tensor.options());
}

void Streamer::give_back(Slots::iterator slot) noexcept {
  const Lock lock(mutex_);
  slot->state = State::kRetiring;
  slot->claimed = false;
  try {
    slot->delivery.arrived = transfer_->mark_compute();
    read_ahead();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a device that has failed fails its next call too
  }
  changed_->notify_all();
}

void Streamer::drain() {
  if (was_forked()) return;
  const std::scoped_lock one_at_a_time(drain_mutex_);
  Lock lock(mutex_);
  changed_->wait(lock, [&] { return std::ranges::none_of(slots_, &Slot::claimed); });
  stopping_ = true;
  changed_->notify_all();
  std::vector<std::thread> workers = std::move(workers_);
  lock.unlock();
  for (std::thread& worker : workers) worker.join();
  lock.lock();
  workers_process_ = 0;
  stopping_ = false;
  changed_->notify_all();
  const std::unique_ptr<Transfer> transfer = std::move(transfer_);
  for (const Slot& slot : std::exchange(slots_, {})) {
    if (slot.delivery.arrived) slot.delivery.arrived->wait();
  }
}

}  // namespace flyweight
