// Runtime: which device a step is on when no model says so. It opens on a guess, and its first saved tensor decides.

#include "lowtide/bytes.h"
#include "runtime/accelerator.h"
#include "runtime/runtime.h"

namespace lowtide::runtime {

c10::Device Runtime::guess_device(const Account& account) {
  device_guessed_ = true;
  return account.device ? *account.device : Accelerator::likely_device();
}

void Runtime::settle_device(c10::Device device) {
  if (!std::exchange(device_guessed_, false) || !open_) return;
  for (const AccountPtr& member : members_) member->device = device;
  if (device == device_) return;
  Governor& governor = governor_for(device);
  stop_governing(false);
  governor_->retire();
  device_ = device;
  governor_ = &governor;
  governor.reset();
  for (const AccountPtr& member : members_) {
    if (!member->budget.empty()) member->budget_bytes = parse_budget(member->budget, governor.available_bytes());
  }
  step::Ledger& ledger = keeper_.ledger();
  for (const auto& value : ledger.values()) {
    const std::int64_t bytes = value->bytes;
    ledger.resize(*value, 0);
    value->counts = static_cast<const StorageValue&>(*value).device() == device;
    ledger.resize(*value, bytes);
  }
  keeper_.change_settings(step_settings());
  govern();
}

}  // namespace lowtide::runtime
