#include "runtime/op_recipe.h"

namespace lowtide::runtime {
namespace {

// Lists are shared between copies of an IValue, so one that changes is copied first.
void put(c10::Stack& stack, ArgumentPlace place, c10::IValue value) {
  c10::IValue& argument = stack[place.argument];
  if (place.element < 0) {
    argument = std::move(value);
    return;
  }
  if (argument.use_count() > 1) argument = argument.toList().copy();
  argument.toList().set(place.element, std::move(value));
}

}  // namespace

OpRecipe::OpRecipe(const OpInfo& info, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<c10::IValue> arguments, c10::Device device)
    : info_(info),
      op_(op),
      keys_(keys),
      arguments_(arguments.begin(), arguments.end()),
      state_(device, info.random && !info.generator_argument) {
  if (!info.generator_argument) return;
  c10::IValue& generator = arguments_[*info.generator_argument];
  const bool given = generator.isGenerator() && generator.toGenerator().defined();
  generator = (given ? generator.toGenerator() : at::globalContext().defaultGenerator(device)).clone();
}

void OpRecipe::set_source(ArgumentPlace place, const at::Tensor& tensor, Source source, std::size_t input) {
  if (source != Source::none) slots_.push_back({place, Layout(tensor), source, input});
  put(arguments_, place, place.element < 0 ? c10::IValue() : c10::IValue(at::Tensor()));
}

c10::Stack OpRecipe::build_stack() const {
  std::vector<c10::Storage> storages;
  storages.reserve(inputs.size());
  for (const step::LiveValue* input : inputs) {
    const auto& value = static_cast<const StorageValue&>(*input);
    value.check_seal();
    storages.push_back(value.storage());
  }
  // An in-place op works on a copy, which the other arguments that alias it see too.
  if (info_.in_place && slots_[0].source == Source::input) {
    storages[slots_[0].input] = copy_storage(storages[slots_[0].input]);
  }
  c10::Stack stack = arguments_;
  for (const Slot& slot : slots_) {
    c10::Storage storage = slot.source == Source::input   ? storages[slot.input]
                           : slot.source == Source::blank ? slot.layout.blank_storage()
                                                          : slot.layout.hollow_storage();
    put(stack, slot.place, slot.layout.operand(std::move(storage)));
  }
  if (info_.generator_argument) {
    c10::IValue& generator = stack[*info_.generator_argument];
    generator = generator.toGenerator().clone();
  }
  return stack;
}

void OpRecipe::run() {
  const Disarmed disarmed(inputs);
  c10::Stack stack = build_stack();
  state_.run([&] { op_.redispatchBoxed(keys_, &stack); });
  c10::SmallVector<const at::Tensor*, 4> results;
  for_each_tensor(stack, [&](const at::Tensor& tensor, ArgumentPlace /*place*/) { results.push_back(&tensor); });
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i] || !outputs[i]->missing()) continue;
    static_cast<StorageValue&>(*outputs[i]).adopt(results[results_[i]]->storage());
  }
}

}  // namespace lowtide::runtime
