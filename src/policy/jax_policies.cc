#include <stdexcept>

#include "lowtide/policy.h"
#include "policy/rule.h"
#include "policy/support.h"

namespace lowtide::policies {
namespace {

Policy by_kind(std::string label, std::initializer_list<OpKind> kinds, Placement placement) {
  PlacementTable table = uniform_table(Placement::remat);
  for (const OpKind kind : kinds) table.by_kind[static_cast<std::size_t>(kind)] = placement;
  return PolicyRule::make({.label = std::move(label), .table = std::move(table)});
}

Policy by_name(const std::string& function, const Names& names, Placement placement, PlacementTable rest) {
  PolicyRule rule{.table = std::move(rest), .expected_names = {names.begin(), names.end()}};
  for (const std::string& name : names) add_name(rule.table, name, placement);
  rule.label = function + "(" + quoted_list(rule.expected_names) + ")";
  return PolicyRule::make(std::move(rule));
}

void check_memory_kind(const std::string& argument, std::string_view given, const std::string& valid) {
  if (given == valid) return;
  throw std::invalid_argument(argument + " is \"" + std::string(given) + "\", but must be \"" + valid +
                              R"(": offloading goes from "device" to "pinned_host", or to offload_dir on a CPU.)");
}

void check_memory_kinds(std::string_view source, std::string_view destination) {
  check_memory_kind("offload_src", source, "device");
  check_memory_kind("offload_dst", destination, "pinned_host");
}

void collect_saved_names(const Policy& policy, PlacementTable& all) {
  for (const auto& [name, placement] : PolicyRule::of(policy).table.by_name) {
    if (placement != Placement::remat) add_name(all, name, placement);
  }
  for (const Policy& part : PolicyRule::of(policy).parts) collect_saved_names(part, all);
}

}  // namespace

Policy everything_saveable() {
  return PolicyRule::make({.label = "everything_saveable", .table = uniform_table(Placement::device)});
}

Policy nothing_saveable() {
  return PolicyRule::make({.label = "nothing_saveable", .table = uniform_table(Placement::remat)});
}

Policy dots_saveable() {
  return by_kind("dots_saveable", {OpKind::dot, OpKind::batched_dot, OpKind::convolution}, Placement::device);
}

Policy dots_with_no_batch_dims_saveable() {
  return by_kind("dots_with_no_batch_dims_saveable", {OpKind::dot}, Placement::device);
}

Policy offload_dot_with_no_batch_dims(std::string_view offload_src, std::string_view offload_dst) {
  check_memory_kinds(offload_src, offload_dst);
  return by_kind("offload_dot_with_no_batch_dims('device', 'pinned_host')", {OpKind::dot}, Placement::offload);
}

Policy save_only_these_names(const Names& names) {
  return by_name("save_only_these_names", names, Placement::device, uniform_table(Placement::remat));
}

Policy save_any_names_but_these(const Names& names) {
  PlacementTable rest = uniform_table(Placement::remat);
  rest.other_names = Placement::device;
  return by_name("save_any_names_but_these", names, Placement::remat, std::move(rest));
}

Policy save_anything_except_these_names(const Names& names) {
  return by_name("save_anything_except_these_names", names, Placement::remat, uniform_table(Placement::device));
}

Policy save_and_offload_only_these_names(const SaveAndOffload& options) {
  check_memory_kinds(options.offload_src, options.offload_dst);
  PolicyRule rule{.table = uniform_table(Placement::remat)};
  const auto add = [&](const Names& names, Placement placement) {
    for (const std::string& name : names) add_name(rule.table, name, placement);
    rule.expected_names.insert(names.begin(), names.end());
    return "[" + quoted_list({names.begin(), names.end()}) + "]";
  };
  rule.label = "save_and_offload_only_these_names(names_which_can_be_saved=";
  rule.label += add(options.names_which_can_be_saved, Placement::device) + ", names_which_can_be_offloaded=";
  rule.label += add(options.names_which_can_be_offloaded, Placement::offload);
  rule.label += ", offload_src='device', offload_dst='pinned_host')";
  return PolicyRule::make(std::move(rule));
}

Policy save_from_both_policies(const Policy& policy_1, const Policy& policy_2) {
  Policy both =
      PolicyRule::make({.form = PolicyRule::Form::either,
                        .label = "save_from_both_policies(" + policy_1.to_string() + ", " + policy_2.to_string() + ")",
                        .parts = {policy_1, policy_2}});
  PlacementTable all;
  collect_saved_names(both, all);  // Throws for a name that the two disagree on.
  return both;
}

}  // namespace lowtide::policies
