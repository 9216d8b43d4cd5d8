#include "step/leeway.h"

#include <algorithm>

namespace lowtide::step {
namespace {

// With longer ops, recording costs about a percent, and gives a report of every step.
constexpr double longest_mean_op_seconds = 5e-4;
constexpr std::int64_t shares_of_room = 16;
// Small allocations are looked at in batches, which can add up to a few MiB.
constexpr std::int64_t least_leeway_bytes = 8 << 20;

}  // namespace

std::optional<std::int64_t> leeway_bytes(const EasyStep& step) {
  if (step.seconds >= longest_mean_op_seconds * static_cast<double>(step.ops)) return std::nullopt;
  const std::int64_t leeway = step.room_bytes / shares_of_room;
  if (leeway < std::max(2 * step.growth_bytes, least_leeway_bytes)) return std::nullopt;
  return leeway;
}

}  // namespace lowtide::step
