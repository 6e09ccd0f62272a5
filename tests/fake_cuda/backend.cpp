// Registers the stand-in as torch's CUDA backend. In a CPU build of torch, each of these places is vacant.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "collectives.h"
#include "operations.h"

namespace fake_cuda {
using std::optional;

struct CUDAHooks : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex current_device() const override { return fake_cuda::current_device; }
  DeviceIndex getCurrentDevice() const override { return fake_cuda::current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
};

const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard on_device(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(size, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<Device> device, optional<bool>) {
  c10::DeviceGuard on_device(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
  } else {
    impl->set_sizes_and_strides(size, stride);
  }
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, c10::Storage storage) {
  return set_storage(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

// Freed device memory is never handed out early, so there is nothing to hold back.
void record_stream(Tensor&, Stream) {}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("record_stream", record_stream);

  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);

  // CUDA has kernels of its own for these. Left to the fallback, torch would split each into other operations.
  for (auto* name : {"native_layer_norm", "native_group_norm", "_foreach_norm.Scalar"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

[[maybe_unused]] const bool is_set_up = [] {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  at::setHostAllocator(c10::kCUDA, &pinned_allocator);
  notice_forks();
  return true;
}();

// Python's side calls these through ctypes. A generator's state has the size of the CPU generator's.
extern "C" {
State* shared_state() { return &state; }

// Triton's interpreter has run a kernel on these tensors. Those that nothing had written before are its outputs.
void note_kernel(const char* name, c10::TensorImpl** arguments, size_t count) {
  std::vector<Operand> operands;
  for (size_t i = 0; i < count; i++) {
    auto tensor = Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(arguments[i]));
    operands.push_back({tensor, {}, block_of(tensor)->last_write.stream == NO_STREAM});
  }
  launch(operands[0].tensor.device().index());
  for (const auto& operand : operands) {
    if (operand.is_written) {
      note_write(operand.tensor);
    } else {
      note_read(operand.tensor, name);
    }
  }
  tell_of_operation(name, operands);
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DataPtr resized = allocate_on(storage->device().index(), size);
  memcpy(resized.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(size);
}

void read_generator(void* into) {
  auto own = device_generator.unsafeGetGeneratorImpl()->get_state();
  memcpy(into, own->data(), own->numel());
}

void write_generator(const void* from) {
  auto own = device_generator.unsafeGetGeneratorImpl()->get_state();
  memcpy(own->mutable_data(), from, own->numel());
  device_generator.unsafeGetGeneratorImpl()->set_state(*own);
}
}

}  // namespace fake_cuda

namespace at {
using fake_cuda::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
