#include <cmath>
#include <stdexcept>
#include <string>

#include "graph/describe.h"
#include "lowtide/graph.h"

namespace lowtide {
namespace {

constexpr double kMaxSeconds = 1e30;

class Validator {
 public:
  Validator(const Graph& graph, std::string prefix, int depth)
      : graph_(graph), prefix_(std::move(prefix)), depth_(depth) {}

  void run() {
    check_count("ops", graph_.ops.size(), kMaxOps);
    check_count("values", graph_.values.size(), kMaxValues);
    check_count("tiers", graph_.tiers.size(), kMaxTiers);
    producer_.assign(graph_.values.size(), -1);
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) check_op(op);
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) check_value(value);
    check_views();
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) check_reads(op);
    for (const ValueId value : graph_.results) {
      if (!is_value(value)) fail("results", missing(value));
      if (producer_[value] < 0 && !resident_[value]) fail("results", never_made(value));
    }
    for (std::size_t tier = 0; tier < graph_.tiers.size(); ++tier) check_tier(tier);
    if (graph_.backward && !is_op(*graph_.backward)) {
      fail("backward", "there is no op " + std::to_string(*graph_.backward));
    }
  }

 private:
  [[noreturn]] void fail(const std::string& place, const std::string& problem) const {
    throw std::invalid_argument(prefix_ + place + ": " + problem);
  }
  [[noreturn]] void fail_op(OpId op, const std::string& problem) const { fail(describe_op(graph_, op), problem); }
  [[noreturn]] void fail_value(ValueId value, const std::string& problem) const {
    fail(describe_value(graph_, value), problem);
  }

  bool is_value(ValueId value) const { return value >= 0 && value < std::ssize(graph_.values); }
  bool is_op(OpId op) const { return op >= 0 && op < std::ssize(graph_.ops); }

  std::string missing(ValueId value) const {
    return "value " + std::to_string(value) + " is missing; the graph has " + std::to_string(graph_.values.size()) +
           " values, numbered from 0";
  }
  std::string never_made(ValueId value) const {
    return "no op makes " + describe_value(graph_, value) + "; add its op, or mark it \"pinned\" if it is an input";
  }

  void check_count(const char* place, std::size_t count, std::int64_t limit) const {
    if (count > limit) fail(place, "there are " + std::to_string(count) + "; the limit is " + std::to_string(limit));
  }

  // Returns what is wrong with a size, or nothing.
  std::string add_bytes(std::int64_t bytes) {
    if (bytes < 0) return std::to_string(bytes) + " is negative";
    if (bytes > kMaxTotalBytes - total_bytes_) {
      return std::to_string(bytes) + " overflows: all sizes together may be 2^60 bytes at most";
    }
    total_bytes_ += bytes;
    return {};
  }

  void check_op(OpId id) {
    const Op& op = graph_.ops[id];
    if (!(op.seconds >= 0 && op.seconds <= kMaxSeconds)) fail_op(id, "seconds must lie between 0 and 1e30");
    if (const auto problem = add_bytes(op.workspace_bytes); !problem.empty()) fail_op(id, "workspace_bytes " + problem);
    for (const ValueId value : op.inputs) {
      if (!is_value(value)) fail_op(id, "inputs: " + missing(value));
    }
    for (const ValueId value : op.outputs) {
      if (!is_value(value)) fail_op(id, "outputs: " + missing(value));
      if (producer_[value] >= 0) {
        fail_op(id, describe_value(graph_, value) + " is already made by " + describe_op(graph_, producer_[value]));
      }
      producer_[value] = id;
    }
    if (op.loop) check_loop(id, *op.loop);
  }

  void check_loop(OpId id, const Loop& loop) {
    if (depth_ == kMaxLoopDepth) fail_op(id, "loops may nest " + std::to_string(kMaxLoopDepth) + " deep at most");
    if (!loop.body) fail_op(id, "the loop has no body");
    if (loop.trips < 1 || loop.trips > kMaxTrips) {
      fail_op(id,
              "trips is " + std::to_string(loop.trips) + "; it must lie between 1 and " + std::to_string(kMaxTrips));
    }
    if (loop.reverse && (!is_op(*loop.reverse) || *loop.reverse < id)) {
      fail_op(id, "reverse is " + std::to_string(*loop.reverse) + "; it must be this op or a later one");
    }
    const Graph& body = *loop.body;
    Validator inner(body, prefix_ + describe_op(graph_, id) + ": body: ", depth_ + 1);
    inner.run();
    if (body.backward.value_or(0) == 0) inner.fail("backward", "give the first backward op, after the forward ones");
    if (!body.tiers.empty()) inner.fail("tiers", "a loop's body cannot offload");
    std::vector<bool> carried(body.values.size());
    for (const ValueId value : loop.carry) {
      if (!inner.is_value(value)) fail_op(id, "carry: " + inner.missing(value));
      if (!body.values[value].pinned || carried[value]) inner.fail_value(value, "a carry is pinned, and listed once");
      carried[value] = true;
    }
    // There may be a copy per trip, and as many again in checkpoints.
    const std::int64_t copies = 2 * loop.trips + 64;
    if (inner.total_bytes_ > (kMaxTotalBytes - total_bytes_) / copies) {
      fail_op(id, "the body's sizes overflow over all trips: the limit is 2^60 bytes");
    }
    total_bytes_ += inner.total_bytes_ * copies;
  }

  void check_value(ValueId id) {
    const Value& value = graph_.values[id];
    // Each hold can keep a copy of its own.
    for (std::size_t copy = 0; copy <= value.holds.size(); ++copy) {
      if (const auto problem = add_bytes(value.bytes); !problem.empty()) fail_value(id, "bytes " + problem);
    }
    if (value.view_of && !is_value(*value.view_of)) fail_value(id, "view_of: " + missing(*value.view_of));
    for (const Hold& hold : value.holds) {
      if (!is_op(hold.first) || !is_op(hold.last) || hold.first > hold.last || hold.first < producer_[id]) {
        fail_value(id, "the hold from op " + std::to_string(hold.first) + " to op " + std::to_string(hold.last) +
                           " must name two ops in order, from the op that makes the value on");
      }
    }
  }

  // Also finds the values that need no op: pinned ones, and views of them.
  void check_views() {
    enum State : std::uint8_t { fresh, open, done };
    std::vector<State> state(graph_.values.size(), fresh);
    resident_.assign(graph_.values.size(), false);
    std::vector<ValueId> chain;
    for (ValueId id = 0; id < std::ssize(graph_.values); ++id) {
      ValueId at = id;
      for (; state[at] == fresh && graph_.values[at].view_of; at = *graph_.values[at].view_of) {
        state[at] = open;
        chain.push_back(at);
      }
      if (state[at] == open) fail_value(at, "view_of forms a cycle");
      if (state[at] == fresh) resident_[at] = graph_.values[at].pinned;
      state[at] = done;
      for (; !chain.empty(); chain.pop_back()) {
        resident_[chain.back()] = resident_[at];
        state[chain.back()] = done;
      }
      const Value& value = graph_.values[id];
      if (value.pinned && !resident_[id]) fail_value(id, "a pinned view needs a pinned base");
      if (!value.holds.empty() && producer_[id] < 0 && !resident_[id]) fail_value(id, never_made(id));
      if (!value.view_of || producer_[id] < 0) continue;
      const ValueId base = *value.view_of;
      if (producer_[base] < 0 && !resident_[base]) fail_value(id, "view_of: " + never_made(base));
      if (producer_[base] > producer_[id]) fail_value(id, "it is made before its base " + describe_value(graph_, base));
    }
  }

  void check_reads(OpId op) const {
    for (const ValueId value : graph_.ops[op].inputs) {
      if (producer_[value] < 0 && !resident_[value]) fail_op(op, never_made(value));
      if (producer_[value] >= op) {
        fail_op(op, "it reads " + describe_value(graph_, value) + " before " + describe_op(graph_, producer_[value]) +
                        " has made it: the ops form a cycle, or are not listed in a valid order");
      }
    }
  }

  void check_tier(std::size_t index) const {
    const Tier& tier = graph_.tiers[index];
    const std::string place = "tiers[" + std::to_string(index) + "]";
    if (tier.capacity_bytes < 0) fail(place, "capacity_bytes " + std::to_string(tier.capacity_bytes) + " is negative");
    for (const double rate : {tier.write_bytes_per_second, tier.read_bytes_per_second}) {
      if (!(rate >= 1 / kMaxSeconds && std::isfinite(rate))) fail(place, "both rates must be positive and finite");
    }
    for (const double latency : {tier.write_latency_seconds, tier.read_latency_seconds}) {
      if (!(latency >= 0 && latency <= kMaxSeconds)) fail(place, "a latency must lie between 0 and 1e30");
    }
    if (!(tier.compute_seconds_per_byte >= 0 && tier.compute_seconds_per_byte <= kMaxSeconds)) {
      fail(place, "compute_seconds_per_byte must lie between 0 and 1e30");
    }
  }

  const Graph& graph_;
  std::string prefix_;
  int depth_;
  std::int64_t total_bytes_ = 0;
  std::vector<OpId> producer_;
  std::vector<bool> resident_;
};

}  // namespace

void Graph::validate() const { Validator(*this, "", 0).run(); }

}  // namespace lowtide
