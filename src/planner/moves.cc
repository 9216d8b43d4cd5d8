#include "planner/moves.h"

#include <algorithm>

namespace lowtide::planner {

Moves::Moves(Schedule& schedule, const Links& links, Random& random)
    : schedule_(schedule), problem_(schedule.problem()), random_(random), evictor_(schedule, links, random) {}

bool Moves::propose(double allowance, bool reorder_only) {
  schedule_.spend(24);
  const int misplaced = schedule_.misplaced();
  bool made = false;
  if (problem_.order == Order::free && (reorder_only || random_.percent(70))) {
    const Node node = random_.below(schedule_.end());
    made = node != problem_.turn && (random_.percent(15) ? drag(node) : slide(node));
  } else if (const int choice = random_.below(100); !schedule_.fits() && (choice < 50 || schedule_.extras().empty())) {
    made = evict(allowance);
  } else if (!schedule_.extras().empty()) {
    made = random_.percent(35) ? slide(random_.pick(schedule_.extras())) : restore(allowance);
  }
  if (!made) return false;
  schedule_.settle();
  if (schedule_.misplaced() > misplaced) evictor_.enforce_placements();
  return schedule_.misplaced() <= misplaced;
}

// The highest task of a random block that is over the budget.
Node Moves::pick_hot_spot() {
  const auto blocks = schedule_.blocks();
  double share = random_.unit() * schedule_.penalty();
  int chosen = 0;
  int index = 0;
  for (; index < std::ssize(blocks); ++index) {
    if (blocks[index].level.excess == 0) continue;
    chosen = index;
    share -= blocks[index].price * blocks[index].level.excess;
    if (share <= 0) break;
  }
  schedule_.spend(index);
  return schedule_.highest_in(chosen);
}

bool Moves::evict(double most_seconds) {
  const Node at = pick_hot_spot();
  for (int tries = 0; tries < 3; ++tries) {
    const auto gap = evictor_.find_gap(at);
    if (!gap) return false;
    if (evictor_.evict(*gap, at, most_seconds)) return true;
  }
  return false;
}

// Keeps a value in memory instead of remaking or reloading it, and may make room for that in another way.
bool Moves::restore(double allowance) {
  const Node node = random_.pick(schedule_.extras());
  if (schedule_.task(node).kind == Task::Kind::store) return false;
  const double most_seconds = schedule_.extra_seconds() + allowance;
  const ValueId value = random_.pick(schedule_.writes(node));
  schedule_.remove(node);
  if (random_.percent(40)) return true;
  const bool same_value = random_.percent(25);
  for (int count = 1 + (random_.percent(70) ? 0 : random_.below(4)), done = 0; done < count; ++done) {
    schedule_.measure();
    if (schedule_.fits()) break;
    const double left = most_seconds - schedule_.extra_seconds();
    if (done == 0 && same_value) {
      const Node at = pick_hot_spot();
      if (const auto gap = evictor_.gap_at(value, at)) evictor_.evict(*gap, at, left);
    } else if (!evict(left)) {
      break;
    }
  }
  return true;
}

Moves::Window Moves::window(Node node) const {
  Window window{kNone, schedule_.end()};
  const auto follow = [&](Node other) {
    if (window.after == kNone || schedule_.precedes(window.after, other)) window.after = other;
  };
  const auto lead = [&](Node other) {
    if (schedule_.precedes(other, window.before)) window.before = other;
  };
  const Task& task = schedule_.task(node);
  if (task.kind != Task::Kind::run) {
    follow(problem_.values[task.id].producer);
    for (const Event& event : schedule_.events(task.id)) {
      const Task::Kind kind = schedule_.task(event.node).kind;
      if (kind == Task::Kind::store && task.kind == Task::Kind::load) follow(event.node);
      if (kind == Task::Kind::load && task.kind == Task::Kind::store) lead(event.node);
    }
  } else if (!schedule_.is_first_run(node)) {
    follow(task.id);
  } else {
    for (const ValueId value : problem_.reads[node]) follow(problem_.values[value].producer);
    for (const OpId op : problem_.before[node]) follow(op);
    for (const OpId op : problem_.after[node]) lead(op);
    for (const ValueId value : problem_.writes[node]) {
      for (const Event& event : schedule_.events(value)) {
        if (event.node != node) lead(event.node);
      }
    }
    if (problem_.turn != kNone) node < problem_.backward ? lead(problem_.turn) : follow(problem_.turn);
    schedule_.spend(8 + problem_.reads[node].size() + problem_.before[node].size() + problem_.after[node].size());
  }
  return window;
}

Node Moves::first_reader(Node node) const {
  Node first = schedule_.end();
  for (const ValueId value : schedule_.writes(node)) {
    const auto event = std::ranges::find(schedule_.events(value), node, &Event::node);
    if (event->needed && schedule_.precedes(event[1].node, first)) first = event[1].node;
  }
  return first;
}

// Memory changes where a task passes another that shares a value with it, so those places are tried often.
Node Moves::pick_place(Node node, const Window& window) {
  const int choice = random_.below(100);
  const auto values = choice % 2 == 0 ? schedule_.reads(node) : schedule_.writes(node);
  Node place = kNone;
  if (choice < 45 && !values.empty()) {
    place = schedule_.advance(random_.pick(schedule_.events(random_.pick(values))).node, random_.below(2));
  } else {
    const int steps = static_cast<int>(random_.scale(7));
    place = schedule_.advance(node, random_.percent(50) ? steps + 1 : -steps);
  }
  if (window.after != kNone && !schedule_.precedes(window.after, place)) return schedule_.advance(window.after, 1);
  return schedule_.precedes(window.before, place) ? window.before : place;
}

bool Moves::slide(Node node) {
  const Node place = pick_place(node, window(node));
  if (place == node || place == schedule_.advance(node, 1)) return false;
  schedule_.move(node, place);
  return true;
}

// Moves a first run past the ops that it is tied to, and takes them along.
bool Moves::drag(Node node) {
  const bool later = random_.percent(50);
  const int steps = static_cast<int>(random_.scale(6));
  Node place = schedule_.advance(node, later ? steps + 1 : -steps);
  group_.assign(1, node);
  for (int followers = 8; !group_.empty();) {
    const Node top = group_.back();
    const Window range = window(top);
    const Node blocker = later ? range.before : range.after;
    if (blocker != kNone && schedule_.precedes(blocker, place) == later) {
      if (--followers < 0 || blocker == problem_.turn || !schedule_.is_first_run(blocker)) return false;
      group_.push_back(blocker);
      continue;
    }
    group_.pop_back();
    if (top == place) {
      place = schedule_.advance(place, 1);
      continue;
    }
    schedule_.move(top, place);
    if (later) place = top;
  }
  return true;
}

void Moves::place_fixed_values() {
  if (schedule_.misplaced() == 0) return;
  // In the order of need, so that a rerun's inputs are remade once, for their first reader.
  for (OpId op = problem_.backward; op < schedule_.end(); ++op) {
    for (const ValueId value : problem_.reads[op]) {
      evictor_.enforce_placement(value);
      evictor_.enforce_placements();
      schedule_.measure();
      schedule_.commit();
    }
  }
}

void Moves::tidy(Links& links, std::int64_t work) {
  const std::int64_t end = schedule_.work() + work;
  std::vector<Node> extras(schedule_.extras().begin(), schedule_.extras().end());
  std::ranges::sort(extras, std::greater<>(), [&](Node node) { return schedule_.key(node); });
  const double rounding = 1e-13 * problem_.plain_seconds;
  for (const Node node : extras) {
    if (schedule_.work() > end) return;
    if (!schedule_.contains(node)) continue;
    const Task task = schedule_.task(node);
    const Window range = window(node);
    Node place = first_reader(node);
    if (task.kind != Task::Kind::run) {
      place = links.shifted(node, (task.kind == Task::Kind::store ? 1 : -1) * copy_seconds(problem_, task));
    }
    if (!schedule_.precedes(range.after, place) || schedule_.precedes(range.before, place)) continue;
    const int misplaced = schedule_.misplaced();
    schedule_.move(node, place);
    schedule_.measure();
    const bool harmless = schedule_.fits() && schedule_.misplaced() <= misplaced;
    harmless&& links.accept(links.stall_seconds() + rounding) ? schedule_.commit() : schedule_.rollback();
  }
}

}  // namespace lowtide::planner
