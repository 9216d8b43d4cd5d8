#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "lowtide/graph.h"
#include "lowtide/planner.h"

namespace lowtide::planner {

inline constexpr std::int32_t kNone = -1;

// Lists of ids, one per row, in two flat arrays.
class Rows {
 public:
  using Entries = std::vector<std::pair<std::int32_t, std::int32_t>>;

  Rows() = default;
  // From (row, id) pairs. Each list comes out sorted and without repeats.
  Rows(std::size_t rows, Entries entries);

  std::span<const std::int32_t> operator[](std::size_t row) const {
    return {ids_.data() + starts_[row], ids_.data() + starts_[row + 1]};
  }

 private:
  std::vector<std::uint32_t> starts_;
  std::vector<std::int32_t> ids_;
};

struct OpFacts {
  double seconds = 0;
  std::int64_t output_bytes = 0;
  std::int64_t workspace_bytes = 0;
  bool can_rerun = false;
};

struct ValueFacts {
  std::int64_t bytes = 0;  // Zero for what the search does not track: pinned values, views and empty ones.
  OpId producer = kNone;
  bool can_remake = false;
  bool can_offload = false;
  bool must_leave = false;  // Its placement forbids it to stay in memory across the turn.
};

// A loop-free graph as the search sees it. A read of a view is a read of its storage, and whatever takes no memory is
// only a constraint on the order of first runs.
struct Problem {
  // With `split`, there is a turn even without placements.
  Problem(const Graph& graph, Order order, bool split = false);

  [[nodiscard]] OpId op_count() const { return static_cast<OpId>(ops.size()); }
  // The ops in their listed order, with the turn in its place.
  [[nodiscard]] std::vector<OpId> listed_order() const;

  const Graph& graph;
  Order order;
  std::vector<OpFacts> ops;
  std::vector<ValueFacts> values;
  std::vector<ValueId> storage;  // Per value: itself or, for a view, what it finally looks at.
  std::vector<ValueId> results;
  std::vector<std::pair<ValueId, Hold>> holds;
  std::size_t given_holds = 0;  // The first so many are the graph's; the rest bind only the search.
  Rows reads;                   // Per op.
  Rows writes;                  // Per op.
  Rows held;                    // Per op: the values with a hold that starts or ends there.
  Rows before;                  // Per op, in free order: those that must first run before it, beyond what `reads` says.
  Rows after;
  // Where it matters, one more op that does nothing stands just before `backward`. No first run crosses it.
  OpId turn = kNone;
  OpId backward = 0;
  std::vector<ValueId> unmet;
  std::int64_t pinned_bytes = 0;
  double plain_seconds = 0;
  double mean_bytes = 1;  // Of an op's outputs.

 private:
  void find_storage();
  void link();
  void find_freedom();
  void order_first_runs();
  void apply_placements();
  [[nodiscard]] OpId infer_backward() const;
};

}  // namespace lowtide::planner
