#pragma once

#include <cstdint>
#include <vector>

namespace lowtide::planner {

// Maximum flow by Dinic's algorithm, from node 0 to node 1.
class Flow {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;

  explicit Flow(std::size_t nodes) : first_(nodes, -1) {}

  // Returns the edge's id. Capacities may be infinite, but no whole path may be.
  int add_edge(int from, int to);
  // Also clears the edge's flow.
  void set_capacity(int edge, double capacity);
  [[nodiscard]] double flow_on(int edge) const { return edges_[edge ^ 1].room; }

  // Stops after about `work` steps. The flow is feasible even then, so its value bounds every cut from below.
  double maximize(std::int64_t work);
  // After maximize(): whether the node is on the source's side of the cut.
  [[nodiscard]] bool reached(int node) const { return depth_[node] >= 0; }

 private:
  struct Edge {
    int to;
    int next;
    double room;
  };

  void find_depths();
  double push_along_shortest_paths(std::int64_t& work);

  std::vector<Edge> edges_;
  std::vector<int> first_;
  std::vector<int> depth_;
};

}  // namespace lowtide::planner
