#include "lowtide/budget.h"

#include <c10/util/Exception.h>

#include <exception>
#include <stdexcept>

#include "policy/support.h"
#include "runtime/autograd.h"
#include "runtime/runtime.h"

namespace lowtide {

using runtime::Runtime;

struct Budget::State {
  std::shared_ptr<runtime::Account> account = std::make_shared<runtime::Account>();
  std::optional<runtime::Scope> scope;
  std::optional<c10::Device> device;
};

std::int64_t available_bytes(c10::Device device) {
  const Runtime::Lock lock = Runtime::get().lock();
  return Runtime::get().governor_for(device).available_bytes();
}

Budget::Budget(const BudgetOptions& options) : state_(std::make_unique<State>()) {
  if (options.budget_bytes <= 0 || options.host_budget_bytes < 0) {
    throw std::invalid_argument("Budget: budget_bytes is " + std::to_string(options.budget_bytes) +
                                " and host_budget_bytes is " + std::to_string(options.host_budget_bytes) +
                                ". The first must be above zero and the second not below; see parse_bytes().");
  }
  runtime::install_cpp_hooks();
  runtime::Account& account = *state_->account;
  account.budget = std::to_string(options.budget_bytes);
  account.host_budget_bytes = options.host_budget_bytes;
  if (!options.offload_dir.empty()) account.disk = runtime::disk_store(options.offload_dir);
  if (options.policy && !is_none(*options.policy)) state_->scope.emplace(*options.policy, options.offload_dir);
  account.has_policy = state_->scope.has_value();
  state_->device = options.device;
  const Runtime::Lock lock = Runtime::get().lock();
  Runtime::get().add_account(state_->account);
}

Budget::~Budget() {
  if (Runtime::get().forked()) return;
  const Runtime::Lock lock = Runtime::get().lock();
  Runtime::get().remove_account(state_->account);
}

Budget::Step Budget::step() { return Step(*this); }

Report Budget::report() const {
  const Runtime::Lock lock = Runtime::get().lock();
  return Runtime::get().report(state_->account);
}

Budget::Step::Step(Budget& budget) : budget_(budget), exceptions_(std::uncaught_exceptions()) {
  const State& state = *budget.state_;
  Runtime& runtime = Runtime::get();
  const Runtime::Lock lock = runtime.lock();
  if (!runtime.try_join(state.account, false)) runtime.join_step(state.account, {}, state.device);
  runtime.hold_step();
  runtime.enter_forward();
  if (state.scope) runtime.enter_region(*state.scope);
}

Budget::Step::~Step() noexcept(false) {
  State& state = *budget_.state_;
  const bool failed = std::uncaught_exceptions() > exceptions_;
  Runtime& runtime = Runtime::get();
  const Runtime::Lock lock = runtime.lock();
  if (state.scope) runtime.leave_region(true);
  runtime.leave_forward(failed);
  runtime.release_step(failed);
  if (!state.scope || failed) return;
  if (const std::string warning = state.scope->take_warning(); !warning.empty()) {
    state.account->notes.insert(warning);
    TORCH_WARN(warning);
  }
}

}  // namespace lowtide
