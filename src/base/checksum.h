#pragma once

#include <cstddef>
#include <cstdint>

namespace lowtide {

// Detects accidental changes at memory speed; any change within one aligned word is certain to show. Its values may
// differ between releases, so it is not for stored files.
[[nodiscard]] std::uint64_t checksum(const void* data, std::size_t bytes);

// Folds a word into a running hash. For a given hash, different words give different results.
[[nodiscard]] constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  return ((hash << 29 | hash >> 35) ^ word) * 0x9e3779b97f4a7c15ULL;
}

}  // namespace lowtide
