// Small helpers for tensor names and for messages about them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace flyweight {

/// ASCII letters only.
std::string lower_case(std::string text);

bool is_utf8(std::string_view text);

/// Text from a file, with the control codes that a terminal would obey replaced. Line breaks stay.
std::string printable(std::string_view text);

/// "a.b.weight" is {"a.b.", "weight"}.
std::pair<std::string, std::string> split_last(const std::string& name);

/// "a, b, c and 7 more".
std::string some_of(std::span<const std::string> names);

/// "1.5 GiB".
std::string size_text(std::int64_t size_bytes);

/// `text` without `prefix`, or nullopt if it starts otherwise.
std::optional<std::string> without_prefix(std::string_view text, std::string_view prefix);

/// `text` without `suffix`, or nullopt if it ends otherwise.
std::optional<std::string> without_suffix(std::string_view text, std::string_view suffix);

}  // namespace flyweight
