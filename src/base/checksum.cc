#include "base/checksum.h"

#include <array>
#include <cstring>

namespace lowtide {

std::uint64_t checksum(const void* data, std::size_t bytes) {
  // Independent lanes hide the multiplier's latency.
  std::array<std::uint64_t, 8> lanes{1, 2, 3, 4, 5, 6, 7, 8};
  const auto* at = static_cast<const unsigned char*>(data);
  const auto* end = at + bytes;
  for (; static_cast<std::size_t>(end - at) >= sizeof lanes; at += sizeof lanes) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      std::uint64_t word = 0;
      std::memcpy(&word, at + i * sizeof word, sizeof word);
      lanes[i] = mix(lanes[i], word);
    }
  }
  std::uint64_t hash = bytes;
  for (const std::uint64_t lane : lanes) hash = mix(hash, lane);
  for (; at < end; ++at) hash = mix(hash, *at);
  return hash;
}

}  // namespace lowtide
