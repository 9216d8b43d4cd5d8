#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lowtide/placement.h"

namespace lowtide {

using ValueId = std::int32_t;  // An index into Graph::values.
using OpId = std::int32_t;     // An index into Graph::ops.

// Someone else holds the value from the first run of `first` through the first run of `last`. For that time one copy of
// it stays in memory, whatever the plan does.
struct Hold {
  OpId first = 0;
  OpId last = 0;

  bool operator==(const Hold&) const = default;
};

struct Value {
  std::int64_t bytes = 0;
  std::string name;
  bool pinned = false;             // Lives throughout the step.
  std::optional<ValueId> view_of;  // Takes no bytes of its own, and keeps that value alive.
  std::vector<Hold> holds;
  std::optional<Placement> placement;  // A choice that the user has fixed.
  std::string module;                  // For reports: where in the model it is made.
  std::string kind;                    // For reports: "parameter", "activation", "gradient" and the like.
};

struct Op {
  std::string name;
  double seconds = 0;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::int64_t workspace_bytes = 0;  // Taken only while the op runs.
  bool once = false;                 // Must not be rerun. Such ops also keep their order among themselves.
};

// A place outside the budget where values can wait. Each direction carries one copy at a time.
struct Tier {
  std::string name;
  std::int64_t capacity_bytes = 0;
  double write_bytes_per_second = 0;
  double read_bytes_per_second = 0;
  double write_latency_seconds = 0;
  double read_latency_seconds = 0;
};

// One step of training, with its ops in a valid order.
struct Graph {
  std::vector<Value> values;
  std::vector<Op> ops;
  std::vector<ValueId> results;
  std::vector<Tier> tiers;

  // Throws std::invalid_argument, with the place, for a file that is not a valid graph.
  [[nodiscard]] static Graph load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;
};

}  // namespace lowtide
