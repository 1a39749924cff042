// The one seam through which a feature follows, or takes over, what the cards do.
// While there is no observer, an op pays for one test of `is_observed`.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "core/devices.h"

namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

namespace vgpu {

struct Plan;

// Bytes of device memory. A strided operand's range has its gaps too.
struct Range {
  const char* address;
  size_t nbytes;
};

// One kernel, as a card would launch it: a foreach op or a fused optimizer is one, though it runs here in pieces.
struct Launch {
  std::string name;                      // such as "aten::add.Tensor"
  const c10::OperatorHandle* op;         // null for work that is no op, such as a collective's
  c10::ArrayRef<c10::IValue> arguments;  // the op's
  c10::DeviceIndex device;
  c10::StreamId stream;
  std::vector<Range> reads, writes;  // what is written may be read as well
};

// Something that orders work on the streams. runtime/streams.cpp is the only source of these.
struct Sync {
  enum Kind {
    stream_created,
    event_created,
    event_destroyed,
    event_recorded,
    stream_waits_for_event,
    host_waits_for_event,
    host_waits_for_stream,
    host_waits_for_device,
  } kind;
  c10::DeviceIndex device;
  c10::StreamId stream = 0;
  const void* event = nullptr;
};

// Its methods are called on the thread that does the work, with no lock held.
class Observer {
 public:
  // Describing a launch takes time, so it is done only if an observer wants it.
  virtual bool wants_launches() const { return false; }
  virtual void before(const Launch&) {}
  // Not for a launch that raised. `writes` now has the results too, and the new places of resized operands.
  virtual void after(const Launch&) {}

  // Offered each piece of a launch. To take it, replace the arguments on the stack by the results and return true.
  // `compute` does that with the CPU's kernel. If it may give up, it throws TooLarge for a large result.
  virtual bool execute(const c10::OperatorHandle&, const Plan&, std::vector<c10::IValue>&,
                       c10::function_ref<void(bool may_give_up)> /*compute*/) {
    return false;
  }

  virtual void on_sync(const Sync&) {}
  virtual void on_allocate(const void* /*address*/) {}
  virtual void on_free(const void* /*address*/) {}

 protected:
  ~Observer() = default;
};

// Null while there is none. A change makes a new list and never frees the old one, so readers need no lock.
inline std::atomic<const std::vector<Observer*>*> observer_list;

inline bool is_observed() { return observer_list.load(std::memory_order_relaxed); }

inline c10::ArrayRef<Observer*> observers() {
  const auto* list = observer_list.load(std::memory_order_acquire);
  return list ? c10::ArrayRef<Observer*>(*list) : c10::ArrayRef<Observer*>();
}

// The observer must live as long as the process.
void set_observing(Observer& observer, bool is_on);

// Whether a launch that began now would be reported: some observer wants it, and it is no piece of another.
bool reports_launches();
// Reports the launch around `body`, which may complete its ranges.
void report_launch(Launch& launch, c10::function_ref<void()> body);
// For work on the current stream that is no op.
void report_access(const char* name, c10::DeviceIndex device, Range read, Range written);

}  // namespace vgpu
