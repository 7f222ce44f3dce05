#include "flyweight/io/png.h"

#include <c10/util/ScopeExit.h>
#include <png.h>

#include "flyweight/io/file.h"

namespace flyweight {

void write_png(const std::filesystem::path& path, const at::Tensor& pixels, const Metadata& texts) {
  TORCH_CHECK_VALUE(pixels.scalar_type() == at::kByte && pixels.dim() == 3 && pixels.size(2) == 3,
                    "A picture is uint8 [height, width, 3], not ", pixels.scalar_type(), " ",
                    pixels.sizes(), ".");
  const auto fail = [](png_structp, png_const_charp message) {
    C10_THROW_ERROR(Error, c10::str("The picture cannot be written as a PNG: ", message));
  };
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto cleanup = c10::make_scope_exit([&] { png_destroy_write_struct(&png, &info); });
  if (info == nullptr) throw std::bad_alloc();

  std::string bytes;
  const auto append = [](png_structp self, png_bytep data, std::size_t size) {
    static_cast<std::string*>(png_get_io_ptr(self))->append(reinterpret_cast<char*>(data), size);
  };
  png_set_write_fn(png, &bytes, append, [](png_structp) {});
  png_set_compression_level(png, 3);  // a quarter of the default's time, for a few percent in size
  png_set_IHDR(png, info, pixels.size(1), pixels.size(0), 8, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  for (const auto& [key, text] : texts) {
    png_text chunk{};
    chunk.compression = PNG_ITXT_COMPRESSION_NONE;
    chunk.key = const_cast<char*>(key.c_str());
    chunk.text = const_cast<char*>(text.c_str());
    png_set_text(png, info, &chunk, 1);
  }
  png_write_info(png, info);
  const at::Tensor rows = pixels.cpu().contiguous();
  for (std::int64_t y = 0; y < rows.size(0); ++y) {
    png_write_row(png, rows.const_data_ptr<std::uint8_t>() + y * rows.stride(0));
  }
  png_write_end(png, nullptr);

  ReplacementFile file(path);
  file.write(0, std::as_bytes(std::span(bytes)));
  file.commit();
}

}  // namespace flyweight
