// What the C++ side shares with Python: the settings, the counters, and the way to tell of what happens.
#pragma once
#include <c10/util/Exception.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <string>

namespace fake_cuda {

constexpr int DEVICES = 2;
constexpr int STREAMS_PER_DEVICE = 16;
constexpr int NO_STREAM = -1;

enum SyncDebugMode { DEFAULT, WARN, ERROR };
using Listener = void (*)(const char* text);

// `State` in __init__.py has the same fields, in the same order.
struct State {
  long device_bytes = 0;
  long peak_device_bytes = 0;
  long pinned_bytes = 0;
  long sync_debug_mode = DEFAULT;
  long capturing_stream = NO_STREAM;
  long capture_is_invalid = false;
  long polls_until_done = 2;
  Listener on_sync = nullptr;
  Listener on_race = nullptr;
  Listener on_operation = nullptr;
};
inline State state;

// Tensors are still freed while the process exits, so nothing that they need has a destructor that runs.
inline auto& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// A listener takes the GIL, so the caller must not hold `mutex`.
inline void tell(Listener listener, const std::string& text) {
  if (listener) listener(text.c_str());
}

inline bool is_forked_child = false;

// CUDA refuses every call of its driver in a forked child.
inline void call_driver() { TORCH_CHECK(!is_forked_child, "CUDA error: initialization error"); }

inline void notice_forks() {
  auto in_child = [] {
    is_forked_child = true;
    new (&mutex) std::recursive_mutex;
  };
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, in_child);
}

}  // namespace fake_cuda
