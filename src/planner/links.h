#pragma once

#include <vector>

#include "planner/schedule.h"

namespace lowtide::planner {

// How long the search allows for a store's or load's copy: more than the tier's rates say, as real ones vary.
[[nodiscard]] double copy_seconds(const Problem& problem, const Task& task);

// What the search charges for a copy even when it is hidden: the compute that it takes, and a little more, so that
// needless ones go.
[[nodiscard]] double toll_seconds(const Problem& problem, const Task& task);

// Plays the queues of the tiers' links against a schedule's compute.
class Links {
 public:
  explicit Links(const Schedule& schedule);

  // How long compute waits for copies, as of the last accepted move.
  [[nodiscard]] double stall_seconds() const { return stall_seconds_; }

  // Takes on the schedule's measured move if it stalls for at most that long. The caller must then commit it.
  [[nodiscard]] bool accept(double most_stall_seconds);

  // The first task that starts `seconds` of compute after `node` does or, if negative, the last that far before.
  [[nodiscard]] Node shifted(Node node, double seconds) const;

 private:
  // At one task: compute waits, a read is queued, the task runs, and then the writes of its outputs are queued.
  enum class Phase : std::uint8_t { wait, read, write };

  struct Moment {
    Node at;
    Node copy;
    ValueId value;
    Phase phase;
    std::uint8_t link;
    double seconds;  // Of the copy.
  };

  [[nodiscard]] std::uint64_t rank(const Moment& moment) const;
  void list_moments(ValueId value);
  void merge_moments();
  [[nodiscard]] double play(double most_stall_seconds);

  const Schedule& schedule_;
  double stall_seconds_ = 0;
  std::vector<Moment> moments_;  // In order.
  std::vector<Moment> changed_;  // Those of the values that the move has touched.
  std::vector<Moment> merged_;
  std::vector<double> done_;  // Per copy.
};

}  // namespace lowtide::planner
