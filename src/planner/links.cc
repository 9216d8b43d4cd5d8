#include "planner/links.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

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

double toll_seconds(const Problem& problem, const Task& task) {
  const double per_byte = problem.graph.tiers[task.tier].compute_seconds_per_byte;
  return kToll * copy_seconds(problem, task) + per_byte * static_cast<double>(problem.values[task.id].bytes);
}

Links::Links(const Schedule& schedule) : schedule_(schedule) {
  for (ValueId value = 0; value < std::ssize(schedule.problem().values); ++value) list_moments(value);
  merge_moments();
  stall_seconds_ = play(std::numeric_limits<double>::infinity());
  moments_.swap(merged_);
}

std::uint64_t Links::rank(const Moment& moment) const {
  return std::uint64_t{schedule_.key(moment.at)} << 32 | static_cast<std::uint64_t>(moment.phase) << 30 | moment.value;
}

void Links::list_moments(ValueId value) {
  if (!schedule_.problem().values[value].can_offload) return;
  const std::span<const Event> events = schedule_.events(value);
  Node made = kNone;
  for (auto event = events.begin(); event != events.end(); ++event) {
    const Node node = event->node;
    const Task& task = schedule_.task(node);
    if (event->kind == Event::Kind::make) made = node;
    if (task.kind == Task::Kind::run) continue;
    if (node >= std::ssize(done_)) done_.resize(node + node / 4 + 1);
    const bool load = task.kind == Task::Kind::load;
    const auto link = static_cast<std::uint8_t>(2 * task.tier + (load ? 1 : 0));
    changed_.push_back(
        {made, node, value, load ? Phase::read : Phase::write, link, copy_seconds(schedule_.problem(), task)});
    changed_.push_back({load ? event[1].node : node, node, value, Phase::wait});
  }
}

// The tasks of an untouched value have not moved, so its moments are still in order.
void Links::merge_moments() {
  std::ranges::sort(changed_, {}, [&](const Moment& moment) { return rank(moment); });
  merged_.clear();
  auto next = changed_.begin();
  for (const Moment& moment : moments_) {
    if (schedule_.is_touched(moment.value)) continue;
    for (; next != changed_.end() && rank(*next) < rank(moment); ++next) merged_.push_back(*next);
    merged_.push_back(moment);
  }
  merged_.insert(merged_.end(), next, changed_.end());
  schedule_.spend(16 * changed_.size() + 3 * merged_.size());
}

double Links::play(double most_stall_seconds) {
  std::array<double, 2 * kMaxTiers> link_free{};
  double stall = 0;
  double block_start = 0;
  int block = 0;
  for (const Moment& moment : merged_) {
    for (; block < schedule_.block_of(moment.at); ++block) block_start += schedule_.blocks()[block].level.seconds;
    double now = block_start + schedule_.offset_seconds(moment.at) + stall;
    if (moment.phase == Phase::wait) {
      stall += std::max(0.0, done_[moment.copy] - now);
      if (stall > most_stall_seconds) break;
    } else {
      if (moment.phase == Phase::write) now += schedule_.seconds(moment.at);
      done_[moment.copy] = link_free[moment.link] = std::max(link_free[moment.link], now) + moment.seconds;
    }
  }
  return stall;
}

bool Links::accept(double most_stall_seconds) {
  if (most_stall_seconds < 0) return false;
  if (schedule_.problem().graph.tiers.empty()) return true;
  changed_.clear();
  for (std::size_t index = 0; index < schedule_.touched_count(); ++index) list_moments(schedule_.touched(index));
  merge_moments();
  const double stall = play(most_stall_seconds);
  if (stall > most_stall_seconds) return false;
  stall_seconds_ = stall;
  moments_.swap(merged_);
  return true;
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
