#include "flyweight/io/gguf.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "flyweight/io/naming/architecture.h"
#include "flyweight/io/text.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr std::string_view kTrueShapePrefix = "comfy.gguf.orig_shape.";
constexpr int kMostNesting = 8;

enum ValueType : std::uint8_t { kU32 = 4, kI32 = 5, kString = 8, kArray = 9 };
constexpr std::array<std::int64_t, 13> kValueBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/// ggml's types that are no weight format of ours.
struct OtherType {
  std::uint32_t id;
  std::string_view name;
  std::optional<at::ScalarType> type = std::nullopt;
};

constexpr std::array<OtherType, 20> kOtherTypes{{
    {24, "I8", at::kChar}, {25, "I16", at::kShort},
    {26, "I32", at::kInt}, {27, "I64", at::kLong},
    {9, "Q8_1"},           {15, "Q8_K"},
    {16, "IQ2_XXS"},       {17, "IQ2_XS"},
    {18, "IQ3_XXS"},       {19, "IQ1_S"},
    {20, "IQ4_NL"},        {21, "IQ3_S"},
    {22, "IQ2_S"},         {23, "IQ4_XS"},
    {29, "IQ1_M"},         {34, "TQ1_0"},
    {35, "TQ2_0"},         {39, "MXFP4"},
    {40, "NVFP4"},         {41, "Q1_0"},
}};

/// Reads the header in order, and never past the file or the limit.
class Cursor {
 public:
  explicit Cursor(const Mapping& mapping) : mapping_(mapping), file_(mapping.file().path()) {}

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] std::int64_t position() const { return position_; }

  const char* take(std::uint64_t count, std::int64_t bytes_each = 1) {
    TORCH_CHECK_VALUE(std::cmp_less_equal(count, (kMostHeaderBytes - position_) / bytes_each),
                      file_, " is damaged, or its GGUF header is over the limit of ",
                      kMostHeaderBytes, " bytes.");
    const std::int64_t end = position_ + static_cast<std::int64_t>(count) * bytes_each;
    TORCH_CHECK_VALUE(end <= mapping_.file().size_bytes(), file_,
                      " is truncated in its GGUF header: it has ", mapping_.file().size_bytes(),
                      " bytes of at least ", end, ". Download it again.");
    return reinterpret_cast<const char*>(mapping_.data()) + std::exchange(position_, end);
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof(T)), sizeof(T));
    return value;
  }

  std::string_view text() {
    const auto bytes = number<std::uint64_t>();
    return {take(bytes), bytes};
  }

  /// Of tensors or of metadata pairs.
  std::int64_t count(std::string_view what) {
    const auto count = number<std::uint64_t>();
    TORCH_CHECK_VALUE(count <= kMostTensors, file_, " declares ", count, " ", what,
                      ", and the limit is ", kMostTensors, ".");
    return static_cast<std::int64_t>(count);
  }

  void skip_values(std::uint32_t type, std::uint64_t count, int nesting = 0) {
    TORCH_CHECK_VALUE(type < kValueBytes.size(), file_,
                      " is damaged: its metadata has the unknown type ", type, ".");
    TORCH_CHECK_VALUE(nesting <= kMostNesting, file_, " is damaged: its metadata nests more than ",
                      kMostNesting, " deep.");
    if (kValueBytes[type] != 0) take(count, kValueBytes[type]);
    for (std::uint64_t i = 0; type == kString && i < count; ++i) text();
    for (std::uint64_t i = 0; type == kArray && i < count; ++i) {
      const auto element_type = number<std::uint32_t>();
      skip_values(element_type, number<std::uint64_t>(), nesting + 1);
    }
  }

 private:
  const Mapping& mapping_;
  std::string file_;
  std::int64_t position_ = 0;
};

struct Settings {
  Metadata metadata;
  std::int64_t alignment = 32;
  std::map<std::string, std::vector<std::int64_t>> true_shapes;
};

template <class Size>
std::vector<std::int64_t> read_shape(Cursor& cursor, std::uint64_t rank, std::string_view name) {
  TORCH_CHECK_VALUE(rank <= kMostRank, "In ", cursor.file(), ", ", name, " has ", rank,
                    " dimensions, and the limit is ", kMostRank, ".");
  std::vector<std::int64_t> shape(rank);
  std::int64_t bytes = sizeof(double);
  for (std::int64_t& size : shape) {
    size = cursor.number<Size>();
    TORCH_CHECK_VALUE(
        size >= 0 && !__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes), "In ",
        cursor.file(), ", ", name, " has an impossible shape. The file is damaged.");
  }
  return shape;
}

void read_pair(Cursor& cursor, Settings& settings) {
  const std::string_view key = cursor.text();
  const auto type = cursor.number<std::uint32_t>();
  if (key == "general.alignment") {
    const std::uint32_t alignment = type == kU32 ? cursor.number<std::uint32_t>() : 0;
    TORCH_CHECK_VALUE(std::has_single_bit(alignment), cursor.file(),
                      " is damaged: its alignment is no power of two.");
    settings.alignment = alignment;
  } else if (const auto tensor = without_prefix(key, kTrueShapePrefix)) {
    TORCH_CHECK_VALUE(type == kArray && cursor.number<std::uint32_t>() == kI32, "In ",
                      cursor.file(), ", ", key, " is not a list of 32-bit sizes.");
    settings.true_shapes[*tensor] =
        read_shape<std::int32_t>(cursor, cursor.number<std::uint64_t>(), key);
  } else if (type == kString) {
    const std::string_view value = cursor.text();
    if (is_utf8(key) && is_utf8(value)) settings.metadata.emplace(key, value);
  } else {
    cursor.skip_values(type, 1);
  }
}

void set_type(TensorRecord& record, std::uint32_t id, const std::string& where) {
  const auto format = std::ranges::find(all_formats(), id, &FormatTraits::gguf_type);
  if (format == all_formats().end()) {
    const auto* other = std::ranges::find(kOtherTypes, id, &OtherType::id);
    const bool known = other != kOtherTypes.end();
    TORCH_CHECK_VALUE(known && other->type, where, " has the GGUF type ",
                      known ? std::string(other->name) : std::to_string(id),
                      ", which Flyweight does not read. Use a Q8_0, Q4_0 to Q5_1, or Q2_K to Q6_K "
                      "file of this model.");
    record.type_name = other->name;
    record.type = other->type;
    return;
  }
  record.type_name = format->name;
  record.type = format->code_type;
  if (!format->has_blocks()) return;
  TORCH_CHECK_VALUE(
      c10::multiply_integers(record.shape) % kernels::block_size(*format->encoding).values == 0,
      where, " has the shape ", at::IntArrayRef(record.shape), ", which is no whole number of ",
      format->name, " blocks.");
  record.blocks = Layout{format->format, at::DimVector(record.shape.begin(), record.shape.end())};
  record.shape = at::IntArrayRef(record.blocks->codes_shape()).vec();
}

/// The offset is still relative to the start of the data.
void read_tensor(Cursor& cursor, const Settings& settings, FileHeader& header) {
  const std::string name(cursor.text());
  const std::string where = c10::str("In ", cursor.file(), ", ", name);
  TORCH_CHECK_VALUE(is_utf8(name), cursor.file(), " is damaged: a tensor's name is not UTF-8.");
  TensorRecord record;
  record.shape = read_shape<std::int64_t>(cursor, cursor.number<std::uint32_t>(), name);
  std::ranges::reverse(record.shape);
  if (const auto found = settings.true_shapes.find(name); found != settings.true_shapes.end()) {
    TORCH_CHECK_VALUE(c10::multiply_integers(found->second) == c10::multiply_integers(record.shape),
                      where, " is ", at::IntArrayRef(record.shape), ", which cannot become ",
                      at::IntArrayRef(found->second), " as its metadata asks.");
    record.shape = found->second;
  }
  set_type(record, cursor.number<std::uint32_t>(), where);
  record.bytes = c10::multiply_integers(record.shape) *
                 static_cast<std::int64_t>(c10::elementSize(*record.type));
  record.offset = cursor.number<std::int64_t>();
  TORCH_CHECK_VALUE(header.tensors.emplace(t5_name_from_gguf(name), std::move(record)).second,
                    where, " appears twice.");
}

void place_records(FileHeader& header, const InputFile& file, std::int64_t data_start) {
  std::uint64_t end = 0;
  for (const auto& [name, record] : in_file_order(header)) {
    TORCH_CHECK_VALUE(std::cmp_greater_equal(record->offset, end), file.path().string(),
                      " is damaged: ", name, " overlaps the tensor before it.");
    end = static_cast<std::uint64_t>(record->offset) + record->bytes;
  }
  TORCH_CHECK_VALUE(
      std::cmp_less_equal(end, file.size_bytes() - data_start) || header.tensors.empty(),
      file.path().string(), " is truncated: it has ", file.size_bytes(), " bytes of ",
      end + data_start, ". Download it again.");
  for (auto& [name, record] : header.tensors) record.offset += data_start;
}

}  // namespace

bool is_gguf(const InputFile& file) {
  return file.size_bytes() >= std::ssize(kMagic) && file.read_text(0, kMagic.size()) == kMagic;
}

FileHeader read_gguf_header(const Mapping& mapping) {
  Cursor cursor(mapping);
  cursor.take(kMagic.size());
  const auto version = cursor.number<std::uint32_t>();
  TORCH_CHECK_VALUE(version == 2 || version == 3, cursor.file(), " is GGUF of version ", version,
                    ". Flyweight reads little-endian files of versions 2 and 3.");
  const std::int64_t tensors = cursor.count("tensors");
  Settings settings;
  for (std::int64_t pairs = cursor.count("metadata entries"); pairs > 0; --pairs) {
    read_pair(cursor, settings);
  }
  FileHeader header;
  for (std::int64_t i = 0; i < tensors; ++i) read_tensor(cursor, settings, header);
  place_records(header, mapping.file(), kernels::round_up(cursor.position(), settings.alignment));
  header.metadata = std::move(settings.metadata);
  mapping.release_pages();
  return header;
}

}  // namespace flyweight
