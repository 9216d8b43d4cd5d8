#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lowtide/placement.h"

namespace lowtide {

namespace detail {
struct PolicyRule;
}  // namespace detail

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

// Says what becomes of each tensor that is made inside a checkpointed region. A region's inputs cannot be recomputed:
// for them, Placement::remat means that they stay. Cheap to copy.
class Policy {
 public:
  using Function = std::function<std::optional<Placement>(const TensorInfo&)>;

  Policy();  // nothing_saveable.
  // Answers for these names only. Throws std::invalid_argument for an empty name or a recomputed layer input.
  explicit Policy(const std::map<std::string, Placement>& by_name);
  explicit Policy(Function function);

  // No answer means that the policy leaves the tensor open: to the planner under a budget, else to be recomputed.
  [[nodiscard]] std::optional<Placement> place(const TensorInfo& tensor) const;
  // Whether it is known to offload. What a function answers is known only once it is asked.
  [[nodiscard]] bool offloads() const;
  [[nodiscard]] std::string to_string() const;
  // By what they keep, not by spelling: preset("full") == nothing_saveable(). A function equals only its copies.
  bool operator==(const Policy& other) const;

 private:
  friend struct detail::PolicyRule;
  explicit Policy(std::shared_ptr<const detail::PolicyRule> rule);

  std::shared_ptr<const detail::PolicyRule> rule_;
};

std::ostream& operator<<(std::ostream& stream, const Policy& policy);

// JAX's policies and MaxText's presets. Each answers for every tensor: what it does not list is recomputed. Bad
// arguments throw std::invalid_argument.
namespace policies {

using Names = std::vector<std::string>;

[[nodiscard]] Policy everything_saveable();
[[nodiscard]] Policy nothing_saveable();
// The outputs of matrix products, fused attention and convolutions.
[[nodiscard]] Policy dots_saveable();
// The outputs of linear layers, but not of attention's products or of convolutions.
[[nodiscard]] Policy dots_with_no_batch_dims_saveable();
[[nodiscard]] inline Policy checkpoint_dots() { return dots_saveable(); }
[[nodiscard]] inline Policy checkpoint_dots_with_no_batch_dims() { return dots_with_no_batch_dims_saveable(); }

[[nodiscard]] Policy save_only_these_names(const Names& names);
// Every named tensor but these, and no unnamed one.
[[nodiscard]] Policy save_any_names_but_these(const Names& names);
// Every tensor but these.
[[nodiscard]] Policy save_anything_except_these_names(const Names& names);

// The only memory kinds are "device" as the source and "pinned_host" as the destination.
[[nodiscard]] Policy offload_dot_with_no_batch_dims(std::string_view offload_src = "device",
                                                    std::string_view offload_dst = "pinned_host");

struct SaveAndOffload {
  Names names_which_can_be_saved;
  Names names_which_can_be_offloaded;
  std::string offload_src = "device";
  std::string offload_dst = "pinned_host";
};
[[nodiscard]] Policy save_and_offload_only_these_names(const SaveAndOffload& options);

// Saves what either saves. Where one keeps a tensor and the other offloads it, the one that lists its name decides;
// if neither does, it is offloaded. A name that one lists to keep and the other to offload is an error.
[[nodiscard]] Policy save_from_both_policies(const Policy& policy_1, const Policy& policy_2);

// MaxText's `custom` preset. The keys are MaxText's; "decoder_layer_input" is kept unless it is given.
[[nodiscard]] Policy custom(const std::map<std::string, Placement>& keys);

// One of MaxText's presets. Throws std::invalid_argument, with the nearest names, for an unknown one.
[[nodiscard]] Policy preset(std::string_view name);

}  // namespace policies

}  // namespace lowtide
