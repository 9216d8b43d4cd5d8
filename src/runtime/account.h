#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lowtide/report.h"
#include "runtime/governor.h"
#include "runtime/store.h"
#include "step/keeper.h"

namespace lowtide::runtime {

// A policy in use, with what its runs share.
struct Scope {
  // Throws std::invalid_argument for an unsuitable folder. An empty one means none.
  Scope(Policy policy, const std::filesystem::path& offload_dir);

  // A warning about names that have matched nothing so far. It is given once.
  [[nodiscard]] std::string take_warning();

  Policy policy;
  std::shared_ptr<TensorStore> disk;
  std::shared_ptr<std::set<std::string>> names_seen = std::make_shared<std::set<std::string>>();
  bool checked = false;
};

// What stays in memory from step to step.
struct ModelBytes {
  std::int64_t parameters = 0;
  std::int64_t gradients = 0;
  std::int64_t gradients_to_come = 0;
  std::int64_t optimizer_state = 0;
  bool on_cpu = true;
};

// One step, as far as it has got.
struct StepSummary {
  step::StepRecord record;
  Governor::Peak peak;
  ModelBytes model;
  double seconds = 0;
  std::int64_t searches = 0;
  std::int64_t traced_step = 0;  // For an unrecorded step, the number of the one whose trace stands in for it.
  bool partly_traced = false;
};

// What lets an account's steps go unrecorded.
struct Leeway {
  std::int64_t most_used_bytes = 0;
  std::int64_t step = 0;  // That has earned it.
  std::shared_ptr<const step::Trace> trace;
};

// One user's budget.
struct Account {
  std::string budget;                        // As the user wrote it; empty for a policy alone.
  std::optional<std::int64_t> budget_bytes;  // Known once a step has opened.
  std::int64_t host_budget_bytes = 0;
  std::shared_ptr<TensorStore> disk;
  bool has_policy = false;
  std::optional<c10::Device> device;  // Of its latest step that no model or option has given one.

  ModelBytes model;
  std::int64_t logits_bytes = 0;  // Of the latest call of an output head whose loss is not split.
  std::set<std::string> notes;    // For the report, and as advice in a BudgetError.
  std::int64_t steps = 0;
  std::shared_ptr<StepSummary> latest;
  std::optional<Leeway> leeway;
};

[[nodiscard]] Report make_report(const Account& account, const StepSummary* summary);

// The error for a step that needs `level` when everything that can be has been evicted.
[[nodiscard]] BudgetError make_budget_error(const Account& account, const ModelBytes& model, const MemoryLevel& level,
                                            const std::string& place, const std::string& more_advice);

}  // namespace lowtide::runtime
