// Keeper: recipes that run a whole block again, for kernels that cannot be replayed one by one.

#include <algorithm>

#include "step/keeper.h"

namespace lowtide::step {
namespace {

// Below this share of a call's saved bytes, the values without a recipe are simply kept.
constexpr double opaque_share = 0.1;

}  // namespace

Call Keeper::begin_call(std::shared_ptr<Recipe> recipe, std::shared_ptr<Region> region) {
  recipe->whole_call = true;
  return {std::move(recipe), std::move(region), ledger_.next_serial(), {}};
}

void Keeper::use(Call& call, LiveValue& value) {
  if (!call.recipe->valid || value.serial >= call.first_serial) return;
  ledger_.add_input(*call.recipe, value);
  note_reader(value, call.region);
}

std::vector<std::size_t> Keeper::end_call(Call& call, Symbol name, bool repeatable) {
  Recipe& recipe = *call.recipe;
  std::vector<std::size_t> places;
  std::vector<LiveValue*> outputs;
  std::int64_t saved_bytes = 0;
  std::int64_t largest_bytes = 0;
  if (repeatable) tidy(true);
  const std::int64_t mark = ledger_.new_visit();
  for (std::size_t i = 0; repeatable && i < call.saves.size(); ++i) {
    LiveValue* value = call.saves[i] ? call.saves[i]->value : nullptr;
    if (!value || value->serial < call.first_serial || value->lent || value->visit == mark) continue;
    value->visit = mark;
    places.push_back(i);
    outputs.push_back(value);
    saved_bytes += value->bytes;
    largest_bytes = std::max(largest_bytes, value->bytes);
  }
  std::vector<LiveValue*> results;
  std::int64_t opaque_bytes = 0;
  const Ledger::Values& values = ledger_.values();
  for (auto at = values.rbegin(); at != values.rend() && (*at)->serial >= call.first_serial; ++at) {
    LiveValue& value = **at;
    if (value.lent) results.push_back(&value);
    if (!value.lent && !value.recipe && value.wanted()) opaque_bytes += value.bytes;
  }
  if (!recipe.valid || outputs.empty() || static_cast<double>(opaque_bytes) <= opaque_share * saved_bytes) {
    ledger_.withdraw(recipe);
    collect();
    return {};
  }

  // The call's results must not depend on its insides, or the next block's turn would run this one.
  for (LiveValue* result : results) {
    ledger_.cut(*result);
    if (in_trace(*result)) trace_->forbid_rerun(result->traced_value);
  }
  // To the graph, the call is one more op that makes the saved values anew.
  for (LiveValue* output : outputs) {
    if (!in_trace(*output)) continue;
    trace_->extend(output->traced_value);
    trace_->supersede(output->traced_value);
  }
  const std::vector<LiveValue*> inputs = recipe.inputs;
  end_op({.name = name, .seconds = recipe.seconds, .workspace_bytes = 2 * largest_bytes}, inputs, outputs, call.recipe);
  for (LiveValue* output : outputs) {
    output->spare = false;
    if (trace_) {
      trace_->release(output->traced_value);
      trace_->mark_saved(output->traced_value);
      if (!output->resident)
        trace_->set_fate(output->traced_value, output->store ? Placement::offload : Placement::remat);
    }
    // What an unseen kernel has made has passed for an input of the region so far.
    if (call.region && !output->origin) {
      output->origin = output->region = call.region;
      output->enters.reset();
      output->placement = place(*output, settings_.budget_bytes.has_value());
    }
    if (output->placement && output->held) apply_placement(*output);
  }
  collect();
  return places;
}

}  // namespace lowtide::step
