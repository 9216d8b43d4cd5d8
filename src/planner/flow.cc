#include "planner/flow.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace lowtide::planner {

int Flow::add_edge(int from, int to) {
  const auto id = static_cast<int>(edges_.size());
  edges_.push_back({to, std::exchange(first_[from], id), 0});
  edges_.push_back({from, std::exchange(first_[to], id + 1), 0});
  return id;
}

void Flow::set_capacity(int edge, double capacity) {
  edges_[edge].room = capacity;
  edges_[edge ^ 1].room = 0;
}

void Flow::find_depths() {
  depth_.assign(first_.size(), -1);
  depth_[kSource] = 0;
  std::vector<int> queue = {kSource};
  for (std::size_t at = 0; at < queue.size(); ++at) {
    const int node = queue[at];
    if (node == kSink) continue;
    for (int id = first_[node]; id >= 0; id = edges_[id].next) {
      const Edge& edge = edges_[id];
      if (edge.room <= 0 || depth_[edge.to] >= 0) continue;
      depth_[edge.to] = depth_[node] + 1;
      queue.push_back(edge.to);
    }
  }
}

// The sink is accepted at any depth. In a deep graph, that saves a phase for each length of path.
double Flow::push_along_shortest_paths(std::int64_t& work) {
  std::vector<int> cursor = first_;
  std::vector<int> path;
  double total = 0;
  while (work > 0) {
    const int node = path.empty() ? kSource : edges_[path.back()].to;
    if (node == kSink) {
      double amount = std::numeric_limits<double>::infinity();
      for (const int id : path) amount = std::min(amount, edges_[id].room);
      for (const int id : path) {
        edges_[id].room -= amount;
        edges_[id ^ 1].room += amount;
      }
      total += amount;
      work -= std::ssize(path);
      path.erase(std::ranges::find_if(path, [&](int id) { return edges_[id].room <= 0; }), path.end());
      continue;
    }
    int& id = cursor[node];
    const auto leads_on = [&](const Edge& edge) {
      return edge.room > 0 && (edge.to == kSink || depth_[edge.to] == depth_[node] + 1);
    };
    while (id >= 0 && !leads_on(edges_[id])) id = edges_[id].next;
    if (id >= 0) {
      path.push_back(id);
    } else if (path.empty()) {
      break;
    } else {
      depth_[node] = -1;
      path.pop_back();
    }
  }
  return total;
}

double Flow::maximize(std::int64_t work) {
  double total = 0;
  for (find_depths(); reached(kSink) && work > 0; find_depths()) {
    total += push_along_shortest_paths(work);
    work -= 2 * std::ssize(edges_);
  }
  return total;
}

}  // namespace lowtide::planner
