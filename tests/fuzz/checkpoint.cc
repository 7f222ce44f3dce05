#include "input.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  flyweight::fuzzing::with_file({data, size}, flyweight::fuzzing::read_checkpoint);
  return 0;
}
