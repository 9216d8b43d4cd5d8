#include "estimate/heap.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "lowtide/simulator.h"

namespace lowtide {
namespace {

constexpr std::int64_t page_bytes = 4096;
// A request of the threshold or more that fits no hole is mapped apart. Freeing such a block raises the threshold.
constexpr std::int64_t first_threshold = 128 << 10;
constexpr std::int64_t highest_threshold = 32 << 20;
constexpr int trials = 8;
constexpr int steps = 3;

struct Event {
  std::int32_t step = 0;
  bool frees = false;
  std::size_t block = 0;
  std::int64_t bytes = 0;

  auto operator<=>(const Event&) const = default;
};

class Heap {
 public:
  Heap(double merging_share, unsigned seed) : merging_share_(merging_share), random_(seed) {}

  void allocate(const Event& event) {
    // An aligned request asks for a little more than its size, so it does not fit the hole of its own twin.
    const auto hole = by_size_.lower_bound({event.bytes + 1, 0});
    if (hole != by_size_.end()) {
      const auto [bytes, start] = *hole;
      fill(start);
      open(start + event.bytes, bytes - event.bytes);
      starts_[event.block] = start;
    } else if (event.bytes >= threshold_) {
      mapped_bytes_ += event.bytes;
    } else {
      starts_[event.block] = top_;
      top_ += event.bytes;
    }
    peak_bytes_ = std::max(peak_bytes_, top_ + mapped_bytes_);
  }

  void release(const Event& event) {
    const auto block = starts_.extract(event.block);
    if (block.empty()) {
      mapped_bytes_ -= event.bytes;
      if (event.bytes <= highest_threshold) threshold_ = std::max(threshold_, event.bytes + 1);
      return;
    }
    std::int64_t start = block.mapped();
    std::int64_t end = start + event.bytes;
    if (random_() < merging_share_ * std::mt19937::max()) {
      if (by_start_.contains(end)) end += fill(end);
      auto before = by_start_.lower_bound(start);
      if (before != by_start_.begin() && (--before, before->first + before->second == start))
        start -= fill(before->first);
    }
    open(start, end - start);
  }

  // Between steps the small allocations are gone too.
  void end_step() {
    by_start_.clear();
    by_size_.clear();
    open(0, top_);
  }

  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }

 private:
  void open(std::int64_t start, std::int64_t bytes) {
    by_start_[start] = bytes;
    by_size_.insert({bytes, start});
  }

  std::int64_t fill(std::int64_t start) {
    const std::int64_t bytes = by_start_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  double merging_share_;
  std::mt19937 random_;
  std::map<std::int64_t, std::int64_t> by_start_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
  std::map<std::size_t, std::int64_t> starts_;  // Of the blocks in the heap.
  std::int64_t threshold_ = first_threshold;
  std::int64_t top_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
};

// Small allocations settle between the large ones, and keep holes from merging. Where much is convolutions' scratch,
// oneDNN's many cached objects let none merge. Both numbers are fitted to measured peaks.
double merging_share(const Graph& graph) {
  double scratch = 0;
  double tensors = 0;
  for (const Op& op : graph.ops) scratch += op.workspace_bytes;
  for (const Value& value : graph.values) tensors += value.pinned ? 0 : value.bytes;
  return 0.4 * std::max(0.0, 1 - 2.5 * scratch / std::max(tensors, 1.0));
}

std::vector<Event> list_events(const Graph& graph, const Simulation& simulation) {
  std::vector<Event> events;
  const auto add = [&](std::int32_t first, std::int32_t last, std::int64_t bytes) {
    if (bytes < page_bytes) return;
    const std::size_t block = events.size();
    events.push_back({first, false, block, bytes});
    events.push_back({last, true, block, bytes});
  };
  // A kernel's scratch is usually a copy each of two operands, taken before its result.
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) {
    for (int copy = 0; copy < 2; ++copy) add(op, op, graph.ops[op].workspace_bytes / 2);
  }
  for (const Lifetime& stay : simulation.lifetimes)
    add(stay.first_step, stay.last_step, graph.values[stay.value].bytes);
  std::ranges::sort(events);
  return events;
}

}  // namespace

std::int64_t malloc_slack_bytes(const Graph& graph) {
  const Simulation simulation = simulate(graph, plain_plan(graph));
  const std::vector<Event> events = list_events(graph, simulation);
  std::int64_t resident = 0;
  for (int trial = 0; trial < trials; ++trial) {
    Heap heap(merging_share(graph), trial);
    for (int step = 0; step < steps; ++step) {
      for (const Event& event : events) event.frees ? heap.release(event) : heap.allocate(event);
      heap.end_step();
    }
    resident += heap.peak_bytes() / trials;
  }
  for (const Value& value : graph.values) resident += value.pinned ? value.bytes : 0;
  return std::max<std::int64_t>(resident - simulation.peak_bytes, 0);
}

}  // namespace lowtide
