#include "runtime/op_run.h"

#include <c10/core/AutogradState.h>

#include <algorithm>

#include "policy/support.h"
#include "runtime/op_recipe.h"
#include "runtime/open_call.h"
#include "runtime/runtime.h"
#include "step/stopwatch.h"

namespace lowtide::runtime {
namespace {

using step::Keeper;
using step::LiveValue;
using Source = OpRecipe::Source;

// Up to this size, an input that may change unseen is copied for the recipe that reads it.
constexpr std::size_t largest_snapshot_bytes = 256 << 10;

struct Operand {
  const at::Tensor* tensor = nullptr;  // Valid until the kernel runs.
  ArgumentPlace place;
  StorageValue* value = nullptr;  // Null for a storage that nobody needs to know.
  bool written = false;
  Source source = Source::input;
};

bool covers_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

// One call of a kernel. All but the kernel itself runs under the runtime's lock.
class OpRun {
 public:
  OpRun(const OpInfo& info, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : info_(info), op_(op), keys_(keys), stack_(stack), first_(stack.size() - info.writes.size()) {}
  OpRun(const OpRun&) = delete;
  OpRun& operator=(const OpRun&) = delete;

  ~OpRun() {
    if (!lock_) lock_.lock();
    if (recipe_ && recipe_->outputs.empty()) keeper_.ledger().withdraw(*recipe_);
    for (const Operand& operand : operands_) {
      if (operand.value) operand.value->arm();
    }
  }

  void run() {
    phase_ = runtime_.phase();
    find_operands();
    if (operands_.empty()) phase_.reset();  // Meta and fake tensors, as when torch.compile traces.
    if (phase_) keeper_.begin_op(info_.name, *phase_, reads_, thread_.region);
    if (forward()) runtime_.force_eviction_if_asked();
    if (forward() && thread_.call) tell_call();
    if (forward() && can_replay()) make_recipe();
    announce_writes();
    Governor* governor = runtime_.governor();
    const auto queued = governor ? governor->run_op({info_, op_, keys_, stack_, lock_}) : std::nullopt;
    const Governor::Use use = queued ? *queued : run_kernel(governor);
    if (!phase_) return;
    find_results();
    keeper_.end_op({info_.name, *phase_, use.seconds, use.workspace_bytes}, reads_, outputs_, recipe_);
    if (use.used_bytes) keeper_.sample(*use.used_bytes);
  }

 private:
  [[nodiscard]] bool forward() const { return phase_ == Keeper::Phase::forward; }
  [[nodiscard]] c10::ArrayRef<c10::IValue> values() const { return c10::ArrayRef(stack_).slice(first_); }

  Governor::Use run_kernel(Governor* governor) {
    if (governor) governor->before_op(info_, operand_bytes_);
    lock_.unlock();
    const step::Stopwatch watch;
    op_.redispatchBoxed(keys_, &stack_);
    const double seconds = watch.seconds();
    lock_.lock();
    Governor::Use use = governor ? governor->after_op(info_, operand_bytes_) : Governor::Use{};
    use.seconds = std::max(seconds - use.stalled_seconds, 0.0);
    return use;
  }

  void find_operands() {
    const bool training = !info_.training_argument || values()[*info_.training_argument].toBool();
    for_each_tensor(values(), [&](const at::Tensor& tensor, ArgumentPlace place) {
      if (!is_plain(tensor)) {
        strange_ |= tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return;
      }
      const bool statistic = info_.statistics[place.argument];
      Operand operand{&tensor, place, StorageValue::find(tensor),
                      info_.writes[place.argument] && (training || !statistic)};
      if (!operand.value && phase_) operand.value = &runtime_.meet(tensor);
      if (statistic && training) operand.source = Source::none;
      if (place.argument == 0 && info_.shape_only) operand.source = Source::hollow;
      if (place.argument == 0 && info_.overwrites && covers_storage(tensor)) operand.source = Source::blank;
      operand_bytes_ += static_cast<std::int64_t>(tensor.nbytes());
      operands_.push_back(operand);
      if (!operand.value) return;
      pins_.add(*operand.value);
      if (operand.source == Source::input) reads_.push_back(operand.value);
    });
  }

  void tell_call() {
    const bool own_generator = info_.generator_argument && values()[*info_.generator_argument].isGenerator();
    if (info_.unrepeatable || own_generator) thread_.call->forbid();
    for (const Operand& operand : operands_) thread_.call->use(*operand.value);
  }

  [[nodiscard]] static bool needs_snapshot(const Operand& operand) {
    // NumPy's memory, which torch cannot resize, can be written by pointers that were taken long ago.
    const bool foreign = !operand.tensor->storage().resizable() && !operand.value->label.parameter;
    const bool small = operand.tensor->storage().nbytes() <= largest_snapshot_bytes;
    return operand.value->escaped || (foreign && (small || !operand.value->met));
  }

  [[nodiscard]] bool can_replay() const {
    if (!info_.audited || strange_) return false;
    // Custom Functions, inside which forward gradients are off, are where kernels write through pointers.
    if (!has_tripwire && !c10::AutogradState::get_tls_state().get_fw_grad_mode()) return false;
    // So is memory that a sparse kernel, which the recorder does not see, has cleared or filled for itself.
    if (!has_tripwire && info_.overwrites && (!info_.random || operands_[0].value->met)) return false;
    if (info_.in_place && operands_[0].place.argument != 0) return false;
    return std::ranges::all_of(operands_, [&](const Operand& operand) {
      const StorageValue& value = *operand.value;
      if (operand.written && operand.source != Source::none && (value.escaped || value.label.parameter)) return false;
      if (operand.source != Source::input) return true;
      const std::size_t storage_bytes = operand.tensor->storage().nbytes();
      if (needs_snapshot(operand)) return !value.sharded && storage_bytes <= largest_snapshot_bytes;
      // A slice of a whole data set is not worth a checksum of all of it.
      return !value.met || value.label.parameter || storage_bytes <= 4 * operand.tensor->nbytes() + (1 << 20);
    });
  }

  void make_recipe() {
    const bool has_device = !operands_[0].tensor->is_cpu() || operands_.size() == 1;
    const c10::Device device = operands_[has_device ? 0 : 1].tensor->device();
    recipe_ = std::make_shared<OpRecipe>(info_, op_, keys_, values(), device);
    for (const Operand& operand : operands_) {
      std::size_t input = 0;
      if (operand.source == Source::input && needs_snapshot(operand)) {
        const c10::Storage snapshot = copy_storage(operand.tensor->storage());
        input = keeper_.ledger().add_input(*recipe_, runtime_.add_value(snapshot, {}));
      } else if (operand.source == Source::input) {
        if (operand.value->met && !(has_tripwire && operand.value->label.parameter)) operand.value->seal();
        input = keeper_.ledger().add_input(*recipe_, *operand.value);
      }
      recipe_->set_source(operand.place, *operand.tensor, operand.source, input);
    }
  }

  void announce_writes() {
    for (Operand& operand : operands_) {
      if (!operand.value) continue;
      StorageValue* current = StorageValue::find(*operand.tensor);
      const bool done = std::ranges::count(written_, current) > 0;
      if (operand.written && !done) {
        const step::Label before = current->label;
        const bool costly = current->costly;
        current = &runtime_.overwrite(*current, forward() ? Keeper::Write::forward_op : Keeper::Write::other_op);
        current->escaped |= info_.escapes;
        pins_.add(*current);
        written_.push_back(current);
        if (forward()) {
          label(*current);
          // A bias or an activation applied in place leaves it the same tensor to a policy.
          if (operand.source == Source::input && (before.kind != OpKind::other || !before.name.empty())) {
            current->label = before;
            current->costly = costly;
          }
        }
      }
    }
    for (Operand& operand : operands_) {
      if (operand.value) operand.value = StorageValue::find(*operand.tensor);
      if (operand.value) operand.value->disarm();
    }
  }

  void label(StorageValue& value) const {
    value.label.op = info_.name;
    value.label.module = thread_.module;
    value.label.kind = info_.kind;
    value.costly = info_.costly;
    value.unstable = info_.unstable;
    if (!info_.attention || !forward()) return;
    static const step::Symbol context(context_name);
    value.label.name = context;
    step::see_name(thread_.region, context.text());
  }

  void find_results() {
    for (StorageValue* value : written_) value->refresh_size(keeper_.ledger());
    // Only an in-place op's first argument can be had by replaying it. What else it writes stands for itself.
    if (forward() && recipe_ && info_.in_place) {
      outputs_.push_back(written_[0]);
      recipe_->add_result(0);
    } else if (forward() && !recipe_) {
      outputs_.assign(written_.begin(), written_.end());
    }
    std::size_t index = 0;
    for_each_tensor(values(), [&](const at::Tensor& tensor, ArgumentPlace /*place*/) {
      ++index;
      if (!is_plain(tensor) || StorageValue::find(tensor)) return;
      StorageValue& value = runtime_.add_value(tensor.storage(), forward() ? thread_.region : nullptr);
      label(value);
      if (forward()) value.arm();
      outputs_.push_back(&value);
      if (recipe_) recipe_->add_result(index - 1);
    });
  }

  const OpInfo& info_;
  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  c10::Stack& stack_;
  std::size_t first_;

  ThreadState& thread_ = this_thread();
  Runtime& runtime_ = Runtime::get();
  Keeper& keeper_ = runtime_.keeper();
  Runtime::Lock lock_ = runtime_.lock();
  step::Pins pins_{keeper_.ledger()};

  std::optional<Keeper::Phase> phase_;  // Empty where only writes matter.
  c10::SmallVector<Operand, 6> operands_;
  c10::SmallVector<LiveValue*, 6> reads_;
  c10::SmallVector<StorageValue*, 2> written_;
  c10::SmallVector<LiveValue*, 4> outputs_;
  std::shared_ptr<OpRecipe> recipe_;
  std::int64_t operand_bytes_ = 0;
  bool strange_ = false;  // Some operand is not plain.
};

}  // namespace

void run_op(const OpInfo& info, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
  Runtime& runtime = Runtime::get();
  if (this_thread().busy || !runtime.watching() || Runtime::is_waking()) {
    op.redispatchBoxed(keys, &stack);
  } else if (runtime.unrecorded()) {
    op.redispatchBoxed(keys, &stack);
    if (keys.highestBackendKey() > c10::BackendComponent::CPUBit) runtime.note_other_device();
  } else {
    runtime.hook_late();
    OpRun(info, op, keys, stack).run();
  }
}

}  // namespace lowtide::runtime
