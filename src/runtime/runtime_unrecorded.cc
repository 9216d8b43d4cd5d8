// Runtime: steps that fit so easily that they run unrecorded. The governor holds the budget all the same, and recording
// starts, between two ops, as soon as such a step takes more than its leeway.

#include <algorithm>

#include "runtime/autograd.h"
#include "runtime/pool_allocator.h"
#include "runtime/runtime.h"
#include "step/leeway.h"

namespace lowtide::runtime {
namespace {

// The pool counts only large tensors. What the others take shows in resident memory, which is dearer to read.
constexpr int ops_between_looks = 128;

}  // namespace

bool Runtime::join_unrecorded(const AccountPtr& account) {
  if (!account->leeway || (open_ && !unrecorded_) || forced_share_ > 0 || !keeper_.ledger().values().empty()) {
    return false;
  }
  const std::int64_t spare = account->leeway->most_used_bytes - governor_for(c10::kCPU).level().used_bytes;
  if (spare <= 0) return false;
  if (!open_) open_step(c10::kCPU);
  // Nobody has looked at the model, which may have been moved since.
  unrecorded_ = partly_unrecorded_ = device_guessed_ = true;
  most_pool_bytes_ = 0;
  add_member(account);
  return true;
}

std::int64_t Runtime::spare_leeway() const {
  std::int64_t most = platform::PagePool::unlimited;
  for (const AccountPtr& member : members_) most = std::min(most, member->leeway->most_used_bytes);
  return most - governor_->level().used_bytes;
}

void Runtime::start_recording() {
  if (!unrecorded_.exchange(false)) return;
  for (const AccountPtr& member : members_) member->leeway.reset();
}

void Runtime::note_unrecorded_op(bool on_cpu) {
  ThreadState& thread = this_thread();
  const int task = current_backward();
  const bool same_pass = std::exchange(thread.unrecorded_task, task) == task;
  if (on_cpu && same_pass && page_pool().live_bytes() <= most_pool_bytes_ && --thread.ops_until_look > 0) return;
  thread.ops_until_look = ops_between_looks;
  {
    const Lock held = lock();
    note_backward();
    if (!unrecorded_ || !governing()) return;
    const std::int64_t spare = spare_leeway();
    most_pool_bytes_ = page_pool().live_bytes() + spare;
    if (on_cpu && spare > 0) return;
    start_recording();
  }
  hook_late();
}

void Runtime::hook_late() const {
  ThreadState& thread = this_thread();
  if (!thread.unhooked || unrecorded_ || current_backward() != -1) return;
  thread.unhooked = install_hooks && !install_hooks();
}

void Runtime::grant_leeway(const StepSummary& summary, bool completed) {
  if (unrecorded_) return;
  const std::shared_ptr<const step::Trace>& trace = summary.record.trace;
  const bool easy = completed && trace && !summary.record.pressed && !partly_unrecorded_ && !must_record_ &&
                    device_.is_cpu() && tightest() && keeper_.ledger().save_count() == 0;
  const std::optional<std::int64_t> bytes =
      easy ? step::leeway_bytes({trace->op_count(), summary.seconds, *tightest()->budget_bytes - used_at_open_,
                                 summary.peak.fullest.used_bytes - used_at_open_})
           : std::nullopt;
  for (const AccountPtr& member : members_) {
    member->leeway.reset();
    if (bytes && !member->has_policy) member->leeway = Leeway{used_at_open_ + *bytes, member->steps, trace};
  }
}

}  // namespace lowtide::runtime
