#pragma once

#include <bit>
#include <cstdint>

namespace lowtide::planner {

// SplitMix64, with distributions built from exact arithmetic: the standard ones differ between libraries.
class Random {
 public:
  explicit Random(std::uint64_t seed = 0) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }

  // In [0, count).
  std::int32_t below(std::size_t count) { return static_cast<std::int32_t>((bits() >> 32) * count >> 32); }
  double unit() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  bool percent(int chance) { return below(100) < chance; }

  template <typename List>
  auto pick(const List& list) {
    return list[below(list.size())];
  }

  // In [1, 2^octaves), with each octave equally likely.
  double scale(int octaves) {
    const auto octave = static_cast<double>(std::uint64_t{1} << below(octaves));
    return octave * (1 + unit());
  }

  // Close to an exponential variate with mean 1.
  double exponential() {
    const int halvings = std::countl_zero(bits());
    return 0.6931 * (halvings + unit());
  }

 private:
  std::uint64_t state_;
};

}  // namespace lowtide::planner
