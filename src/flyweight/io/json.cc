#include "flyweight/io/json.h"

#include <c10/util/Exception.h>

#include <cstring>

#include "flyweight/io/file.h"
#include "flyweight/text/json_limits.h"

namespace flyweight {

std::string read_small_file(const std::filesystem::path& path) {
  constexpr std::int64_t kMostBytes = 100'000'000;
  const InputFile file(path);
  TORCH_CHECK_VALUE(file.size_bytes() <= kMostBytes, path.string(), " has ", file.size_bytes(),
                    " bytes, which is too many for a JSON file: the limit is ", kMostBytes, ".");
  std::string text = file.read_text(0, file.size_bytes());
  const bool big_endian = text.starts_with("\xFE\xFF");
  if (!big_endian && !text.starts_with("\xFF\xFE")) return text;
  std::u16string units(text.size() / 2 - 1, 0);
  std::memcpy(units.data(), text.data() + 2, 2 * units.size());
  for (char16_t& unit : units) unit = big_endian ? __builtin_bswap16(unit) : unit;
  try {
    return std::filesystem::path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    C10_THROW_ERROR(ValueError, path.string() + " is malformed: it is not valid UTF-16.");
  }
}

void require_within_limits(std::string_view text, std::string_view what) {
  if (const auto excess = json_excess(text))
    C10_THROW_ERROR(ValueError, c10::str(what, " ", *excess));
}

void throw_malformed(std::string_view what, const Json::exception& error) {
  constexpr std::size_t kMostCharacters = 200;  // the message can quote a whole token
  std::string_view detail = error.what();
  detail = detail.substr(detail.find("] ") + 2, kMostCharacters);
  C10_THROW_ERROR(ValueError, c10::str(what, " is malformed: ", detail));
}

}  // namespace flyweight
