#pragma once

#include <vector>

#include "planner/schedule.h"

namespace lowtide::planner {

// How long the search allows for a store's or load's copy: more than the tier's rates say, as real ones vary.
[[nodiscard]] double copy_seconds(const Problem& problem, const Task& task);

// What the search charges for a copy even when it is hidden, so that needless ones go.
[[nodiscard]] double toll_seconds(const Problem& problem, const Task& task);

// Plays the queues of the tiers' links against a schedule's compute.
class Links {
 public:
  explicit Links(const Schedule& schedule) : schedule_(schedule) {}

  // How long compute waits for copies. The schedule must have been measured.
  [[nodiscard]] double stall_seconds();

  // The latest task that starts at least `-seconds` of compute before `node`, or the first that starts `seconds` after.
  [[nodiscard]] Node shifted(Node node, double seconds) const;

 private:
  // A copy is queued, or compute waits for it.
  struct Moment {
    std::uint64_t rank;
    Node at;
    Node copy;
    bool wait;
  };

  void list_moments();

  const Schedule& schedule_;
  std::vector<Moment> moments_;
  std::vector<double> done_;
};

}  // namespace lowtide::planner
