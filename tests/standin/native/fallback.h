// The kernel of nearly every op: it refuses what CUDA would, and then runs the CPU's kernel.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "crossing.h"
#include "generator.h"

namespace standin {

// Once an assert has failed in a CUDA kernel, every later call in the process fails.
bool is_dead = false;

bool has_any(const std::string& text, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

// Whether the CPU's error is about the operands' values, which CUDA tests inside the kernel.
bool is_device_assert(const std::string& op, const std::string& message) {
  if (has_any(op, {"assert_async"})) return true;
  if (has_any(message, {"Dimension out of range"})) return false;
  return has_any(message, {"out of bounds", "out of range", "should be between 0 and 1",
                           "probability tensor contains", "invalid multinomial", "Expected p_in",
                           "invalid Poisson rate", "invalid max index", "elements of source <",
                           "repeats can not be negative", "not in the valid range",
                           "Expected idx >= 0", "allocated size does not match"}) &&
         !has_any(op, {"searchsorted", "set_"});
}

// CUDA takes a CPU tensor only as a single number, as indices or as lengths.
bool may_be_on_host(const c10::OperatorHandle& op, const c10::Argument& argument,
                    const c10::IValue& value, const at::Tensor& tensor) {
  const auto& name = op.schema().name();
  if (name == "aten::copy_" || has_any(argument.name(), {"lengths", "scalars"})) return true;
  if (argument.name() == "indices" && value.isList()) return true;
  bool takes_numbers = op.hasTag(at::Tag::pointwise) ||
                       has_any(name, {"fill", "foreach", "index_put", "where", "fused_", "loss",
                                      "_backward", "div", "lerp"});
  bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  return takes_numbers && tensor.dim() == 0 && !is_written;
}

template <class Change>
c10::IValue with_each_tensor(const c10::IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(with_each_tensor(item, change));
  return list;
}

c10::IValue for_host(const c10::OperatorHandle& op, const c10::Argument& argument,
                     const c10::IValue& value, Crossing& crossing) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isStorage()) return crossing.to_host(value.toStorage());
  if (argument.name() == "generator") {
    auto generator = value.isNone() ? default_generator() : value.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but ",
                "found '", generator.device().type(), "'");
    return implementation_of(generator).engine;
  }
  return with_each_tensor(value, [&](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || tensor.is_cuda() || may_be_on_host(op, argument, value, tensor),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                "cuda:0 and ", tensor.device(), "! (", op.schema().name(), ", ", argument.name(), ")");
    return crossing.to_host(tensor);
  });
}

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // What a CPU kernel calls on its way is no business of autograd's, autocast's or a mode's.
  c10::impl::ExcludeDispatchKeyGuard unobserved(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::python_ks | c10::DispatchKeySet(c10::DispatchKey::Functionalize));
  std::optional<LentState> lent;
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !op.schema().argumentIndexWithName("generator"))
    lent.emplace();
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    is_dead = is_device_assert(op.schema().name(), error.what_without_backtrace());
    TORCH_CHECK(!is_dead, "CUDA error: device-side assert triggered");
    throw;
  }
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& results = op.schema().returns();
  if (results.size() == 1 && results[0].alias_info() && !results[0].alias_info()->isWrite()) {
    // A view launches no kernel, and the CPU's code for it fits any device.
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    return;
  }
  TORCH_CHECK(!is_dead, "CUDA error: device-side assert triggered");
  const auto& arguments = op.schema().arguments();
  const size_t first = stack->size() - arguments.size();
  const c10::IValue destination = name == "aten::copy_" ? (*stack)[first] : c10::IValue();
  Crossing crossing;
  for (size_t i = 0; i < arguments.size(); i++)
    (*stack)[first + i] = for_host(op, arguments[i], (*stack)[first + i], crossing);
  run_cpu_kernel(op, stack);
  if (!destination.isNone()) {
    // It is the one result that may be on the host.
    (*stack)[first] = destination;
    return;
  }
  crossing.follow_changes();
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = with_each_tensor((*stack)[i], [&](auto& x) { return crossing.to_device(x); });
}

}  // namespace standin
