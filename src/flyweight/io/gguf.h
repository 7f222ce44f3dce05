#pragma once

#include "flyweight/io/file_header.h"
#include "flyweight/io/mapping.h"

namespace flyweight {

bool is_gguf(const InputFile& file);

/// Reads the header and checks it against the file. Shapes are in torch's order, T5's tensors get
/// transformers' names, and the metadata holds the values that are strings.
FileHeader read_gguf_header(const Mapping& mapping);

}  // namespace flyweight
