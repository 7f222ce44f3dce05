#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "flyweight/io/weight_file.h"
#include "flyweight/io/weight_writer.h"

namespace flyweight {
namespace {

namespace fs = std::filesystem;

class Safetensors : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  static std::string bytes_of(const std::string& header, const std::string& data) {
    const std::uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
  }

  [[nodiscard]] const fs::path& write(const std::string& bytes) const {
    std::ofstream(path_, std::ios::binary) << bytes;
    return path_;
  }

  /// The error for a file with these bytes, which must name the file.
  [[nodiscard]] std::string refusal(const std::string& bytes) const {
    try {
      const Checkpoint checkpoint(write(bytes));
    } catch (const c10::ValueError& error) {
      EXPECT_NE(error.msg().find(path_.string()), std::string::npos) << error.msg();
      return error.msg();
    }
    return "accepted";
  }

  [[nodiscard]] std::ptrdiff_t file_count() const {
    return std::distance(fs::directory_iterator(folder_), {});
  }
  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path folder_ =
      fs::temp_directory_path() / ("flyweight-" + std::to_string(std::random_device()()));
  fs::path path_ = folder_ / "model.safetensors";
};

const std::string kHeader =
    R"({"odd":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},)"
    R"("none":{"dtype":"F32","shape":[0,4],"data_offsets":[3,3]},)"
    R"("one":{"dtype":"F32","shape":[],"data_offsets":[3,7]},"__metadata__":null})";
const std::string kData("abc\x00\x00\x80\x3F", 7);

TEST_F(Safetensors, ReadsUnalignedScalarAndEmptyTensorsBeforeTrailingBytes) {
  for (const std::string padding : {"", " ", "  ", "   "}) {
    const Checkpoint checkpoint(write(bytes_of(kHeader + padding, kData + "trailing")));
    EXPECT_EQ(checkpoint.map("one").item<float>(), 1);
    EXPECT_EQ(checkpoint.map("odd")[2].item<int>(), 'c');
    EXPECT_EQ(checkpoint.map("none").sizes(), at::IntArrayRef({0, 4}));
  }
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = bytes_of(kHeader, kData);
  EXPECT_NE(refusal("").find("empty"), std::string::npos);
  for (std::size_t size = 1; size < whole.size(); ++size) {
    EXPECT_NE(refusal(whole.substr(0, size)).find("truncated"), std::string::npos) << size;
  }
}

TEST_F(Safetensors, NamesTheCause) {
  const auto entry = [](const std::string& fields) {
    return bytes_of(R"({"t":{)" + fields + "}}", std::string(8, 'x'));
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS"},
      {"<!DOCTYPE html><html></html>", "web page"},
      {"GGUF\x03xxxxxxxxxxxx", "GGUF"},
      {"PK\x03\x04xxxxxxxxxxxx", "pickle"},
      {std::string(16, '\xFF'), "not a safetensors file"},
      {bytes_of("[]", ""), "malformed"},
      {bytes_of(std::string(100000, '['), ""), "malformed"},
      {bytes_of(R"({"__metadata__":{"a":1}})", ""), "malformed"},
      {entry(R"("dtype":"F32","shape":[2])"), "data_offsets"},
      {entry(R"("dtype":"F33","shape":[2],"data_offsets":[0,8])"), "unknown type"},
      {entry(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])"), "does not match"},
      {entry(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])"), "whole numbers"},
      {entry(R"("dtype":"F32","shape":[2.5],"data_offsets":[0,8])"), "whole numbers"},
      {entry(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])"),
       "does not match"},
      {entry(R"("dtype":"F32","shape":[2],"data_offsets":[8,0])"), "byte range"},
      {entry(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])"), "damaged"},
      {entry(
           R"("dtype":"F32","shape":[2],"data_offsets":[0,8]},"u":{"dtype":"F32","shape":[1],"data_offsets":[4,8])"),
       "damaged"},
  };
  for (const auto& [bytes, cause] : cases) {
    EXPECT_NE(refusal(bytes).find(cause), std::string::npos) << cause << ": " << refusal(bytes);
  }
}

TEST_F(Safetensors, DamagedBytesAreReadOrRefusedAndNeverCrash) {
  std::mt19937 engine(1);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = bytes_of(kHeader, kData);
    bytes[engine() % bytes.size()] = "0123456789,:[]{}\"\xFF"[engine() % 18];
    try {
      const Checkpoint checkpoint(write(bytes));
      for (const auto& [name, record] : checkpoint.records()) {
        EXPECT_TRUE(checkpoint.map(name).equal(checkpoint.read(name)));
      }
    } catch (const c10::ValueError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

TEST_F(Safetensors, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  const at::Tensor values = at::arange(6);
  save_weights(path(), {}, {{"old", values}}, {});
  {
    SafetensorsWriter writer(path(), {{"a", at::kLong, {6}}, {"b", at::kLong, {6}}}, {});
    writer.write("a", values);
    EXPECT_THROW(writer.commit(), c10::Error);
  }
  EXPECT_EQ(file_count(), 1);
  EXPECT_TRUE(Checkpoint(path()).read("old").equal(values));
}

TEST_F(Safetensors, ReplacingAFileKeepsItsMappingAndPermissions) {
  const at::Tensor values = at::arange(6000);
  save_weights(path(), {}, {{"t", values}}, {});
  fs::permissions(path(), fs::perms::owner_read | fs::perms::owner_write);
  const at::Tensor mapped = Checkpoint(path()).map("t");
  ASSERT_TRUE(is_mapped(mapped));
  save_weights(path(), {}, {{"t", values.neg()}}, {});
  release_pages(mapped);
  EXPECT_TRUE(mapped.equal(values));
  EXPECT_EQ(fs::status(path()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

}  // namespace
}  // namespace flyweight
