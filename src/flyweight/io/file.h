#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace flyweight {

// Failures of the system are thrown as std::filesystem::filesystem_error, with the path.

/// What reads that bypass the system's cache must be aligned to, in the file and in memory.
constexpr std::int64_t kDiskBlockBytes = 4096;

constexpr std::int64_t kCacheLineBytes = 64;

/// An open regular file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }

  void read(std::int64_t offset, std::span<std::byte> target) const;
  [[nodiscard]] std::string read_text(std::int64_t offset, std::int64_t bytes) const;

  /// Reads whole blocks past the system's cache, where the file system can. Only the first
  /// `needed_bytes` must exist.
  void read_uncached(std::int64_t offset, std::span<std::byte> target,
                     std::int64_t needed_bytes) const;

  /// Throws if the file has been written to since it was opened. Replacing it is no write.
  void require_unchanged() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  int uncached_descriptor_ = -1;
  std::int64_t size_bytes_ = 0;
  std::int64_t written_ns_ = 0;
};

/// A file that takes the place of `path` only when committed, so that a failure leaves the old one
/// as it was, and mappings of the old one stay valid.
class ReplacementFile {
 public:
  explicit ReplacementFile(std::filesystem::path path);
  ~ReplacementFile();
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;

  /// Threads may write at the same time.
  void write(std::int64_t offset, std::span<const std::byte> data);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  std::atomic<std::int64_t> unsent_bytes_ = 0;
};

/// `advice` says what to do about it.
[[noreturn]] void throw_file_error(const std::filesystem::path& path, int error_number,
                                   const std::string& advice = "");

/// The system's words and any advice, without the path.
std::string reason_of(const std::filesystem::filesystem_error& error);

}  // namespace flyweight
