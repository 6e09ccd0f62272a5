// Collectives on device tensors: gloo runs them on the host aliases, and each has finished when its call returns.
#pragma once
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "operations.h"

namespace fake_cuda {

// DDP takes its reduced gradients from the future, so that must hold the device's tensors.
inline c10::intrusive_ptr<c10d::Work> finished_work(const std::vector<Tensor>& tensors) {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(tensors);
  return c10d::Work::create_from_future(future);
}

// The schemas do not say which tensors are written, so each counts as both read and written.
inline void run_collective_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  std::vector<Tensor> tensors, aliases;
  for (size_t i = first; i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      launch(tensor.device().index());
      note_read(tensor, op.schema().name());
      note_write(tensors.emplace_back(tensor));
      return aliases.emplace_back(host_alias(tensor));
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (auto work = stack->back().toCustomClass<c10d::Work>()) work->wait();
  stack->back() = finished_work(tensors);
  for (size_t i = first; i + 1 < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      auto alias = std::ranges::find_if(aliases, [&](const Tensor& own) { return own.is_same(result); });
      return tensors.at(alias - aliases.begin());
    });
  }
}

struct DropWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// A CPU build does have kernels for these on CUDA, and warns when they are replaced.
TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  DropWarnings quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  for (auto* name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "barrier", "allgather_", "_allgather_base_",
                     "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                     "reduce_scatter_tensor_coalesced_", "gather_", "scatter_", "reduce_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_collective_on_cpu>());
  }
}

// DDP's logger needs a timer for the device of its model.
struct Timer : c10d::Timer {
  explicit Timer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace fake_cuda

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, fake_cuda::Timer)
}
