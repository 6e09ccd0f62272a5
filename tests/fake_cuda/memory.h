// Device memory, which is host memory that remembers its last writer, and pinned memory under torch's own allocator.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "streams.h"

namespace fake_cuda {
using at::Tensor;

struct Block {
  c10::DataPtr memory;
  size_t size;
  Launch last_write;
};

inline void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  Lock lock(mutex);
  state.device_bytes -= block->size;
  delete block;
}

inline c10::DataPtr allocate_on(DeviceIndex device, size_t size) {
  auto* block = new Block{c10::GetCPUAllocator()->allocate(size), size};
  Lock lock(mutex);
  state.device_bytes += size;
  state.peak_device_bytes = std::max(state.peak_device_bytes, state.device_bytes);
  return {block->memory.get(), block, free_block, Device(c10::kCUDA, device)};
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return allocate_on(current_device, size); }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline auto& device_allocator = *new DeviceAllocator;

inline Block* block_of(const Tensor& tensor) { return tensor.storage().data_ptr().cast_context<Block>(free_block); }

// A read races when its stream has not waited for the stream that last wrote the memory.
inline void note_read(const Tensor& tensor, const std::string& operation) {
  Block* block = block_of(tensor);
  std::unique_lock lock(mutex);
  bool races = block && !block->last_write.is_known_to(stream_clocks[current_stream(tensor.device().index())]);
  lock.unlock();
  if (races) tell(state.on_race, operation);
}

inline void note_write(const Tensor& tensor) {
  Lock lock(mutex);
  int stream = current_stream(tensor.device().index());
  if (Block* block = block_of(tensor)) block->last_write = {stream, stream_clocks[stream][stream]};
}

// The size of each pinned allocation, by its start.
inline auto& pinned_ranges = *new std::map<const char*, size_t>;

inline bool is_pinned(const void* pointer) {
  Lock lock(mutex);
  auto after = pinned_ranges.upper_bound(static_cast<const char*>(pointer));
  if (after == pinned_ranges.begin()) return false;
  auto [start, size] = *std::prev(after);
  return pointer < start + size;
}

// Torch's allocator records an event when it frees a block that a copy has used, and reuses the block after that event.
struct PinnedBackend : at::CachingHostAllocatorImpl<Stream, Clock> {
  void allocate_host_memory(size_t size, void** start) override {
    call_driver();
    Lock lock(mutex);
    *start = aligned_alloc(64, size + 64);
    pinned_ranges[static_cast<char*>(*start)] = size;
  }

  void record_stream(std::optional<std::vector<Clock>>& events, Stream stream) override {
    call_driver();
    Lock lock(mutex);
    events->push_back(stream_clocks[number_of(stream)]);
  }

  bool query_event(Clock& event) override {
    Lock lock(mutex);
    return std::ranges::none_of(late_copies, [&](const LateCopy& copy) { return copy.launch.is_known_to(event); });
  }

  // A late copy may still be due to a block, so none goes back to the system.
  void free_block(at::HostBlock<Stream>*) override {}
  Stream get_current_stream() const override { return current_stream_object(); }
  bool stream_is_capturing(Stream) const override { return false; }
};

inline void free_pinned(void* context);

// It also counts the bytes that tensors hold, as against those that lie in torch's cache.
struct PinnedAllocator : at::CachingHostAllocatorInterface<PinnedBackend, free_pinned> {
  std::map<void*, size_t> held;

  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr memory = CachingHostAllocatorInterface::allocate(size);
    Lock lock(mutex);
    state.pinned_bytes += held[memory.get_context()] = size;
    return memory;
  }
};
inline auto& pinned_allocator = *new PinnedAllocator;

inline void free_pinned(void* context) {
  {
    Lock lock(mutex);
    state.pinned_bytes -= std::exchange(pinned_allocator.held[context], 0);
  }
  pinned_allocator.free(context);
}

}  // namespace fake_cuda
