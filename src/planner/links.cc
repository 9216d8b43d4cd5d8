#include "planner/links.h"

#include <algorithm>
#include <array>

namespace lowtide::planner {
namespace {

constexpr double kSlack = 1.25;
constexpr double kToll = 0.02;

}  // namespace

double copy_seconds(const Problem& problem, const Task& task) {
  const Tier& tier = problem.graph.tiers[task.tier];
  const auto bytes = static_cast<double>(problem.values[task.id].bytes);
  return kSlack * (task.kind == Task::Kind::store ? tier.write_latency_seconds + bytes / tier.write_bytes_per_second
                                                  : tier.read_latency_seconds + bytes / tier.read_bytes_per_second);
}

double toll_seconds(const Problem& problem, const Task& task) { return kToll * copy_seconds(problem, task); }

void Links::list_moments() {
  moments_.clear();
  // At one task: compute waits, then reads are queued, then the task runs, and then its outputs' writes are queued.
  const auto add = [&](Node at, int phase, Node copy) {
    const auto value = static_cast<std::uint64_t>(schedule_.task(copy).id);
    moments_.push_back(
        {std::uint64_t{schedule_.key(at)} << 32 | std::uint64_t(phase) << 30 | value, at, copy, phase == 0});
  };
  for (const Node node : schedule_.extras()) {
    const Task& task = schedule_.task(node);
    if (task.kind == Task::Kind::run) continue;
    if (node >= std::ssize(done_)) done_.resize(2 * node);
    const std::span<const Event> events = schedule_.events(task.id);
    auto event = std::ranges::find(events, node, &Event::node);
    if (task.kind == Task::Kind::load) {
      add(node, 1, node);
      add(event[1].node, 0, node);
    } else {
      while (event->kind != Event::Kind::make) --event;
      add(event->node, 2, node);
      add(node, 0, node);
    }
  }
  std::ranges::sort(moments_, {}, &Moment::rank);
  schedule_.spend(schedule_.extras().size() + 24 * moments_.size());
}

double Links::stall_seconds() {
  if (schedule_.problem().graph.tiers.empty()) return 0;
  list_moments();
  std::array<double, 2 * kMaxTiers> link_free{};
  double stall = 0;
  double block_start = 0;
  int block = 0;
  for (const Moment& moment : moments_) {
    for (; block < schedule_.block_of(moment.at); ++block) block_start += schedule_.blocks()[block].level.seconds;
    const double now = block_start + schedule_.offset_seconds(moment.at) + stall;
    if (moment.wait) {
      stall += std::max(0.0, done_[moment.copy] - now);
      continue;
    }
    const Task& task = schedule_.task(moment.copy);
    double& free = link_free[2 * task.tier + (task.kind == Task::Kind::load ? 1 : 0)];
    free = std::max(free, now + schedule_.seconds(moment.at)) + copy_seconds(schedule_.problem(), task);
    done_[moment.copy] = free;
  }
  return stall;
}

Node Links::shifted(Node node, double seconds) const {
  const int step = seconds < 0 ? -1 : 1;
  for (double left = std::abs(seconds); left > 0;) {
    const Node next = schedule_.advance(node, step);
    if (next == node) break;
    left -= schedule_.seconds(step < 0 ? next : node);
    node = next;
    schedule_.spend(4);
  }
  return node;
}

}  // namespace lowtide::planner
