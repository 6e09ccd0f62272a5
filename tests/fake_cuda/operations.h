// Every operation on the device: the CPU's kernel computes it, on CPU tensors that share the device tensors' memory.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "memory.h"

namespace fake_cuda {

inline Tensor laid_out_like(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr borrowed(tensor.storage().mutable_data(), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true);
  return laid_out_like(tensor, std::move(storage), c10::DispatchKey::CPU);
}

inline c10::DataPtr copy_of_storage(const Tensor& tensor, DeviceIndex device) {
  c10::DataPtr memory = allocate_on(device, tensor.storage().nbytes());
  memcpy(memory.get(), tensor.storage().data(), tensor.storage().nbytes());
  return memory;
}

inline Tensor moved_to(DeviceIndex device, const Tensor& result) {
  c10::Storage storage({}, result.storage().nbytes(), copy_of_storage(result, device), &device_allocator, true);
  Tensor moved = laid_out_like(result, std::move(storage), c10::DispatchKey::CUDA);
  note_write(moved);
  return moved;
}

// A device tensor among an operation's arguments, and the alias that the CPU's kernel is given in its place.
struct Operand {
  Tensor tensor;
  Tensor alias;
  bool is_written;

  // The kernel may have resized its output.
  void follow_alias() const {
    if (alias.storage().data() != tensor.storage().data()) {
      tensor.storage().set_data_ptr_noswap(copy_of_storage(alias, tensor.device().index()));
      tensor.storage().set_nbytes(alias.storage().nbytes());
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }
};

template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// The device has random numbers of its own, so a test cannot come to rely on their being the CPU's.
inline auto& device_generator = *new at::Generator(at::detail::createCPUGenerator());

struct UsingDeviceGenerator {
  UsingDeviceGenerator() { exchange(); }
  ~UsingDeviceGenerator() { exchange(); }

  static void exchange() {
    auto* host = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto* device = device_generator.get<at::CPUGeneratorImpl>();
    auto host_state = host->get_state();
    host->set_state(*device->get_state());
    device->set_state(*host_state);
  }
};

// CUDA's kernels for these read a result on the host, to return it or to size their output.
inline bool always_waits(const std::string& name) {
  static const std::set<std::string> names{
      "_local_scalar_dense", "equal",    "nonzero",    "masked_select",      "bincount",
      "repeat_interleave",   "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"};
  return names.contains(name);
}

// A mask is turned into indices by `nonzero`, and indices on the host are copied over.
inline bool index_waits(const Tensor& index) { return index.is_cpu() || index.scalar_type() == at::kBool; }

// The text is the operation's name, then `r` or `w` with the count and the size of each operand's values.
inline void tell_of_operation(const std::string& name, const std::vector<Operand>& operands) {
  if (!state.on_operation) return;
  std::string text = name;
  for (const auto& [tensor, alias, is_written] : operands) {
    text += c10::str(is_written ? " w," : " r,", tensor.numel(), ",", tensor.itemsize());
  }
  tell(state.on_operation, text);
}

inline void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const std::string name = op.schema().name().substr(op.schema().name().rfind(':') + 1);
  const size_t first = stack->size() - arguments.size();

  std::vector<Operand> operands;
  bool waits = always_waits(name), mixes_devices = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = (*stack)[first + i];
    bool is_written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
    bool is_index = arguments[i].name() == "indices" && name.find("index") != name.npos;
    if (value.isDevice()) value = Device(c10::kCPU);
    value = map_tensors(value, [&](const Tensor& tensor) {
      waits |= is_index && index_waits(tensor);
      mixes_devices |= tensor.is_cpu() && tensor.dim() > 0 && !is_index;
      return tensor.is_cuda() ? operands.emplace_back(tensor, host_alias(tensor), is_written).alias : tensor;
    });
  }
  const DeviceIndex device = operands.empty() ? current_device : operands[0].tensor.device().index();
  for (const auto& operand : operands) mixes_devices |= operand.tensor.device().index() != device;
  TORCH_CHECK(!mixes_devices, "Expected all tensors to be on the same device, in ", name);

  const bool is_kernel = name != "resize_";
  if (is_kernel) launch(device);
  for (const auto& operand : operands) {
    if (!operand.is_written) note_read(operand.tensor, name);
  }
  if (waits) wait_for_stream(current_stream(device), name);
  {
    c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    std::optional<UsingDeviceGenerator> generator;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) generator.emplace();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  for (const auto& operand : operands) {
    if (!operand.is_written) continue;
    operand.follow_alias();
    note_write(operand.tensor);
  }

  for (size_t i = first; i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      auto given = std::ranges::find_if(operands, [&](const Operand& operand) { return operand.alias.is_same(result); });
      return given != operands.end() ? given->tensor : operands.emplace_back(moved_to(device, result), result, true).tensor;
    });
  }
  if (is_kernel) tell_of_operation(name, operands);
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  const DeviceIndex device = (from.is_cuda() ? from : to).device().index();
  const Launch queued = launch(device);
  if (from.is_cuda()) note_read(from, "copy_");

  // A copy to pageable memory waits, whatever was asked for.
  const bool is_late = non_blocking && to.is_cpu() && to.is_contiguous() && is_pinned(to.data_ptr());
  if (to.is_cpu() && !is_late) wait_for_stream(queued.stream, "copy to the host");
  if (from.is_cpu() && !non_blocking) wait_for_stream(queued.stream, "copy to the device");
  {
    c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    host_alias(to).copy_(host_alias(from));
  }

  const Tensor& other = to.is_cuda() ? from : to;
  if (other.is_cpu() && non_blocking) {
    void* context = other.storage().data_ptr().get_context();
    pinned_allocator.record_event(other.data_ptr(), context, current_stream_object({c10::kCUDA, device}));
  }
  if (is_late) delay_copy(queued, to.data_ptr(), to.nbytes());
  if (to.is_cuda()) {
    // After a copy between two devices, torch makes the destination's stream wait for it.
    Lock lock(mutex);
    merge(stream_clocks[current_stream(to.device().index())], stream_clocks[queued.stream]);
    note_write(to);
  }
  tell_of_operation(to.is_cpu() ? "copy_to_host" : "copy_", {{from, {}, false}, {to, {}, true}});
  return to;
}

}  // namespace fake_cuda
