#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lowtide/placement.h"

namespace lowtide {

using ValueId = std::int32_t;  // An index into Graph::values.
using OpId = std::int32_t;     // An index into Graph::ops.

// Larger input is refused.
inline constexpr std::int64_t kMaxOps = 4'000'000;                     // In a graph.
inline constexpr std::int64_t kMaxValues = 8'000'000;                  // In a graph.
inline constexpr std::int64_t kMaxSteps = 64'000'000;                  // In a plan.
inline constexpr std::int64_t kMaxTotalBytes = std::int64_t{1} << 60;  // All the sizes in a graph, added up.
inline constexpr std::int64_t kMaxTrips = 1'000'000'000;
inline constexpr int kMaxLoopDepth = 4;
inline constexpr int kMaxTiers = 8;

// Someone else holds the value from the first run of `first` through the first run of `last`. For that time one copy of
// it stays in memory, whatever the plan does: the copy that `first` makes or would read.
struct Hold {
  OpId first = 0;
  OpId last = 0;

  bool operator==(const Hold&) const = default;
};

// A value that is read needs an op that makes it, unless it is pinned or a view of a pinned value.
struct Value {
  std::int64_t bytes = 0;
  std::string name;
  bool pinned = false;             // Lives throughout the step.
  std::optional<ValueId> view_of;  // Takes no bytes of its own, and keeps that value alive.
  std::vector<Hold> holds;
  std::optional<Placement> placement;  // How it crosses Graph::backward, where the user has fixed that.
  std::string module;                  // For reports: where in the model it is made.
  std::string kind;                    // For reports: "parameter", "activation", "gradient" and the like.
};

struct Graph;

// A loop that is differentiated. The op that carries it stands for the forward sweep, and `reverse` for the backward
// sweep. Both run once, and the body's time and memory are added to their own.
struct Loop {
  // One trip: its forward ops, then from `body->backward` on, its backward ops. Its pinned values are the carry and
  // what the outer graph already counts, such as weights. Its results are those of the backward ops.
  std::shared_ptr<const Graph> body;
  std::int64_t trips = 0;
  std::vector<ValueId> carry;   // The pinned values of the body that hold the incoming carry.
  std::optional<OpId> reverse;  // A later op of the outer graph. Without it, the loop's op does both sweeps.
};

struct Op {
  std::string name;
  double seconds = 0;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::int64_t workspace_bytes = 0;  // Taken only while the op runs.
  bool once = false;                 // Must not be rerun. Such ops also keep their order among themselves.
  std::optional<Loop> loop;
};

// A place outside the budget where values can wait. Each direction carries one copy at a time.
struct Tier {
  std::string name;
  std::int64_t capacity_bytes = 0;
  double write_bytes_per_second = 0;
  double read_bytes_per_second = 0;
  double write_latency_seconds = 0;
  double read_latency_seconds = 0;
  double compute_seconds_per_byte = 0;  // What a copy takes away from compute, as when they share a processor.
};

// One step of training, with its ops in a valid order.
struct Graph {
  std::vector<Value> values;
  std::vector<Op> ops;
  std::vector<ValueId> results;
  std::vector<Tier> tiers;
  // The first op of the backward pass. A loop's body needs it. Otherwise only placements use it, and it defaults to the
  // first that makes a "gradient", or else to the point that the longest waits cross.
  std::optional<OpId> backward;

  // Throws std::invalid_argument, with the place, unless this is a valid graph.
  void validate() const;

  // Throws std::invalid_argument, with the place, for a file that is not a valid graph.
  [[nodiscard]] static Graph load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;
};

}  // namespace lowtide
