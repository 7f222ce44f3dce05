#include "flyweight/io/file.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

namespace flyweight {

namespace fs = std::filesystem;

namespace {

struct AdvisedError : fs::filesystem_error {
  AdvisedError(const std::string& advice, const fs::path& path, std::error_code code)
      : filesystem_error(advice, path, code), advice(advice) {}

  std::string advice;
};

void require_regular(const fs::path& path, fs::file_status status) {
  if (fs::is_directory(status)) throw_file_error(path, EISDIR);
  TORCH_CHECK_VALUE(!fs::exists(status) || fs::is_regular_file(status), path.string(),
                    " is not a regular file.");
}

std::pair<std::int64_t, std::int64_t> size_and_time(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

/// Returns the system's error number, or 0.
int read_at_least(int descriptor, const fs::path& path, std::int64_t offset,
                  std::span<std::byte> target, std::int64_t needed_bytes) {
  for (std::int64_t done = 0; done < needed_bytes;) {
    const ssize_t count =
        pread(descriptor, target.data() + done, target.size() - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return errno;
    TORCH_CHECK(count > 0, path.string(), " was cut short while it was being read.");
    done += count;
  }
  return 0;
}

}  // namespace

void throw_file_error(const fs::path& path, int error_number, const std::string& advice) {
  throw AdvisedError(advice, path, std::error_code(error_number, std::generic_category()));
}

std::string reason_of(const fs::filesystem_error& error) {
  const auto* advised = dynamic_cast<const AdvisedError*>(&error);
  const bool has_advice = advised != nullptr && !advised->advice.empty();
  return error.code().message() + (has_advice ? ". " + advised->advice : "");
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  require_regular(path_, fs::status(path_));
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw_file_error(path_, errno);
  uncached_descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  std::tie(size_bytes_, written_ns_) = size_and_time(descriptor_);
}

InputFile::~InputFile() {
  close(descriptor_);
  if (uncached_descriptor_ >= 0) close(uncached_descriptor_);
}

void InputFile::read(std::int64_t offset, std::span<std::byte> target) const {
  if (const int error = read_at_least(descriptor_, path_, offset, target, std::ssize(target)))
    throw_file_error(path_, error);
}

void InputFile::read_uncached(std::int64_t offset, std::span<std::byte> target,
                              std::int64_t needed_bytes) const {
  if (read_at_least(uncached_descriptor_, path_, offset, target, needed_bytes) != 0) {
    read(offset, target.first(needed_bytes));
  }
}

void InputFile::require_unchanged() const {
  TORCH_CHECK(size_and_time(descriptor_) == std::pair(size_bytes_, written_ns_), path_.string(),
              " has been overwritten while a model was using it. Load the model again.");
}

std::string InputFile::read_text(std::int64_t offset, std::int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

ReplacementFile::ReplacementFile(fs::path path) : path_(std::move(path)) {
  const fs::file_status old = fs::status(path_);
  require_regular(path_, old);
  if (!path_.has_filename()) throw_file_error(path_, ENOENT);
  const mode_t mode = fs::exists(old) ? static_cast<mode_t>(old.permissions()) : 0666;
  temporary_ = path_.parent_path() / (".flyweight-" + std::to_string(std::random_device()()));
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) throw_file_error(path_, errno);
  if (fs::exists(old)) fchmod(descriptor_, mode);  // undoes the umask
}

ReplacementFile::~ReplacementFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void ReplacementFile::write(std::int64_t offset, std::span<const std::byte> data) {
  unsent_bytes_ += std::ssize(data);
  while (!data.empty()) {
    const ssize_t count = pwrite(descriptor_, data.data(), data.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error(path_, errno);
    offset += count;
    data = data.subspan(count);
  }
  // The disk works while the rest is computed, and `commit` has little left to wait for.
  constexpr std::int64_t kBatchBytes = 1 << 25;
  if (unsent_bytes_ < kBatchBytes) return;
  unsent_bytes_ = 0;
  sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void ReplacementFile::commit() {
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) {
    throw_file_error(path_, errno);
  }
  temporary_.clear();
}

}  // namespace flyweight
