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

void require_regular(const fs::path& path, fs::file_status status) {
  if (fs::is_directory(status)) throw_file_error(path, EISDIR);
  TORCH_CHECK_VALUE(!fs::exists(status) || fs::is_regular_file(status), path.string(),
                    " is not a regular file.");
}

}  // namespace

void throw_file_error(const fs::path& path, int error_number) {
  throw fs::filesystem_error("", path, std::error_code(error_number, std::generic_category()));
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  require_regular(path_, fs::status(path_));
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw_file_error(path_, errno);
  size_bytes_ = lseek(descriptor_, 0, SEEK_END);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(descriptor_, target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error(path_, errno);
    TORCH_CHECK_VALUE(count > 0, path_.string(), " was cut short while it was being read.");
    offset += count;
    target = target.subspan(count);
  }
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
  while (!data.empty()) {
    const ssize_t count = pwrite(descriptor_, data.data(), data.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error(path_, errno);
    offset += count;
    data = data.subspan(count);
  }
}

void ReplacementFile::commit() {
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) {
    throw_file_error(path_, errno);
  }
  temporary_.clear();
}

}  // namespace flyweight
