#include "flyweight/text/json_limits.h"

namespace flyweight {

std::optional<std::string> json_excess(std::string_view text) {
  constexpr int kMostDepth = 64;
  constexpr int kMostValues = 4'000'000;
  int depth = 0;
  int values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (in_string && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += static_cast<int>(text[i] == '[' || text[i] == '{') -
               static_cast<int>(text[i] == ']' || text[i] == '}');
      if (depth > kMostDepth) {
        return "is malformed: it nests more than " + std::to_string(kMostDepth) + " deep.";
      }
      values += static_cast<int>(text[i] == ',' || text[i] == '[' || text[i] == '{');
      if (values > kMostValues) {
        return "is too large: the limit is " + std::to_string(kMostValues) + " values.";
      }
    }
  }
  return std::nullopt;
}

}  // namespace flyweight
