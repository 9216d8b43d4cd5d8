#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "planner/schedule.h"

namespace lowtide::planner {

// What the searches of one call share. Each is given its own `work`, in the units of Schedule::work().
struct Effort {
  const std::atomic<bool>* stop = nullptr;
  std::int64_t moves = 0;

  [[nodiscard]] bool stopped() const { return stop != nullptr && stop->load(std::memory_order_relaxed); }
};

// The listed order, with the placements that the user has fixed carried out.
[[nodiscard]] Sequence starting_sequence(const Problem& problem);

// The fastest sequence found within the budget, if any; never slower than a start that fits. It ends early at one that
// adds only `enough_seconds`.
[[nodiscard]] std::optional<Sequence> fastest_within(const Problem& problem, const Sequence& start,
                                                     std::int64_t budget_bytes, double enough_seconds,
                                                     std::int64_t work, Effort& effort);

// The sequence with the lowest peak found, among those of a sane length.
[[nodiscard]] Sequence smallest(const Problem& problem, const Sequence& start, std::int64_t floor_bytes,
                                std::int64_t work, Effort& effort);

}  // namespace lowtide::planner
