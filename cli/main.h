#pragma once

#include <string>
#include <vector>

namespace flyweight::cli {

/// Runs the `flyweight` command. Returns 0 when done, 1 on failure and 2 for wrong usage.
int run(std::vector<std::string> arguments);

}  // namespace flyweight::cli
