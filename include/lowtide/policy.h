#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lowtide/placement.h"

namespace lowtide {

// The classes of op that JAX's policies tell apart.
enum class OpKind : std::uint8_t { other, dot, batched_dot, convolution };

// What a policy is told about a tensor.
struct TensorInfo {
  std::string op;      // The op that made it, such as "aten::addmm".
  std::string name;    // From checkpoint_name or the table of names; empty if it has none.
  std::string module;  // The path of the module that made it.
  std::int64_t bytes = 0;
  OpKind kind = OpKind::other;
};

// Says what becomes of each tensor that is made inside a checkpointed region. Cheap to copy.
class Policy {
 public:
  using Function = std::function<std::optional<Placement>(const TensorInfo&)>;

  Policy();  // nothing_saveable.
  explicit Policy(std::map<std::string, Placement> by_name);
  explicit Policy(Function function);

  // No answer means that the policy leaves the tensor open: to the planner under a budget, else to be recomputed.
  [[nodiscard]] std::optional<Placement> place(const TensorInfo& tensor) const;
  [[nodiscard]] bool offloads() const;
  [[nodiscard]] std::string to_string() const;
  bool operator==(const Policy& other) const;

  struct Rule;
  explicit Policy(std::shared_ptr<const Rule> rule);

 private:
  std::shared_ptr<const Rule> rule_;
};

namespace policies {

// One of MaxText's presets. Throws std::invalid_argument, with the nearest names, for an unknown one.
[[nodiscard]] Policy preset(std::string_view name);

}  // namespace policies

}  // namespace lowtide
