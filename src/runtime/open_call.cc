#include "runtime/open_call.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

#include "runtime/kernel_state.h"
#include "runtime/layout.h"
#include "runtime/runtime.h"

namespace lowtide::runtime {

class CallRecipe final : public TensorRecipe {
 public:
  struct Argument {
    Layout layout;
    std::size_t input;
  };

  CallRecipe(std::int64_t block, c10::Device device) : block_(block), state_(device, true) {}

  // Notes where each new input lives, since the block's code will look for it there.
  void note_inputs() {
    while (homes_.size() < inputs.size()) {
      homes_.push_back(static_cast<StorageValue&>(*inputs[homes_.size()]).storage().getWeakStorageImpl());
    }
  }

  [[nodiscard]] bool at_home(std::size_t input) const {
    return static_cast<const StorageValue&>(*inputs[input]).lives_in(homes_[input]);
  }

  [[nodiscard]] bool is_home(const StorageValue& value) const {
    return std::ranges::any_of(homes_, [&](const auto& home) { return value.lives_in(home); });
  }

  // Such as a NumPy array's, which the block's own code may write unseen, and would then write twice.
  [[nodiscard]] bool reads_foreign_memory() const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const c10::Storage home(homes_[i].lock());
      if (home && !home.resizable() && !inputs[i]->label.parameter && !is_argument(i)) return true;
    }
    return false;
  }

  [[nodiscard]] bool doubted() const override { return !trusted_blocks().contains(block_); }

  void run() override {
    const Disarmed disarmed(inputs);
    std::vector<at::Tensor> tensors;
    tensors.reserve(arguments.size());
    for (const Argument& argument : arguments) {
      tensors.push_back(argument.layout.operand(static_cast<StorageValue&>(*inputs[argument.input]).storage()));
    }
    std::vector<std::pair<c10::Storage, c10::Storage>> displaced;
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [home, present] : displaced) copy_bytes(present, home);
    });
    rewind_state(displaced);
    std::vector<at::Tensor> saved;
    state_.run([&] { saved = repeat(std::move(tensors)); });

    TORCH_CHECK(saved.size() == save_count, "lowtide ran ", name.text(),
                " again to recompute its activations, and it saved ", saved.size(), " tensors instead of ", save_count,
                ". Its forward pass must do the same both times. Keep its tensors with a policy, or offload them.");
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i] && outputs[i]->missing())
        static_cast<StorageValue&>(*outputs[i]).adopt(saved[places[i]].storage());
    }
    if (trusted_blocks().size() > most_trusted) trusted_blocks().clear();
    trusted_blocks().insert(block_);
  }

  std::vector<Argument> arguments;
  std::vector<std::size_t> places;  // Of the outputs, among the saved tensors.
  std::size_t save_count = 0;
  step::Symbol name;
  Repeat repeat;

 private:
  static constexpr std::size_t most_trusted = 100'000;

  static std::set<std::int64_t>& trusted_blocks() {
    static auto* const blocks = new std::set<std::int64_t>;
    return *blocks;
  }

  [[nodiscard]] bool is_argument(std::size_t input) const {
    return std::ranges::count(arguments, input, &Argument::input) > 0;
  }

  // Puts back what buffers held when the call began. `displaced` gets what they hold now.
  void rewind_state(std::vector<std::pair<c10::Storage, c10::Storage>>& displaced) const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const c10::Storage home(homes_[i].lock());
      if (!home || at_home(i) || is_argument(i)) continue;
      displaced.emplace_back(home, copy_storage(home));
      copy_bytes(static_cast<const StorageValue&>(*inputs[i]).storage(), home);
    }
  }

  std::int64_t block_;
  KernelState state_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> homes_;
};

OpenCall::OpenCall(std::int64_t block, const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& state) {
  Runtime& runtime = Runtime::get();
  if (const Governor* governor = runtime.governor()) queued_seconds_ = governor->queued_seconds();
  repeatable_ = !arguments.empty() && std::ranges::all_of(arguments, is_plain);
  recipe_ = std::make_shared<CallRecipe>(block, repeatable_ ? arguments[0].device() : c10::Device(c10::kCPU));
  std::vector<StorageValue*> values;
  for (const auto* tensors : {&arguments, &state}) {
    for (const at::Tensor& tensor : *tensors) {
      if (!is_plain(tensor)) continue;
      StorageValue* value = StorageValue::find(tensor);
      values.push_back(value ? value : &runtime.meet(tensor));
      values.back()->arm();
    }
  }
  call_ = runtime.keeper().begin_call(recipe_, this_thread().region);
  if (!repeatable_) return;
  for (StorageValue* value : values) use(*value);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    recipe_->arguments.push_back({Layout(arguments[i]), runtime.keeper().ledger().add_input(*recipe_, *values[i])});
    const c10::VariableVersion& version = arguments[i].unsafeGetTensorImpl()->version_counter();
    if (version.enabled()) versions_.emplace_back(version, version.current_version());
  }
  recipe_->note_inputs();
}

OpenCall::~OpenCall() {
  if (recipe_->outputs.empty()) Runtime::get().keeper().ledger().withdraw(*recipe_);
}

void OpenCall::use(StorageValue& value) {
  if (!repeatable_ || value.sharded) return;
  Runtime::get().keeper().use(call_, value);
  recipe_->note_inputs();
}

void OpenCall::remove_save(const step::Save& save) { std::ranges::replace(call_.saves, &save, nullptr); }

// What was first seen inside the call and outlives it, but is no result, belongs to someone outside.
void OpenCall::adopt_outside_values(const std::vector<at::Tensor>& results) {
  step::Ledger& ledger = Runtime::get().keeper().ledger();
  for (auto at = ledger.values().rbegin(); at != ledger.values().rend() && (*at)->serial >= call_.first_serial; ++at) {
    auto& value = static_cast<StorageValue&>(**at);
    if (!value.met || !value.lent || !value.shared()) continue;
    const auto is_this = [&](const at::Tensor& result) {
      return is_plain(result) && StorageValue::find(result) == &value;
    };
    if (std::ranges::any_of(results, is_this)) continue;
    // A buffer whose earlier contents are among the inputs can be rewound.
    if (value.written && !recipe_->is_home(value)) repeatable_ = false;
    if (!value.written && !recipe_->is_home(value)) ledger.add_input(*recipe_, value);
  }
  recipe_->note_inputs();
}

bool OpenCall::finish(const std::vector<at::Tensor>& results, Repeat repeat) {
  if (repeatable_ && recipe_->valid) adopt_outside_values(results);
  for (const CallRecipe::Argument& argument : recipe_->arguments) {
    repeatable_ = repeatable_ && recipe_->valid && recipe_->at_home(argument.input);
  }
  repeatable_ = repeatable_ && !recipe_->reads_foreign_memory();
  for (const auto& [version, before] : versions_) repeatable_ &= version.current_version() == before;
  const Governor* governor = Runtime::get().governor();
  recipe_->seconds = std::max(watch_.seconds(), governor ? governor->queued_seconds() - queued_seconds_ : 0);
  recipe_->name = this_thread().module.empty() ? step::Symbol("a checkpointed function") : this_thread().module;
  recipe_->save_count = call_.saves.size();
  recipe_->places = Runtime::get().keeper().end_call(call_, recipe_->name, repeatable_ && repeat);
  if (recipe_->places.empty()) return false;
  recipe_->repeat = std::move(repeat);
  return true;
}

}  // namespace lowtide::runtime
