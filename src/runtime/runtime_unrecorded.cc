// Runtime: steps that fit so easily that they run unrecorded. The allocator watches them, and the governor holds the
// budget all the same. Recording starts, between two ops, as soon as such a step takes more than its leeway.

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>

#include <algorithm>

#include "runtime/accelerator.h"
#include "runtime/autograd.h"
#include "runtime/pool_allocator.h"
#include "runtime/recorder.h"
#include "runtime/runtime.h"
#include "step/leeway.h"

namespace lowtide::runtime {
namespace {

// Resident memory is dear to read, so that waits until allocations add up to a share of what was spare at the last
// look.
constexpr std::int64_t least_bytes_between_looks = 1 << 20;
constexpr std::int64_t most_bytes_between_looks = 16 << 20;
constexpr std::int64_t bytes_around_tensor = 2 << 10;  // Its description, and its node in autograd's graph.

}  // namespace

bool Runtime::join_unrecorded(const AccountPtr& account, bool keep_recorder) {
  if (!account->leeway || (open_ && !unrecorded_) || forced_share_ > 0 || !keeper_.ledger().values().empty()) {
    return false;
  }
  const std::int64_t spare = account->leeway->most_used_bytes - governor_for(c10::kCPU).level().used_bytes;
  if (spare <= 0) return false;
  if (!open_) open_step(c10::kCPU);
  // Nobody has looked at the model, which may have been moved since.
  unrecorded_ = partly_unrecorded_ = device_guessed_ = true;
  // The CPU's allocator would not see that.
  recorder_rests_ = !keep_recorder && Accelerator::likely_device().is_cpu();
  this_thread().bytes_until_look = 0;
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

void Runtime::note_allocation(std::int64_t bytes) {
  ThreadState& thread = this_thread();
  const bool recorded = !unrecorded_ && !thread.woken_at && recorder_is_on();
  if (recorded || thread.busy) return;
  const int task = current_backward();
  thread.bytes_until_look -= bytes + bytes_around_tensor;
  if ((task == thread.unrecorded_task && thread.bytes_until_look > 0) || at::in_parallel_region()) return;
  thread.unrecorded_task = task;
  thread.bytes_until_look = least_bytes_between_looks;
  const Lock held = lock();
  note_backward();
  if (!governing()) return;
  if (const std::int64_t spare = unrecorded_ ? spare_leeway() - bytes : 0; spare > 0) {
    thread.bytes_until_look = std::clamp(spare / 2, least_bytes_between_looks, most_bytes_between_looks);
    return;
  }
  start_recording();
  // A backward pass puts its thread's keys back after each node, and has nothing that could be evicted.
  if (task == -1 && !recorder_is_on()) {
    thread.woken_at = at::sequence_number::peek();
    switch_recorder_on();
  }
  governor_->make_room(0);
}

void Runtime::note_other_device() {
  {
    const Lock held = lock();
    note_backward();
    if (governing()) start_recording();
  }
  hook_late();
}

bool Runtime::is_waking() {
  const std::optional<std::uint64_t>& woken_at = this_thread().woken_at;
  return woken_at && *woken_at == at::sequence_number::peek();
}

void Runtime::hook_late() const {
  ThreadState& thread = this_thread();
  thread.woken_at.reset();
  if (!thread.unhooked || unrecorded_ || current_backward() != -1) return;
  switch_recorder_on();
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
