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

  bool operator==(const PlanStep&) const = default;
};

// A schedule for a Graph. A read binds to the latest earlier run of the value's producer, or prefetch of the value.
struct Plan {
  std::vector<PlanStep> steps;

  // Throws std::invalid_argument, with the place, for a file that is not a valid plan.
  [[nodiscard]] static Plan load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;
};

}  // namespace lowtide
