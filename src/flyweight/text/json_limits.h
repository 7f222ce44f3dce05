#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace flyweight {

/// Why this JSON must not be parsed, as words that follow its name. Copying a value recurses, so
/// deep nesting would overflow the stack. And a parsed value takes some thirty times the memory of
/// its shortest text.
std::optional<std::string> json_excess(std::string_view text);

}  // namespace flyweight
