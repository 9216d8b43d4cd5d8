#include "step/idle_room.h"

#include <algorithm>

namespace lowtide::step {

void IdleRoom::observe(const Gap& gap) {
  recent_[gaps_++ % recent_.size()] = gap.possible_bytes;
  most_seen_ = std::max(most_seen_, gap.seen_bytes);  // It may recur rarely, as logging does.
}

std::int64_t IdleRoom::wanted(std::int64_t spare_bytes) const {
  return std::min({std::max({least_bytes, 2 * most_seen_, std::ranges::max(recent_)}), most_bytes, spare_bytes / 4});
}

}  // namespace lowtide::step
