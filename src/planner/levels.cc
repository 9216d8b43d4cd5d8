#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>

#include "planner/loop.h"

namespace lowtide {
namespace {

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

bool power_reaches(std::int64_t base, int exponent, std::int64_t target) {
  std::int64_t power = 1;
  for (; exponent > 0 && power < target; --exponent) power *= base;
  return power >= target;
}

// Splits `count` innermost segments of `inner` trips over `depth` levels. Even fan-outs need the fewest checkpoints.
std::vector<std::int64_t> nest(std::int64_t count, std::int64_t inner, int depth) {
  std::vector<std::int64_t> segments = {inner};
  for (; depth > 1; --depth) {
    auto fan_out = std::max<std::int64_t>(2, static_cast<std::int64_t>(std::pow(count, 1.0 / depth)) - 1);
    while (!power_reaches(fan_out, depth, count)) ++fan_out;
    if (fan_out >= count) break;
    segments.insert(segments.begin(), segments.front() * fan_out);
    count = divide_up(count, fan_out);
  }
  return segments;
}

LoopLevels measure(const LoopCosts& costs, int option, std::vector<std::int64_t> segments, std::int64_t budget_bytes) {
  const TripOption& trip = costs.options[option];
  LoopLevels levels{.segments = std::move(segments), .option = option};
  std::int64_t length = costs.trips;
  for (const std::int64_t segment : levels.segments) {
    levels.peak_bytes += divide_up(length, segment) * costs.carry_bytes;
    length = segment;
  }
  levels.peak_bytes += length * trip.saved_bytes + trip.working_bytes;
  levels.held_bytes = levels.segments.empty() ? costs.trips * trip.saved_bytes
                                              : divide_up(costs.trips, levels.segments[0]) * costs.carry_bytes;
  const auto sweeps = static_cast<double>(levels.segments.size() + 1);
  levels.seconds = static_cast<double>(costs.trips) * (sweeps * costs.forward_seconds + trip.backward_seconds);
  levels.fits = levels.peak_bytes <= budget_bytes;
  return levels;
}

// Lower is better.
std::tuple<bool, std::int64_t, double, std::size_t, int, std::int64_t> rank(const LoopLevels& levels,
                                                                            std::int64_t trips) {
  int remainders = 0;
  for (const std::int64_t segment : levels.segments) {
    remainders += trips % segment != 0 ? 1 : 0;
    trips = segment;
  }
  return {!levels.fits,     levels.fits ? 0 : levels.peak_bytes, levels.seconds, levels.segments.size(), remainders,
          levels.peak_bytes};
}

void check(const LoopCosts& costs) {
  if (costs.trips < 1 || costs.trips > kMaxTrips) {
    throw std::invalid_argument("plan_levels: trips is " + std::to_string(costs.trips) +
                                "; it must lie between 1 and " + std::to_string(kMaxTrips));
  }
  if (costs.options.empty()) throw std::invalid_argument("plan_levels: give at least one option");
  for (const TripOption& option : costs.options) {
    for (const std::int64_t bytes : {costs.carry_bytes, option.saved_bytes, option.working_bytes}) {
      if (bytes < 0 || bytes > kMaxTotalBytes / costs.trips) {
        throw std::invalid_argument("plan_levels: the size " + std::to_string(bytes) + " is negative or overflows");
      }
    }
    for (const double seconds : {costs.forward_seconds, option.backward_seconds}) {
      if (!(seconds >= 0 && std::isfinite(seconds)))
        throw std::invalid_argument("plan_levels: a time is negative or not finite");
    }
  }
}

}  // namespace

LoopLevels plan_levels(const LoopCosts& costs, std::int64_t budget_bytes) {
  check(costs);
  LoopLevels best = measure(costs, 0, {}, budget_bytes);
  const auto consider = [&](int option, std::vector<std::int64_t> segments) {
    LoopLevels levels = measure(costs, option, std::move(segments), budget_bytes);
    if (rank(levels, costs.trips) < rank(best, costs.trips)) best = std::move(levels);
  };
  for (int option = 0; option < std::ssize(costs.options); ++option) consider(option, {});
  for (int depth = 1; std::int64_t{1} << (depth - 1) < costs.trips; ++depth) {
    for (int option = 0; option < std::ssize(costs.options); ++option) {
      // Only the shortest segment for each number of segments is worth trying, and long ones only in flat nestings.
      for (std::int64_t inner = 1; inner < costs.trips;) {
        const std::int64_t count = divide_up(costs.trips, inner);
        if (depth > 1 && inner > 64 && power_reaches(inner / 4, depth, costs.trips)) break;
        consider(option, nest(count, inner, depth));
        inner = divide_up(costs.trips, count - 1);
      }
    }
    const double next_sweeps = static_cast<double>(costs.trips) * (depth + 2) * costs.forward_seconds;
    if (best.fits && best.seconds <= next_sweeps) break;
  }
  return best;
}

}  // namespace lowtide
