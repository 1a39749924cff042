// One launch, as Python describes it and as its workers share it. native.py has the first three structs too.
#pragma once

#include <vgpu/abi.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "bridge.h"

namespace vgpu {

// An allocation that the kernel has a pointer to. A checked launch gives back which of its bytes were used.
struct Operand {
  Range range;
  const char* name;
  size_t foreign_card;  // 1 + its card's index if the kernel's own has no access to that, and else 0
  const char *read_begin, *read_end, *write_begin, *write_end;
};

struct Finding {
  // A negative one is a warning. The others end the launch, and a positive one is CUDA's error code.
  enum Kind : int {
    kRace = -2,
    kDoubt = -1,
    kFault = 0,
    kSharedLimit = 1,
    kIllegalAddress = 700,
    kAssertion = 710,
    kMisaligned = 716,
    kTrap = 719,
  };

  Kind kind;
  int thread, other_thread;  // -1 if there is no other
  int64_t block;
  const void *place, *other_place;  // return addresses
  char text[400];

  bool is_warning() const { return kind < 0; }
};

struct Job {
  static constexpr int kMostFindings = 16;

  Kernel* kernel;
  const char* arguments;
  dim3 grid, block;
  size_t dynamic_shared, shared_limit;  // the limit is for static and dynamic together
  Operand* operands;                    // in the order of their addresses
  size_t operand_count;
  uint32_t cores, resident_blocks, is_cooperative;
  uint32_t finding_count;
  Finding findings[kMostFindings];  // a fault comes last
};

struct Launch {
  explicit Launch(Job& job) : job(job), blocks(int64_t{1} * job.grid.x * job.grid.y * job.grid.z) {}

  Job& job;
  const int64_t blocks;
  alignas(64) std::atomic<int64_t> next_block = 0;
  alignas(64) std::atomic<bool> is_stopping = false;
  // Threads may then order their accesses by flags in memory, which the checks for races cannot follow.
  std::atomic<bool> has_fence = false;

  // The rest is under the mutex.
  std::mutex mutex;
  std::vector<Finding> findings;
  std::map<int64_t, std::string> printed;  // by block
  // While the stores can be undone, a launch that finds a race starts again in lockstep.
  bool can_restart = true, must_restart = false;
  std::condition_variable grid_changed;
  int64_t blocks_at_barrier = 0, blocks_finished = 0, grid_barriers = 0;

  // Keeps one warning for each place, and the fault of the lowest block.
  void note(const Finding& finding);
  bool try_restart();
  void stop();
};

// For a block that waits for one that has not begun. False if the card would have no room for another.
bool add_worker(Launch& launch);

}  // namespace vgpu
