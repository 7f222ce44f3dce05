#include "flyweight/io/safetensors.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "flyweight/io/json.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr std::string_view kMetadataKey = "__metadata__";

struct ElementType {
  std::string_view name;
  std::int64_t bits;
  std::optional<at::ScalarType> type;
};

constexpr std::array<ElementType, 22> kTypes{{
    {"F64", 64, at::kDouble},
    {"F32", 32, at::kFloat},
    {"F16", 16, at::kHalf},
    {"BF16", 16, at::kBFloat16},
    {"F8_E4M3", 8, at::kFloat8_e4m3fn},
    {"F8_E5M2", 8, at::kFloat8_e5m2},
    {"F8_E4M3FNUZ", 8, at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", 8, at::kFloat8_e5m2fnuz},
    {"F8_E8M0", 8, at::kFloat8_e8m0fnu},
    {"I64", 64, at::kLong},
    {"I32", 32, at::kInt},
    {"I16", 16, at::kShort},
    {"I8", 8, at::kChar},
    {"U64", 64, at::kUInt64},
    {"U32", 32, at::kUInt32},
    {"U16", 16, at::kUInt16},
    {"U8", 8, at::kByte},
    {"BOOL", 8, at::kBool},
    {"C64", 64, at::kComplexFloat},
    {"F6_E2M3", 6, std::nullopt},
    {"F6_E3M2", 6, std::nullopt},
    {"F4", 4, std::nullopt},
}};

/// What a file that starts with these bytes most likely is, if not safetensors.
std::optional<std::string_view> recognise(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    return "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself";
  }
  const bool is_pickle = start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (is_pickle || start.starts_with("PK\x03\x04")) {
    return "a zip archive or a PyTorch pickle, which can run code. Download the model's "
           "safetensors file, or convert this one with a tool that you trust";
  }
  const std::string text = lower_case(std::string(start));
  if (text.find("<!doctype") != std::string::npos || text.find("<html") != std::string::npos ||
      text.starts_with("<?xml")) {
    return "a web page. The download probably failed or needed a login";
  }
  const auto is_text = [](unsigned char c) {
    return (c >= ' ' && c < 0xF8) || c == '\t' || c == '\n' || c == '\r';
  };
  if (std::ranges::all_of(start, is_text)) {
    return "text, not a safetensors or GGUF file. If it was downloaded, it may be an error message";
  }
  return std::nullopt;
}

std::int64_t read_header_length(const InputFile& file) {
  const std::string name = file.path().string();
  const std::int64_t size = file.size_bytes();
  TORCH_CHECK_VALUE(size > 0, name, " is empty. Its download probably failed.");
  TORCH_CHECK_VALUE(size >= kLengthBytes, name, " is truncated: it has ", size,
                    " bytes, and a safetensors file has at least ", kLengthBytes, ".");
  const std::string start = file.read_text(0, std::min<std::int64_t>(size, 256));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof(length));
  TORCH_CHECK_VALUE(length != 0, name, " starts with zeros. Its download probably did not finish.");
  if (length <= kMostHeaderBytes && std::cmp_less_equal(length + kLengthBytes, size)) {
    return static_cast<std::int64_t>(length);
  }
  const std::optional<std::string_view> kind = recognise(start);
  TORCH_CHECK_VALUE(!kind, name, " (", size, " bytes) is ", kind.value_or(""), ".");
  TORCH_CHECK_VALUE(length <= kMostHeaderBytes, name,
                    " is not a safetensors file: it declares a header of ", length,
                    " bytes, and the limit is ", kMostHeaderBytes, ".");
  C10_THROW_ERROR(ValueError,
                  c10::str(name, " is truncated in its header: it has ", size,
                           " bytes of at least ", length + kLengthBytes, ". Download it again."));
}

std::vector<std::int64_t> read_counts(const Json& list, const std::string& what) {
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && std::in_range<std::int64_t>(item.get<std::uint64_t>());
  };
  TORCH_CHECK_VALUE(list.is_array() && std::ranges::all_of(list, is_count), what,
                    " has a shape or offset that is not a list of whole numbers.");
  return list.get<std::vector<std::int64_t>>();
}

/// The offset is still relative to the end of the header.
TensorRecord read_record(const Json& entry, const std::string& what) {
  TensorRecord record;
  record.type_name = entry.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, record.type_name, &ElementType::name);
  TORCH_CHECK_VALUE(type != kTypes.end(), what, " has the unknown type ", record.type_name, ".");
  record.type = type->type;
  record.shape = read_counts(entry.at("shape"), what);
  TORCH_CHECK_VALUE(record.shape.size() <= kMostRank, what, " has ", record.shape.size(),
                    " dimensions, and the limit is ", kMostRank, ".");
  const std::vector<std::int64_t> range = read_counts(entry.at("data_offsets"), what);
  TORCH_CHECK_VALUE(range.size() == 2 && range[0] <= range[1], what, " has the invalid byte range ",
                    at::IntArrayRef(range), ".");
  record.offset = range[0];
  record.bytes = range[1] - range[0];

  // Sizes of zero are left out of the product, so that the strides cannot overflow either.
  std::int64_t bits = type->bits;
  bool overflows = false;
  for (const std::int64_t size : record.shape) {
    overflows = overflows || __builtin_mul_overflow(bits, std::max<std::int64_t>(size, 1), &bits);
  }
  if (std::ranges::count(record.shape, 0) > 0) bits = 0;
  TORCH_CHECK_VALUE(!overflows && bits % 8 == 0 && bits / 8 == record.bytes, what, " is ",
                    record.type_name, " of shape ", at::IntArrayRef(record.shape),
                    ", which does not match its ", record.bytes, " bytes.");
  return record;
}

/// Checks that the tensors tile the data, and makes their offsets absolute.
void place_records(FileHeader& header, const InputFile& file, std::int64_t data_start) {
  std::int64_t end = 0;
  for (const auto& [name, record] : in_file_order(header)) {
    TORCH_CHECK_VALUE(record->offset == end, file.path().string(), " is damaged: ", name,
                      " starts at byte ", record->offset,
                      " of the data, but the tensor before it ends at ", end, ".");
    end += record->bytes;
  }
  TORCH_CHECK_VALUE(end <= file.size_bytes() - data_start, file.path().string(),
                    " is truncated: it has ", file.size_bytes(), " bytes of ",
                    static_cast<std::uint64_t>(end) + data_start, ". Download it again.");
  for (auto& [name, record] : header.tensors) record.offset += data_start;
}

}  // namespace

FileHeader read_safetensors_header(const InputFile& file) {
  const std::string name = file.path().string();
  const std::int64_t length = read_header_length(file);
  FileHeader header;
  read_json(file.read_text(kLengthBytes, length), "The safetensors header of " + name,
            [&](const Json& json) {
              const std::size_t count = json.size() - json.count(kMetadataKey);
              TORCH_CHECK_VALUE(count <= kMostTensors, name, " declares ", count,
                                " tensors, and the limit is ", kMostTensors, ".");
              for (const auto& [key, entry] : json.get_ref<const Json::object_t&>()) {
                if (key != kMetadataKey) {
                  header.tensors[key] = read_record(entry, c10::str("In ", name, ", ", key));
                } else if (!entry.is_null()) {
                  header.metadata = entry.get<Metadata>();
                }
              }
            });
  place_records(header, file, kLengthBytes + length);
  return header;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<TensorDeclaration> tensors,
                                     const Metadata& metadata)
    : file_(path) {
  // The format allows no padding. Tensors that fill whole cache lines go first, so that they start
  // on one; then wide types, so that every tensor is aligned to its element.
  std::ranges::stable_sort(tensors, std::greater(), [](const TensorDeclaration& tensor) {
    const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(tensor.type));
    return std::pair(c10::multiply_integers(tensor.shape) * element_bytes % kCacheLineBytes == 0,
                     element_bytes);
  });
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::int64_t end = 0;
  for (const auto& [name, scalar_type, shape] : tensors) {
    const auto* type = std::ranges::find(kTypes, std::optional(scalar_type), &ElementType::type);
    TORCH_CHECK_VALUE(type != kTypes.end(), name, " is ", scalar_type,
                      ", which safetensors cannot hold.");
    TORCH_CHECK_VALUE(name != kMetadataKey && !header.contains(name), "The name ", name,
                      " would appear twice in ", path.string(), ".");
    const std::int64_t bytes = c10::multiply_integers(shape) * type->bits / 8;
    header[name] = {{"dtype", type->name}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
    places_[name].record = {std::string(type->name), scalar_type, shape, end, bytes};
    end += bytes;
  }
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.append((kCacheLineBytes - text.size() % kCacheLineBytes) % kCacheLineBytes, ' ');
  const std::uint64_t length = text.size() - kLengthBytes;
  TORCH_CHECK_VALUE(length <= kMostHeaderBytes, "The header of ", path.string(), " would have ",
                    length, " bytes, and the limit is ", kMostHeaderBytes, ".");
  std::memcpy(text.data(), &length, sizeof(length));
  file_.write(0, std::as_bytes(std::span(text)));
  for (auto& [name, place] : places_) place.record.offset += std::ssize(text);
}

void SafetensorsWriter::write(const std::string& name, const at::Tensor& elements,
                              std::int64_t first) {
  auto& [record, written_bytes] = places_.at(name);
  const std::int64_t offset = first * elements.element_size();
  const auto bytes = static_cast<std::int64_t>(elements.nbytes());
  TORCH_CHECK(record.type == elements.scalar_type() && offset + bytes <= record.bytes, name,
              " is not the tensor that was declared.");
  TORCH_CHECK_VALUE(!elements.is_meta(), name,
                    " has no values yet. Load the model before saving it.");
  const at::Tensor data = elements.cpu().resolve_conj().resolve_neg().contiguous();
  file_.write(record.offset + offset,
              {static_cast<const std::byte*>(data.const_data_ptr()), data.nbytes()});
  written_bytes += bytes;
}

void SafetensorsWriter::commit() {
  for (const auto& [name, place] : places_) {
    TORCH_CHECK(place.written_bytes == place.record.bytes, name, " was declared but not written.");
  }
  file_.commit();
}

}  // namespace flyweight
