#include "runtime/account.h"

#include <algorithm>
#include <stdexcept>

#include "lowtide/bytes.h"
#include "lowtide/simulator.h"
#include "policy/support.h"
#include "report/totals.h"
#include "step/loss_slices.h"

namespace lowtide::runtime {
namespace {

std::vector<MemoryPart> split_level(const ModelBytes& model, const MemoryLevel& level, const char* held_name) {
  std::vector<MemoryPart> parts{{"parameters", model.parameters},
                                {"gradients", model.gradients},
                                {"optimizer state", model.optimizer_state},
                                {held_name, level.held_bytes},
                                {"tensors in use", level.working_bytes}};
  std::int64_t rest = level.used_bytes;
  for (MemoryPart& part : parts) {
    part.bytes = std::min(part.bytes, rest);
    rest -= part.bytes;
  }
  parts.push_back({model.on_cpu ? "interpreter, libraries and other data" : "other tensors and fragmentation", rest});
  return parts;
}

void add_graph(Report& report, const step::StepRecord& record) {
  step::TracedGraph traced = record.trace->build();
  report.graph = std::move(traced.graph);
  if (record.tier) report.graph.tiers.push_back(*record.tier);
  report.plan = std::move(traced.executed);
  try {
    static_cast<void>(simulate(report.graph, report.plan));
  } catch (const std::invalid_argument&) {
    // Values from an earlier step, or written in place, can take ways that the graph does not have.
    report.plan = plain_plan(report.graph);
    report.notes.emplace_back("What this step did is not a plan of its graph, so the timeline shows a plain run.");
  }
}

}  // namespace

Scope::Scope(Policy policy, const std::filesystem::path& offload_dir)
    : policy(std::move(policy)), disk(offload_dir.empty() ? nullptr : disk_store(offload_dir)) {
  names_seen->emplace(layer_input_name);
}

std::string Scope::take_warning() {
  return std::exchange(checked, true) ? "" : unmatched_names_warning(policy, *names_seen);
}

Report make_report(const Account& account, const StepSummary* summary) {
  Report report{.budget_bytes = account.budget_bytes, .steps = account.steps};
  report.notes.assign(account.notes.begin(), account.notes.end());
  if (!summary) {
    report.notes.emplace_back("No step has run yet. One starts with a forward pass that has gradients switched on.");
    return report;
  }
  const step::StepRecord& record = summary->record;
  report.peak_bytes = summary->peak.bytes;
  report.predicted_peak_bytes = record.predicted_peak_bytes;
  report.parts = split_level(summary->model, summary->peak.fullest, "saved activations");
  report.parts.push_back({"free pages and scratch", report.peak_bytes - summary->peak.fullest.used_bytes});
  std::erase_if(report.parts, [](const MemoryPart& part) { return part.bytes <= 0; });
  report.step_seconds = summary->seconds;
  report.recompute_seconds = record.recompute_seconds;
  report.wait_seconds = record.wait_seconds;
  report.write_bytes_per_second = static_cast<double>(record.written_bytes) / summary->seconds;
  report.searches = summary->searches;
  if (!record.offload_failure.empty()) report.notes.push_back(record.offload_failure);
  if (summary->traced_step > 0) {
    report.notes.push_back("This step was far inside the budget and ran unrecorded. The tensors and the timeline are " +
                           ("those of step " + std::to_string(summary->traced_step)) + ".");
  }
  if (summary->partly_traced) {
    report.notes.emplace_back("This step began unrecorded and then grew, so its first tensors are not listed.");
  }
  if (!record.trace) return report;

  set_tensors(report, record.trace->saved_tensors());
  add_graph(report, record);
  return report;
}

BudgetError make_budget_error(const Account& account, const ModelBytes& model, const MemoryLevel& level,
                              const std::string& place, const std::string& more_advice) {
  std::vector<MemoryPart> parts = split_level(model, level, "activations that must stay");
  std::int64_t floor = level.used_bytes;
  // By the end of the backward pass the activations are gone, but all gradients are there.
  const std::int64_t activations = level.held_bytes + level.working_bytes;
  const bool state_decides = model.gradients_to_come > activations;
  if (state_decides) {
    floor += model.gradients_to_come - activations;
    ModelBytes later = model;
    later.gradients += model.gradients_to_come;
    parts = split_level(later, {.used_bytes = floor}, "");
  }
  std::erase_if(parts, [](const MemoryPart& part) { return part.bytes <= 0; });

  std::string advice = "Raise the budget";
  if (state_decides || activations == 0) {
    advice += ", or use a smaller model, fewer trained parameters or a narrower number type.";
  } else if (account.disk || level.held_bytes == 0) {
    advice += " or make the batch smaller.";
  } else {
    advice += model.on_cpu ? ", make the batch smaller, or give offload_dir."
                           : ", make the batch smaller, raise host_budget, or give offload_dir.";
  }
  const std::string splitting = step::split_loss_advice(account.logits_bytes, activations);
  if (!state_decides && !splitting.empty()) advice += " " + splitting;
  advice += " Later parts of the step may need more than " + format_bytes(floor) + ".";
  if (account.has_policy) advice += " What the policy keeps is never evicted: choose one that keeps less.";
  for (const std::string& note : account.notes) advice += " " + note;
  if (!more_advice.empty()) advice += " " + more_advice;
  return {account.budget_bytes.value_or(0), floor, std::move(parts), place, advice};
}

}  // namespace lowtide::runtime
