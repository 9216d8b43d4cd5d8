#include "xla/compile_options.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace lowtide::xla {
namespace {

std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (std::size_t i = 0; i < hex.size(); i += 2) bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
  return bytes;
}

TEST(CompileOptions, MatchesOrbaxByteForByte) {
  const std::string name = "xla_gpu_enable_latency_hiding_scheduler";
  const std::string build = from_hex("1a1c08ffffffffffffffffff012001280162010092010100980101b80101");
  EXPECT_EQ(write_compile_options({}, {}), build);
  EXPECT_EQ(write_compile_options({}, {{name, true}}), build + from_hex("3a2d0a27") + name + from_hex("12021001"));
}

TEST(CompileOptions, DefaultValuesAreWritten) {
  const Flags flags = {{"a", false}, {"b", std::int64_t{0}}, {"c", 0.0}, {"d", ""}};
  EXPECT_EQ(read_compile_options(write_compile_options({}, flags)), flags);
}

TEST(CompileOptions, AnyFlagsComeBack) {
  EXPECT_TRUE(rc::check([](bool truth, std::int64_t integer, double real, const std::string& text,
                           const std::vector<std::int64_t>& devices) {
    const Flags flags = {{"a", truth}, {"b", integer}, {"c", real}, {"d" + text, text}};
    RC_ASSERT(read_compile_options(write_compile_options({devices, truth}, flags)) == flags);
  }));
}

TEST(CompileOptions, ACutInsideAFieldIsRefused) {
  const std::string bytes = write_compile_options({}, {{"xla_ratio", 1.5}});
  const std::size_t boundary = write_compile_options({}, {}).size();
  for (std::size_t size = 1; size < bytes.size(); ++size) {
    if (size == boundary) continue;
    EXPECT_THROW((void)read_compile_options(bytes.substr(0, size)), std::invalid_argument) << size;
  }
}

TEST(CompileOptions, AFlagWithoutAValueIsRefused) {
  EXPECT_THROW((void)read_compile_options(from_hex("3a050a01611200")), std::invalid_argument);
  EXPECT_THROW((void)read_compile_options(from_hex("3801")), std::invalid_argument);
}

}  // namespace
}  // namespace lowtide::xla
