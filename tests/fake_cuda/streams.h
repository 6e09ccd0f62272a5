// Streams and events. Work runs at once, and vector clocks say what a real device could be relied on to have finished.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>

#include "state.h"

namespace fake_cuda {
using c10::Device, c10::DeviceIndex, c10::Stream;

constexpr int STREAMS = DEVICES * STREAMS_PER_DEVICE;

// For each stream, how many of its launches are known to have finished.
using Clock = std::array<long, STREAMS>;
inline Clock stream_clocks[STREAMS];
inline Clock host_clock;

inline thread_local DeviceIndex current_device = 0;
inline thread_local int current_stream_ids[DEVICES] = {};

inline int number_of(Stream stream) { return stream.device_index() * STREAMS_PER_DEVICE + stream.id(); }
inline int current_stream(DeviceIndex device) { return device * STREAMS_PER_DEVICE + current_stream_ids[device]; }

inline void merge(Clock& into, const Clock& other) {
  for (int stream = 0; stream < STREAMS; stream++) into[stream] = std::max(into[stream], other[stream]);
}

// One piece of queued work: its stream, and its place there.
struct Launch {
  int stream = NO_STREAM;
  long tick = 0;

  bool is_known_to(const Clock& clock) const { return stream == NO_STREAM || tick <= clock[stream]; }
};

inline Launch launch(DeviceIndex device) {
  call_driver();
  Lock lock(mutex);
  int stream = current_stream(device);
  merge(stream_clocks[stream], host_clock);
  return {stream, ++stream_clocks[stream][stream]};
}

// A non-blocking copy to the host. Its destination holds garbage until the host learns that the copy has finished.
struct LateCopy {
  Launch launch;
  void* destination;
  std::string bytes;
};
inline auto& late_copies = *new std::deque<LateCopy>;

inline void delay_copy(Launch launch, void* destination, size_t size) {
  Lock lock(mutex);
  late_copies.push_back({launch, destination, std::string(static_cast<char*>(destination), size)});
  memset(destination, 0xFF, size);
}

inline void host_learns(const Clock& clock) {
  Lock lock(mutex);
  merge(host_clock, clock);
  auto has_finished = [](const LateCopy& copy) { return copy.launch.is_known_to(host_clock); };
  for (auto& copy : late_copies) {
    if (has_finished(copy)) memcpy(copy.destination, copy.bytes.data(), copy.bytes.size());
  }
  std::erase_if(late_copies, has_finished);
}

// Asking after the device's progress, from any thread, ruins a graph that is being captured.
inline void ask_for_progress() {
  call_driver();
  if (state.capturing_stream == NO_STREAM) return;
  state.capture_is_invalid = true;
  TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
}

// As in torch, `set_sync_debug_mode` knows of a wait for a stream, and not of one for an event or a whole device.
inline void wait_for_stream(int stream, const std::string& cause) {
  ask_for_progress();
  tell(state.on_sync, cause);
  TORCH_CHECK(state.sync_debug_mode != ERROR, "called a synchronizing CUDA operation");
  if (state.sync_debug_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation");
  host_learns(stream_clocks[stream]);
}

struct Event {
  Clock clock;
  long polls = 0;
};

// How torch's device-independent code, autograd's engine among it, reaches devices, streams and events.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, current_stream_ids[indexed(device).index()]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  bool isStreamCapturing(const Stream& stream) const override { return state.capturing_stream == number_of(stream); }
  void synchronizeStream(const Stream& stream) const override { wait_for_stream(number_of(stream), "Stream.synchronize"); }

  // Like torch's own pool, this hands out the same few streams in turn.
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made = 0;
    return stream(device, 1 + made++ % (STREAMS_PER_DEVICE - 1));
  }

  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }

  bool queryStream(const Stream& stream) const override {
    ask_for_progress();
    host_learns(stream_clocks[number_of(stream)]);
    return true;
  }

  void synchronizeDevice(DeviceIndex) const override {
    ask_for_progress();
    tell(state.on_sync, "synchronize");
    for (auto& clock : stream_clocks) host_learns(clock);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    call_driver();
    Lock lock(mutex);
    delete static_cast<Event*>(*event);
    *event = new Event{stream_clocks[number_of(stream)]};
  }

  void block(void* event, const Stream& stream) const override {
    call_driver();
    Lock lock(mutex);
    if (event) merge(stream_clocks[number_of(stream)], static_cast<Event*>(event)->clock);
  }

  // An event is done once the host has waited past it, or has polled it often enough.
  bool queryEvent(void* handle) const override {
    ask_for_progress();
    if (!handle) return true;
    Lock lock(mutex);
    auto& event = *static_cast<Event*>(handle);
    bool is_passed = std::ranges::equal(event.clock, host_clock, std::less_equal{});
    if (!is_passed && ++event.polls < state.polls_until_done) return false;
    host_learns(event.clock);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    ask_for_progress();
    tell(state.on_sync, "Event.synchronize");
    if (event) host_learns(static_cast<Event*>(event)->clock);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (is_forked_child) fputs("CUDA warning: initialization error (function destroyEvent)\n", stderr);
    delete static_cast<Event*>(event);
  }

 private:
  Device indexed(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream stream(Device device, int id) const { return Stream(Stream::UNSAFE, indexed(device), id); }
};

inline Stream current_stream_object(Device device = c10::kCUDA) { return DeviceGuard().getStream(device); }

}  // namespace fake_cuda
