#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lowtide/policy.h"

namespace lowtide {

// Every policy but a function and a union is a table, read from the top.
struct PlacementTable {
  std::map<std::string, Placement> by_name;
  std::optional<Placement> other_names;
  std::array<std::optional<Placement>, 4> by_kind;  // Indexed by OpKind.

  bool operator==(const PlacementTable&) const = default;
};

struct detail::PolicyRule {
  enum class Form : std::uint8_t { table, no_region, function, either };

  Form form = Form::table;
  std::string label;  // How the policy prints.
  PlacementTable table;
  Policy::Function function;
  const void* identity = nullptr;  // Functions that share one are equal.
  std::vector<Policy> parts;       // Of a union.

  std::set<std::string> expected_names;  // What a run should meet, or the user is warned.
  bool one_name_suffices = false;

  [[nodiscard]] static const PolicyRule& of(const Policy& policy) { return *policy.rule_; }
  [[nodiscard]] static Policy make(PolicyRule rule) {
    return Policy(std::make_shared<const PolicyRule>(std::move(rule)));
  }
};

using detail::PolicyRule;

// A table that gives one answer for every tensor.
[[nodiscard]] PlacementTable uniform_table(Placement placement);

// Adds one entry. Throws std::invalid_argument for an empty name, or one that has another placement already.
void add_name(PlacementTable& table, const std::string& name, Placement placement);

// Throws std::invalid_argument if a layer's input is to be recomputed.
void check_layer_input(const std::map<std::string, Placement>& by_name);

// `'a', 'b'`, as in a Python call.
[[nodiscard]] std::string quoted_list(const std::set<std::string>& names);

}  // namespace lowtide
