#include "lowtide/simulator.h"

#include <algorithm>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>

#include "graph/describe.h"

namespace lowtide {
namespace {

using Kind = PlanStep::Kind;

// Bytes that are taken from one step through another.
class Profile {
 public:
  explicit Profile(std::size_t steps) : change_(steps + 1) {}

  void add(std::int32_t first, std::int32_t last, std::int64_t bytes) {
    change_[first] = sum(change_[first], bytes);
    change_[last + 1] = sum(change_[last + 1], -bytes);
  }

  // The total at each step, and one more entry.
  std::vector<std::int64_t> totals() && {
    for (std::size_t step = 1; step < change_.size(); ++step) change_[step] = sum(change_[step], change_[step - 1]);
    return std::move(change_);
  }

 private:
  static std::int64_t sum(std::int64_t a, std::int64_t b) {
    if (__builtin_add_overflow(a, b, &a)) throw std::invalid_argument("steps: the live bytes overflow 64 bits");
    return a;
  }

  std::vector<std::int64_t> change_;
};

// What a loop adds to the two ops that stand for its sweeps.
struct Sweeps {
  double forward_seconds = 0;
  double backward_seconds = 0;
  double rerun_seconds = 0;
  std::int64_t held_bytes = 0;  // From one sweep through the other.
  std::int64_t forward_bytes = 0;
  std::int64_t backward_bytes = 0;
};

Sweeps simulate_loop(const Loop& loop, const LoopPlan& plan);

class Simulator {
 public:
  Simulator(const Graph& graph, const Plan& plan)
      : graph_(graph),
        plan_(plan),
        count_(static_cast<std::int32_t>(plan.steps.size())),
        first_run_(graph.ops.size(), -1),
        current_(graph.values.size(), kUnmade),
        profile_(plan.steps.size()) {}

  Simulation run() {
    if (std::ssize(plan_.steps) > kMaxSteps) throw std::invalid_argument("steps: there are too many");
    result_.steps.resize(count_);
    find_first_runs();
    bind_reads();
    add_loops();
    check_tiers();
    measure_time();
    measure_memory();
    return std::move(result_);
  }

  std::int32_t first_run(OpId op) const { return first_run_[op]; }

  // After run(): the bytes that stay from the step before `step` into it, without the pinned ones.
  std::int64_t bytes_into(std::int32_t step) const {
    std::int64_t bytes = 0;
    for (const Span& span : spans_) bytes += span.first < step && step <= span.last ? span.bytes : 0;
    return bytes;
  }

 private:
  static constexpr std::int32_t kUnmade = -1;
  static constexpr std::int32_t kPinned = -2;

  struct Stored {
    std::int32_t offload_step;
    std::int32_t last_step;
    std::int32_t stay;
  };
  struct Wait {
    std::int32_t before_step;
    std::int32_t copy_step;
  };
  struct Span {
    std::int32_t first;
    std::int32_t last;
    std::int64_t bytes;
  };

  [[noreturn]] static void fail(std::int32_t step, const std::string& problem) {
    throw std::invalid_argument("steps[" + std::to_string(step) + "]: " + problem);
  }

  void find_first_runs() {
    std::vector<bool> once(graph_.ops.size());
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) {
      if (graph_.ops[op].once || graph_.ops[op].loop) once[op] = true;
      if (graph_.ops[op].loop) once[graph_.ops[op].loop->reverse.value_or(op)] = true;
    }
    OpId last_once = -1;
    for (std::int32_t at = 0; at < count_; ++at) {
      const PlanStep& step = plan_.steps[at];
      if (step.kind != Kind::run) continue;
      if (step.id < 0 || step.id >= std::ssize(graph_.ops)) fail(at, "there is no op " + std::to_string(step.id));
      if (once[step.id] && first_run_[step.id] >= 0) fail(at, describe_op(graph_, step.id) + " must not be rerun");
      if (once[step.id] && step.id < last_once) {
        fail(at, describe_op(graph_, step.id) + " must run before " + describe_op(graph_, last_once));
      }
      if (once[step.id]) last_once = step.id;
      if (first_run_[step.id] < 0) first_run_[step.id] = at;
    }
    if (const auto skipped = std::ranges::find(first_run_, -1); skipped != first_run_.end()) {
      throw std::invalid_argument("steps: " + describe_op(graph_, skipped - first_run_.begin()) + " never runs");
    }
  }

  void bind_reads() {
    // In a valid graph, a value that is read and has no op is pinned, or a view of a pinned value.
    std::ranges::fill(current_, kPinned);
    for (const Op& op : graph_.ops) {
      for (const ValueId value : op.outputs) current_[value] = kUnmade;
    }
    std::vector<std::tuple<std::int32_t, ValueId, std::int32_t>> holds;
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      for (const Hold& hold : graph_.values[value].holds) {
        holds.emplace_back(first_run_[hold.first], value, first_run_[hold.last]);
      }
    }
    std::ranges::sort(holds);
    auto hold = holds.begin();
    for (std::int32_t at = 0; at < count_; ++at) {
      plan_.steps[at].kind == Kind::run ? bind_run(at) : bind_copy(at);
      for (; hold != holds.end() && std::get<0>(*hold) == at; ++hold) read(std::get<1>(*hold), at, std::get<2>(*hold));
    }
    for (const ValueId value : graph_.results) read(value, count_ - 1, count_ - 1, false);
  }

  void read(ValueId value, std::int32_t at, std::int32_t until, bool wait = true) {
    if (current_[value] == kPinned) return;
    if (current_[value] == kUnmade) fail(at, describe_value(graph_, value) + " is read before it is made");
    Lifetime& stay = result_.lifetimes[current_[value]];
    stay.last_step = std::max({stay.last_step, at, until});
    if (wait && plan_.steps[stay.first_step].kind == Kind::prefetch) waits_.push_back({at, stay.first_step});
  }

  void start_stay(ValueId value, std::int32_t at) {
    current_[value] = static_cast<std::int32_t>(result_.lifetimes.size());
    result_.lifetimes.push_back({value, at, at});
  }

  void bind_run(std::int32_t at) {
    const Op& op = graph_.ops[plan_.steps[at].id];
    for (const ValueId value : op.inputs) read(value, at, at);
    for (const ValueId value : op.outputs) {
      if (graph_.values[value].pinned) {
        current_[value] = kPinned;
      } else if (graph_.values[value].view_of) {
        current_[value] = kOwnView;
      } else {
        start_stay(value, at);
      }
    }
    for (const ValueId view : op.outputs) {
      if (current_[view] != kOwnView) continue;
      ValueId base = view;
      while (current_[base] == kOwnView) base = *graph_.values[base].view_of;
      read(base, at, at);
      for (ValueId link = view; link != base; link = *graph_.values[link].view_of) current_[link] = current_[base];
    }
  }

  void bind_copy(std::int32_t at) {
    const PlanStep& step = plan_.steps[at];
    if (step.id < 0 || step.id >= std::ssize(graph_.values)) fail(at, "there is no value " + std::to_string(step.id));
    if (step.tier < 0 || step.tier >= std::ssize(graph_.tiers))
      fail(at, "there is no tier " + std::to_string(step.tier));
    if (current_[step.id] == kPinned || graph_.values[step.id].view_of) {
      fail(at, describe_value(graph_, step.id) + " cannot be copied: it is pinned, a view or never made");
    }
    const auto stored = stored_.find({step.id, step.tier});
    if (step.kind == Kind::offload) {
      if (stored != stored_.end()) fail(at, describe_value(graph_, step.id) + " is already in that tier");
      if (step.until >= count_) fail(at, "until is " + std::to_string(step.until) + ", which is past the last step");
      read(step.id, at, step.until);
      stored_[{step.id, step.tier}] = {at, at, current_[step.id]};
    } else {
      if (stored == stored_.end()) fail(at, describe_value(graph_, step.id) + " has not been offloaded to that tier");
      stored->second.last_step = at;
      start_stay(step.id, at);
    }
  }

  void add_loops() {
    std::map<OpId, const LoopPlan*> plans;
    for (const LoopPlan& loop : plan_.loops) {
      if (loop.op < 0 || loop.op >= std::ssize(graph_.ops) || !graph_.ops[loop.op].loop ||
          !plans.emplace(loop.op, &loop).second) {
        throw std::invalid_argument("loops: op " + std::to_string(loop.op) + " is not a loop, or is listed twice");
      }
    }
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) {
      if (!graph_.ops[op].loop) continue;
      const Loop& loop = *graph_.ops[op].loop;
      Sweeps sweeps;
      try {
        sweeps = simulate_loop(loop, plans.contains(op) ? *plans[op] : LoopPlan{op, {}, plain_plan(*loop.body)});
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("loops: " + describe_op(graph_, op) + ": " + error.what());
      }
      const std::int32_t forward = first_run_[op];
      const std::int32_t backward = first_run_[loop.reverse.value_or(op)];
      spans_.push_back({forward, backward, sweeps.held_bytes});
      if (forward != backward) spans_.push_back({forward, forward, sweeps.forward_bytes});
      spans_.push_back({backward, backward, sweeps.backward_bytes});
      loop_seconds_[forward] += sweeps.forward_seconds;
      loop_seconds_[backward] += sweeps.backward_seconds;
      result_.rerun_seconds += sweeps.rerun_seconds;
    }
  }

  void check_tiers() const {
    for (std::int32_t tier = 0; tier < std::ssize(graph_.tiers); ++tier) {
      Profile profile(count_);
      for (const auto& [key, stored] : stored_) {
        if (key.second == tier) profile.add(stored.offload_step, stored.last_step, graph_.values[key.first].bytes);
      }
      const std::vector<std::int64_t> totals = std::move(profile).totals();
      const auto most = std::ranges::max_element(totals);
      if (*most > graph_.tiers[tier].capacity_bytes) {
        fail(most - totals.begin(), "tier " + std::to_string(tier) + " would hold " + std::to_string(*most) +
                                        " bytes, over its capacity of " +
                                        std::to_string(graph_.tiers[tier].capacity_bytes));
      }
    }
  }

  void measure_time() {
    for (const auto& [key, stored] : stored_) {
      waits_.push_back({result_.lifetimes[stored.stay].last_step + 1, stored.offload_step});
    }
    for (const Lifetime& stay : result_.lifetimes) {
      if (plan_.steps[stay.first_step].kind == Kind::prefetch) waits_.push_back({stay.last_step + 1, stay.first_step});
    }
    std::ranges::sort(waits_, {}, &Wait::before_step);
    std::vector<double> link_free(2 * graph_.tiers.size());
    double now = 0;
    auto wait = waits_.begin();
    for (std::int32_t at = 0; at <= count_; ++at) {
      const double reached = now;
      for (; wait != waits_.end() && wait->before_step == at; ++wait) {
        now = std::max(now, result_.steps[wait->copy_step].end_seconds);
      }
      result_.stall_seconds += now - reached;
      if (at == count_) break;
      result_.steps[at].stall_seconds = now - reached;
      if (plan_.steps[at].kind == Kind::run) {
        now = time_run(at, now);
      } else {
        now = time_copy(at, now, link_free);
      }
    }
    result_.seconds = now;
  }

  double time_run(std::int32_t at, double now) {
    const OpId op = plan_.steps[at].id;
    if (first_run_[op] != at) result_.rerun_seconds += graph_.ops[op].seconds;
    const auto loop = loop_seconds_.find(at);
    result_.steps[at].start_seconds = now;
    return result_.steps[at].end_seconds =
               now + graph_.ops[op].seconds + (loop == loop_seconds_.end() ? 0 : loop->second);
  }

  double time_copy(std::int32_t at, double now, std::vector<double>& link_free) {
    const PlanStep& step = plan_.steps[at];
    const Tier& tier = graph_.tiers[step.tier];
    const auto bytes = static_cast<double>(graph_.values[step.id].bytes);
    const bool write = step.kind == Kind::offload;
    double& free = link_free[2 * step.tier + (write ? 0 : 1)];
    double start = std::max(now, free);
    if (!write) start = std::max(start, result_.steps[stored_.at({step.id, step.tier}).offload_step].end_seconds);
    free = start + (write ? tier.write_latency_seconds + bytes / tier.write_bytes_per_second
                          : tier.read_latency_seconds + bytes / tier.read_bytes_per_second);
    result_.steps[at].start_seconds = start;
    result_.steps[at].end_seconds = free;
    return now + bytes * tier.compute_seconds_per_byte;
  }

  void measure_memory() {
    std::int64_t pinned = 0;
    for (const Value& value : graph_.values) pinned += value.pinned && !value.view_of ? value.bytes : 0;
    result_.peak_bytes = pinned;
    if (count_ == 0) return;
    for (const Lifetime& stay : result_.lifetimes) {
      spans_.push_back({stay.first_step, stay.last_step, graph_.values[stay.value].bytes});
    }
    profile_.add(0, count_ - 1, pinned);
    for (const Span& span : spans_) profile_.add(span.first, span.last, span.bytes);
    for (std::int32_t at = 0; at < count_; ++at) {
      if (plan_.steps[at].kind == Kind::run) profile_.add(at, at, graph_.ops[plan_.steps[at].id].workspace_bytes);
    }
    const std::vector<std::int64_t> totals = std::move(profile_).totals();
    for (std::int32_t at = 0; at < count_; ++at) result_.steps[at].live_bytes = totals[at];
    result_.peak_step = static_cast<std::int32_t>(std::ranges::max_element(totals) - totals.begin());
    result_.peak_bytes = totals[result_.peak_step];
  }

  static constexpr std::int32_t kOwnView = -3;  // A view of the op being bound, whose stay is not yet known.

  const Graph& graph_;
  const Plan& plan_;
  std::int32_t count_;
  std::vector<std::int32_t> first_run_;
  std::vector<std::int32_t> current_;  // Per value: the stay that a read binds to. A view shares its base's.
  std::map<std::pair<ValueId, std::int32_t>, Stored> stored_;
  std::map<std::int32_t, double> loop_seconds_;
  std::vector<Wait> waits_;
  std::vector<Span> spans_;
  Profile profile_;
  Simulation result_;
};

Sweeps simulate_loop(const Loop& loop, const LoopPlan& plan) {
  const Graph& body = *loop.body;
  Simulator simulator(body, plan.body);
  const Simulation trip = simulator.run();
  std::int32_t turn = 0;
  for (OpId op = 0; op < *body.backward; ++op) turn = std::max(turn, simulator.first_run(op) + 1);
  for (OpId op = *body.backward; op < std::ssize(body.ops); ++op) {
    if (simulator.first_run(op) < turn) throw std::invalid_argument("a backward op runs before the last forward op");
  }
  std::int64_t pinned = 0;
  for (const Value& value : body.values) pinned += value.pinned && !value.view_of ? value.bytes : 0;
  std::int64_t carry = 0;
  for (const ValueId value : loop.carry) carry += body.values[value].bytes;
  std::int64_t forward_peak = 0;
  for (std::int32_t at = 0; at < turn; ++at) forward_peak = std::max(forward_peak, trip.steps[at].live_bytes - pinned);
  const std::int64_t kept = simulator.bytes_into(turn);
  if (trip.peak_bytes > kMaxTotalBytes / loop.trips) throw std::invalid_argument("the live bytes overflow");

  // The most is held in the last full segment of every level, counting a checkpoint for a remainder too.
  std::int64_t length = loop.trips;
  std::int64_t checkpoints = 0;
  Sweeps sweeps;
  for (const std::int64_t segment : plan.segments) {
    if (segment < 1 || segment >= length) throw std::invalid_argument("segments must fall, from under trips down to 1");
    checkpoints += (length + segment - 1) / segment * carry;
    if (length == loop.trips) sweeps.held_bytes = checkpoints;
    length = segment;
  }
  const std::int64_t saved = length * (carry + kept);
  if (plan.segments.empty()) sweeps.held_bytes = saved;
  sweeps.forward_bytes = plan.segments.empty() ? forward_peak - kept : forward_peak + carry;
  sweeps.backward_bytes = checkpoints + saved + (trip.peak_bytes - pinned - kept) - sweeps.held_bytes;
  const auto trips = static_cast<double>(loop.trips);
  sweeps.forward_seconds = trips * trip.steps[turn - 1].end_seconds;
  const double extra_sweeps = static_cast<double>(plan.segments.size()) * sweeps.forward_seconds;
  sweeps.backward_seconds = trips * trip.seconds - sweeps.forward_seconds + extra_sweeps;
  sweeps.rerun_seconds = trips * trip.rerun_seconds + extra_sweeps;
  return sweeps;
}

}  // namespace

Simulation simulate(const Graph& graph, const Plan& plan) {
  graph.validate();
  return Simulator(graph, plan).run();
}

std::vector<ValueId> alive_at(const Graph& graph, const Simulation& simulation, std::int32_t step) {
  std::vector<ValueId> alive;
  for (const Lifetime& stay : simulation.lifetimes) {
    if (stay.first_step <= step && step <= stay.last_step) alive.push_back(stay.value);
  }
  std::ranges::stable_sort(alive, std::greater<>(), [&](ValueId value) { return graph.values[value].bytes; });
  return alive;
}

Plan plain_plan(const Graph& graph) {
  Plan plan;
  plan.steps.reserve(graph.ops.size());
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) plan.steps.push_back({Kind::run, op});
  return plan;
}

}  // namespace lowtide
