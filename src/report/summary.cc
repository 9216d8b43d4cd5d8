#include "report/summary.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "lowtide/bytes.h"

namespace lowtide {
namespace {

constexpr std::array<const char*, 3> fates{"kept", "offloaded", "recomputed"};  // Indexed by Placement.

struct Group {
  SavedTensor tensor;  // The first member, with the bytes of all.
  std::int64_t count = 0;
};

std::vector<Group> group(const std::vector<SavedTensor>& tensors, bool merge) {
  std::vector<Group> groups;
  std::map<std::tuple<std::string, std::string, std::string, Placement>, std::size_t> index;
  for (const SavedTensor& tensor : tensors) {
    const std::string pattern = without_indices(tensor.module);
    const auto [entry, is_new] = index.try_emplace({tensor.name, pattern, tensor.op, tensor.placement}, groups.size());
    if (is_new || !merge) {
      groups.push_back({tensor, 1});
      continue;
    }
    Group& members = groups[entry->second];
    if (members.tensor.module != tensor.module) members.tensor.module = pattern;
    members.tensor.bytes += tensor.bytes;
    ++members.count;
  }
  std::ranges::stable_sort(groups, std::greater{}, [](const Group& members) { return members.tensor.bytes; });
  return groups;
}

std::string or_dash(const std::string& text) { return text.empty() ? "-" : text; }

std::string with_share(double seconds, const std::optional<double>& step_seconds) {
  const bool has_share = seconds > 0 && step_seconds;
  return format_seconds(seconds) + (has_share ? " (" + format_share(seconds, *step_seconds) + " of the step)" : "");
}

}  // namespace

std::vector<Row> summary_rows(const Report& report) {
  std::vector<Row> rows{{"budget", report.budget_bytes ? format_bytes(*report.budget_bytes) : "none"},
                        {"peak", format_bytes(report.peak_bytes)}};
  if (report.budget_bytes)
    rows.back()[1] += " (" + format_share(report.peak_bytes, *report.budget_bytes) + " of the budget)";
  if (report.predicted_peak_bytes) rows.push_back({"predicted peak", format_bytes(*report.predicted_peak_bytes)});
  rows.push_back({"kept", format_bytes(report.kept_bytes)});
  rows.push_back({"recomputed", format_bytes(report.recomputed_bytes)});
  rows.push_back({"offloaded", format_bytes(report.offloaded_bytes)});
  if (report.step_seconds) rows.push_back({"step time", format_seconds(*report.step_seconds)});
  if (report.recompute_seconds)
    rows.push_back({"recomputing", with_share(*report.recompute_seconds, report.step_seconds)});
  if (report.wait_seconds)
    rows.push_back({"waiting for transfers", with_share(*report.wait_seconds, report.step_seconds)});
  if (const auto rate = report.write_bytes_per_second) {
    constexpr double seconds_a_day = 86400;
    rows.push_back({"write rate", format_bytes(static_cast<std::int64_t>(*rate)) + "/s"});
    if (*rate > 0) rows.back()[1] += " (" + format_bytes(static_cast<std::int64_t>(*rate * seconds_a_day)) + " a day)";
  }
  if (report.steps > 0) rows.push_back({"steps so far", std::to_string(report.steps)});
  if (report.searches > 0) rows.push_back({"planner searches", std::to_string(report.searches)});
  return rows;
}

std::vector<Row> part_rows(std::vector<MemoryPart> parts) {
  std::erase_if(parts, [](const MemoryPart& part) { return part.bytes <= 0; });
  std::ranges::stable_sort(parts, std::greater{}, &MemoryPart::bytes);
  double total = 0;
  for (const MemoryPart& part : parts) total += part.bytes;
  std::vector<Row> rows;
  rows.reserve(parts.size());
  for (const MemoryPart& part : parts)
    rows.push_back({format_bytes(part.bytes), format_share(part.bytes, total), part.name});
  return rows;
}

std::vector<Row> tensor_rows(const std::vector<SavedTensor>& tensors, std::size_t limit) {
  std::vector<Group> groups = group(tensors, tensors.size() > limit);
  // A policy's names are what its user looks for, so they are the last to be cut.
  if (groups.size() > limit)
    std::stable_partition(groups.begin(), groups.end(), [](const Group& g) { return !g.tensor.name.empty(); });
  std::vector<Row> rows{{"bytes", "count", "fate", "name", "op", "module"}};
  Group rest;
  for (const auto& [tensor, count] : groups) {
    if (rows.size() <= limit) {
      rows.push_back({format_bytes(tensor.bytes), std::to_string(count),
                      fates[static_cast<std::size_t>(tensor.placement)], or_dash(tensor.name), or_dash(tensor.op),
                      or_dash(tensor.module)});
    } else {
      rest.tensor.bytes += tensor.bytes;
      rest.count += count;
    }
  }
  if (rest.count > 0) rows.push_back({format_bytes(rest.tensor.bytes), std::to_string(rest.count), "others"});
  return rows;
}

}  // namespace lowtide
