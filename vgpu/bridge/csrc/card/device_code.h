// For kernels that are no ops, such as Triton's, and that reach memory by address. Python's side is _cuda/device_code.
#pragma once

#include <c10/core/StorageImpl.h>

#include "core/observer.h"

namespace vgpu {

class Pin;

// The whole live allocation that holds this byte, or else a range of no bytes.
Range find_allocation(const char* address);

// The card that has this byte, or -1 if no ledger of this process has booked it.
c10::DeviceIndex card_holding(const char* address);

// `storage` holds the range, and may be null if it is not known.
Pin* pin_range(const c10::StorageImpl* storage, Range range, bool is_writable);
// Deletes a launch's pins. Raises if the disk lost any of their bytes, and then the written ones count as lost too.
void verify_and_unpin(c10::ArrayRef<Pin*> pins);

struct Touched {
  Range range;
  size_t coverage;  // a Coverage
};

// Which bytes such a kernel touches is known only once it has run, so it is reported then.
void report_finished(const char* name, c10::DeviceIndex device, c10::StreamId stream, c10::ArrayRef<Touched> reads,
                     c10::ArrayRef<Touched> writes, int64_t began);

// What the runtime of CUDA extensions needs of the bridge. _cuda/extensions/csrc/bridge.h has the same struct.
struct ExtensionServices {
  // Answers a call of CUDA's runtime in Python. An exception from there keeps its type.
  int64_t (*call)(const char* function, const int64_t* arguments, size_t count);
  size_t (*list_arenas)(vram_range* ranges, size_t capacity);
  Range (*find_pinned)(const void* address);
};

// Also defines the op that Python implements for `call`.
const ExtensionServices& extension_services();

}  // namespace vgpu
