// Arguments that name files.
#pragma once

#include "flyweight/adapters/adapter.h"

namespace flyweight::cli {

/// FILE[:STRENGTH]. A file's own name may hold colons.
AdapterUse parse_lora(const std::string& text);

/// Refuses to write a checkpoint over one that is being read, or under a name that misleads.
void check_output(const std::filesystem::path& output, const std::filesystem::path& input);

}  // namespace flyweight::cli
