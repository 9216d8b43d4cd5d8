#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace lowtide {

struct PlanStep {
  enum class Kind : std::uint8_t { run, offload, prefetch };

  Kind kind = Kind::run;
  std::int32_t id = 0;    // The op to run, or the value to copy.
  std::int32_t tier = 0;  // For a copy: an index into Graph::tiers.
  // For an offload: the value stays in memory through this step at least, so that the write has time to end.
  std::int32_t until = 0;

  bool operator==(const PlanStep&) const = default;
};

struct LoopPlan;

// A schedule for a Graph. A read binds to the latest earlier run of the value's producer, or prefetch of the value.
struct Plan {
  std::vector<PlanStep> steps;
  std::vector<LoopPlan> loops;  // A loop that is not listed keeps everything.

  // Throws std::invalid_argument, with the place, for a file that is not a valid plan.
  [[nodiscard]] static Plan load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;
};

// How one loop is checkpointed.
struct LoopPlan {
  std::int32_t op = 0;
  std::vector<std::int64_t> segments;  // Trips per checkpoint, outermost level first.
  // One trip. What is alive after the first run of its last forward op is kept per trip, with the carry.
  Plan body;
};

}  // namespace lowtide
