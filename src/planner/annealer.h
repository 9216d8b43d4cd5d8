#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "planner/moves.h"
#include "planner/search.h"

namespace lowtide::planner {

// Simulated annealing on the seconds added, plus a price for each byte over the budget. Each block of the schedule has
// its own price, which rises while the block is over the budget and falls otherwise.
class Annealer {
 public:
  // It ends early at a sequence that fits and adds only `enough_seconds`.
  Annealer(const Problem& problem, const Sequence& start, std::int64_t budget_bytes, double enough_seconds,
           Effort& effort, std::uint64_t seed = 0);
  Annealer(const Annealer&) = delete;
  Annealer& operator=(const Annealer&) = delete;

  // Lowers the excess by the order alone.
  void reorder(std::int64_t work);
  // Raises one price until the schedule fits, so that the evictions that cost least per byte come first.
  bool reach(std::int64_t work);
  void anneal(std::int64_t work);

  void limit_extra_seconds(double seconds) { most_extra_seconds_ = seconds; }

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  // The fastest sequence so far that fits.
  [[nodiscard]] std::optional<Sequence>& best() { return best_; }
  [[nodiscard]] double best_seconds() const { return best_seconds_; }
  [[nodiscard]] bool done() const { return best_seconds_ <= enough_seconds_ || effort_.stopped(); }

 private:
  [[nodiscard]] double cost() const { return schedule_.extra_seconds() + links_.stall_seconds(); }
  void run_until(std::int64_t work, double heat, bool reorder_only = false);
  bool accept(double limit);
  void adjust_prices(double relief);
  void record();

  const Problem& problem_;
  Schedule schedule_;
  Links links_;
  Random random_;
  Moves moves_;
  Effort& effort_;
  double unit_seconds_;
  double enough_seconds_;
  double most_extra_seconds_ = std::numeric_limits<double>::infinity();
  double price_ = 0;  // Where reach() ended.
  std::optional<Sequence> best_;
  double best_seconds_ = std::numeric_limits<double>::infinity();
  std::int64_t next_record_ = 0;
};

}  // namespace lowtide::planner
