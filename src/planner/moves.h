#pragma once

#include <vector>

#include "planner/evictor.h"

namespace lowtide::planner {

// Random edits of a schedule, aimed at where it is over its budget.
class Moves {
 public:
  Moves(Schedule& schedule, const Links& links, Random& random);

  // Makes one tentative edit, and returns whether it is worth measuring. `allowance` is the most seconds that the
  // search would accept it to add. With `reorder_only`, it adds no task.
  bool propose(double allowance, bool reorder_only);

  // Carries out the placements that the user has fixed, and commits.
  void place_fixed_values();

  // Moves each rerun to just before its first reader, and gives each copy more time, where the budget allows.
  void tidy(Links& links, std::int64_t work);

 private:
  // A task can go before any task that lies after `after`, up to and including `before`.
  struct Window {
    Node after;
    Node before;
  };

  [[nodiscard]] Window window(Node node) const;
  [[nodiscard]] Node first_reader(Node node) const;
  Node pick_hot_spot();
  Node pick_place(Node node, const Window& window);
  bool evict(double most_seconds);
  bool restore(double allowance);
  bool slide(Node node);
  bool drag(Node node);

  Schedule& schedule_;
  const Problem& problem_;
  Random& random_;
  Evictor evictor_;
  std::vector<Node> group_;
};

}  // namespace lowtide::planner
