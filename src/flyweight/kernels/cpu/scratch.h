#pragma once

#include <cstddef>
#include <cstdint>

namespace flyweight::kernels {

/// Uninitialised working memory that the calling thread keeps between calls, because touching
/// fresh pages costs more than filling them. Scopes nest; what a scope took is free when it ends.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// Room for `count` objects, aligned to a cache line.
  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<std::size_t>(count) * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t bytes);

  struct Arena;
  Arena& arena_;
  std::size_t first_buffer_;
};

/// Asks the system to back untouched memory with huge pages, which fault 512 times less often.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace flyweight::kernels
