#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace lowtide::step {

// What a program does between steps needs memory too, and only torch's tensors can take it from the page pool. But
// pages that are given back for it must be faulted in again, so this learns how many are called for.
class IdleRoom {
 public:
  // The time from the end of one step, or update, to the start of the next.
  struct Gap {
    std::int64_t seen_bytes = 0;      // What it is known to have taken.
    std::int64_t possible_bytes = 0;  // The most that it can have taken.
  };

  void observe(const Gap& gap);

  // `spare_bytes` is what the budget has left when no step runs.
  [[nodiscard]] std::int64_t wanted(std::int64_t spare_bytes) const;

  static constexpr std::int64_t least_bytes = 16 << 20;
  static constexpr std::int64_t most_bytes = 64 << 20;

 private:
  std::array<std::int64_t, 3> recent_{most_bytes, most_bytes, most_bytes};
  std::size_t gaps_ = 0;
  std::int64_t most_seen_ = 0;
};

}  // namespace lowtide::step
