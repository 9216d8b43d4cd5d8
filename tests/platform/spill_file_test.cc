#include "platform/spill_file.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>
#include <vector>

#include "base/checksum.h"

namespace lowtide::platform {
namespace {

struct Spilled {
  std::vector<char> original;
  std::vector<char> back;
  SpillFile::Extent extent;
  std::future<void> copy;
};

TEST(SpillFile, BringsBackWhatWasWrittenAndReusesItsSpace) {
  SpillFile file(std::filesystem::current_path());
  std::mt19937 random(0);
  std::list<Spilled> live;
  std::int64_t furthest = 0;
  for (int round = 0; round < 200 || !live.empty(); ++round) {
    if (round < 200) {
      Spilled& next = live.emplace_back();
      next.original.resize(random() % 100'000);
      std::ranges::generate(next.original, std::ref(random));
      next.extent = file.reserve(next.original.size());
      next.copy = file.write(next.extent, next.original.data());
      furthest = std::max(furthest, next.extent.offset);
      if (live.size() < 8) continue;
    }
    const auto chosen = std::next(live.begin(), static_cast<int>(random() % live.size()));
    chosen->copy.get();
    chosen->back.resize(chosen->original.size());
    file.read(chosen->extent, chosen->back.data()).get();
    ASSERT_EQ(chosen->back, chosen->original);
    file.release(chosen->extent);
    live.erase(chosen);
  }
  EXPECT_LT(furthest, 16 * 100'000);
  EXPECT_EQ(file.reserve(1'000'000).offset, 0);
  EXPECT_GT(file.tier().capacity_bytes, 0);
}

TEST(SpillFile, AReadPastTheEndFails) {
  SpillFile file(std::filesystem::current_path());
  std::vector<char> bytes(5000);
  const SpillFile::Extent extent = file.reserve(bytes.size());
  EXPECT_THROW(file.read(extent, bytes.data()).get(), std::runtime_error);
}

TEST(Checksum, ShowsEveryChangedBit) {
  std::vector<unsigned char> bytes(203);
  const std::uint64_t clean = checksum(bytes.data(), bytes.size());
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] = 1U << bit % 8;
    EXPECT_NE(checksum(bytes.data(), bytes.size()), clean);
    bytes[bit / 8] = 0;
  }
}

}  // namespace
}  // namespace lowtide::platform
