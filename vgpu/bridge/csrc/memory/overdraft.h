// An op that writes to its operands must not be stopped halfway by a full spill disk, or their old values would be
// lost. So once it has begun, what it cannot make room for goes over the RAM budget. The next such op does not begin
// until the pool is back within the budget.
#pragma once

#include "core/devices.h"

namespace vgpu {

inline std::atomic<bool> was_ever_overdrawn;  // spares most programs a call to the pool

// Holds until the end of the innermost OpScope. `pool` may be null.
inline void allow_overdraft(ThreadState& thread, void* pool) {
  if (thread.may_overdraw) return;  // this op is a part of another, which has begun
  if (C10_UNLIKELY(was_ever_overdrawn.load(std::memory_order_relaxed)) && pool) {
    vram_error error;
    if (vram.trim(pool, &error)) raise(error);
  }
  thread.may_overdraw = true;
}

// After a call to the pool has failed: returns if it is to be made again with VRAM_OVERDRAW, and raises otherwise.
inline void overdraw_or_raise(const vram_error& error) {
  if (error.kind != VRAM_SYSTEM_ERROR || !this_thread.may_overdraw) raise(error);
  was_ever_overdrawn = true;
}

}  // namespace vgpu
