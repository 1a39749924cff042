#include "scheduler.h"

#include <cstdarg>
#include <cstring>
#include <numeric>
#include <thread>
#include <utility>

#include "worker.h"

namespace vgpu {
namespace {

constexpr unsigned kSpinsPerTurn = 256, kIdleRoundsPerWorker = 64;

template <class Visit>
void for_lanes(unsigned lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

uint3 index_of(uint64_t number, dim3 size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

}  // namespace

void Scheduler::begin_launch(Launch& launch) {
  const Job& job = launch.job;
  launch_ = &launch, blockDim = job.block, gridDim = job.grid;
  count_ = job.block.x * job.block.y * job.block.z, warp_count_ = (count_ + kWarp - 1) / kWarp;
  for (int i = 0; i < count_; ++i) indices_[i] = index_of(i, job.block), threads_[i].depth = threads_[i].spins = 0;
  std::memcpy(stacks_.bytes(), job.arguments, job.kernel->argument_bytes);
  free_stacks_.resize(count_);
  std::iota(free_stacks_.rbegin(), free_stacks_.rend(), 0);
  at_barrier_.clear(), spinning_.clear(), warned_.clear();
}

void Scheduler::run_block(int64_t number) {
  block_ = number, blockIdx = index_of(number, gridDim);
  started_ = ready_begin_ = ready_end_ = idle_rounds_ = 0, ended_ = -1, tally_ = {}, has_fence = uses_shared = false;
  for (int i = 0; i < warp_count_; ++i) warps_[i] = {~0u >> std::max((i + 1) * kWarp - count_, 0), 0, 0, 0};
  pass_on(worker_);
}

void Scheduler::start_fiber() { this_worker->scheduler.run_threads(); }

void Scheduler::run_threads() {
  const int stack = free_stacks_.back();
  free_stacks_.pop_back();
  const auto run = launch_->job.kernel->run;
  const char* arguments = stacks_.bytes();
  do {
    const unsigned thread = started_++;
    become(thread);
    run(arguments);
    warps_[thread / kWarp].alive &= ~(1u << thread % kWarp);
  } while (started_ < count_ && !is_ready());
  free_stacks_.push_back(stack);  // the next fiber to start needs another to wait first, so this one is off it by then
  pass_on(finished_);
}

inline void Scheduler::become(int thread) { current_ = thread, threadIdx = indices_[thread]; }

inline void Scheduler::wait() { pass_on(threads_[current_].context); }

inline void Scheduler::pass_on(Context& from) {
  if (!is_ready() && started_ < count_) {
    fresh_.prepare(stacks_.bytes() + kArgumentBytes + free_stacks_.back() * kStackBytes, kStackBytes, start_fiber);
    return from.switch_to(fresh_);
  }
  if (!is_ready()) unblock();
  if (!is_ready()) return from.switch_to(worker_);
  become(ready_[ready_begin_++ % kMostThreads]);
  if (Context& next = threads_[current_].context; &next != &from) from.switch_to(next);
}

void Scheduler::unblock() {
  if (release_warps(false) || take_round() || release_askers() || resume_spinners() || release_warps(true)) return;
  this_worker->shared.settle();
  if (!at_barrier_.empty()) release_block();
}

// Blocks

Votes Scheduler::sync_block(int line, bool vote, bool is_for_grid, const void* place) {
  Thread& self = threads_[current_];
  self.line = line, self.place = place;
  tally_.yes += vote, ++tally_.all, is_for_grid_ = is_for_grid;
  at_barrier_.push_back(current_);
  wait();
  return votes_;
}

void Scheduler::release_block() {
  if (launch_->job.kernel->is_checked) {
    const int first = at_barrier_[0];
    const auto diverge = [&](int other, const char* text, const void* other_place) {
      Finding fault = finding(Finding::kFault, threads_[first].place, "divergent barrier: %s", text);
      fault.thread = first, fault.other_thread = other, fault.other_place = other_place;
      fail(fault);
    };
    if (ended_ >= 0) diverge(ended_, "one thread waits at it, and another has run to the kernel's end", nullptr);
    for (const int other : at_barrier_) {
      if (threads_[other].line != threads_[first].line)
        diverge(other, "two threads wait at different barriers", threads_[other].place);
    }
  }
  if (is_for_grid_) wait_for_grid();
  order.pass_barrier();
  this_worker->shared.follow_order();
  votes_ = std::exchange(tally_, {});
  if (is_in_lockstep) std::ranges::sort(at_barrier_);
  for (const int thread : at_barrier_) make_ready(thread);
  at_barrier_.clear();
}

void Scheduler::wait_for_grid() {
  Launch& launch = *launch_;
  if (!launch.job.is_cooperative) {
    fail(finding(Finding::kTrap, threads_[current_].place, "a grid's barrier needs cudaLaunchCooperativeKernel"));
  }
  launch.has_fence = true;
  if (launch.next_block < launch.blocks && !add_worker(launch) && launch.next_block < launch.blocks) {
    fail(finding(Finding::kFault, threads_[current_].place, "the host has no room for a thread for each block"));
  }
  std::unique_lock lock(launch.mutex);
  const int64_t passed = launch.grid_barriers;
  ++launch.blocks_at_barrier;
  launch.grid_changed.wait(lock, [&] {
    return launch.is_stopping || launch.grid_barriers > passed ||
           launch.blocks_at_barrier + launch.blocks_finished == launch.blocks;
  });
  if (launch.grid_barriers == passed)
    ++launch.grid_barriers, launch.blocks_at_barrier = 0, launch.grid_changed.notify_all();
  lock.unlock();
  if (launch.is_stopping) abandon();
}

// Warps

uint64_t Scheduler::sync_warp(WarpOp op, unsigned mask, uint64_t value, int source, const void* place) {
  Thread& self = threads_[current_];
  const int number = current_ / kWarp;
  const unsigned own = 1u << current_ % kWarp;
  Warp& warp = warps_[number];
  self.op = op, self.mask = mask |= own, self.value = value, self.source = source, self.place = place;
  warp.syncing |= own;
  if (const unsigned named = mask & warp.alive; !(named & ~warp.syncing) && lanes_with(number, mask) == named)
    release_lanes(number, named);
  wait();
  return self.value;
}

unsigned Scheduler::lanes_with(int warp, unsigned mask) const {
  unsigned lanes = 0;
  const unsigned alive = warps_[warp].alive;
  for_lanes(mask & warps_[warp].syncing,
            [&](int lane) { lanes |= unsigned(!((threads_[warp * kWarp + lane].mask ^ mask) & alive)) << lane; });
  return lanes;
}

// Those that waited for lanes which have since exited. If it is forced, also those that wait for lanes in vain.
bool Scheduler::release_warps(bool is_forced) {
  for (int warp = 0; warp < warp_count_; ++warp) {
    for (unsigned left = warps_[warp].syncing; left;) {
      const int first = warp * kWarp + __builtin_ctz(left);
      const unsigned mask = threads_[first].mask, lanes = lanes_with(warp, mask);
      const unsigned absent = mask & warps_[warp].alive & ~lanes;
      left &= ~lanes;
      if (absent && !is_forced) continue;
      if (absent && launch_->job.kernel->is_checked) {
        Finding doubt = finding(Finding::kDoubt, threads_[first].place,
                                "the mask %#x names lanes that never make this call, so a card may hang", mask);
        doubt.thread = first, doubt.other_thread = warp * kWarp + __builtin_ctz(absent);
        warn(doubt);
      }
      release_lanes(warp, lanes);
      if (absent) break;  // these may yet join the others
    }
  }
  return is_ready();
}

void Scheduler::release_lanes(int warp, unsigned lanes) {
  Thread* const threads = threads_ + warp * kWarp;
  uint64_t values[kWarp] = {};
  unsigned ballot = 0;
  for_lanes(lanes,
            [&](int lane) { values[lane] = threads[lane].value, ballot |= unsigned(values[lane] != 0) << lane; });
  for_lanes(lanes, [&](int lane) {
    Thread& thread = threads[lane];
    thread.value = thread.op == WarpOp::shuffle  ? values[thread.source % kWarp]
                   : thread.op == WarpOp::ballot ? ballot
                                                 : 0;
    if (thread.op == WarpOp::match)
      for_lanes(lanes, [&](int other) { thread.value |= uint64_t(values[other] == values[lane]) << other; });
    make_ready(warp * kWarp + lane);
  });
  warps_[warp].syncing &= ~lanes;
  if (launch_->job.kernel->is_checked) order.pass_warp_barrier(warp, lanes, lanes == warps_[warp].alive);
}

unsigned Scheduler::active_lanes(int line) {
  Thread& self = threads_[current_];
  self.line = line;
  warps_[current_ / kWarp].asking |= 1u << current_ % kWarp;
  wait();
  return self.value;
}

// Those at the earliest line go first, since they may be on their way to the others.
bool Scheduler::release_askers() {
  for (int warp = 0; warp < warp_count_; ++warp) {
    Thread* const threads = threads_ + warp * kWarp;
    int line = INT32_MAX;
    unsigned lanes = 0;
    for_lanes(warps_[warp].asking, [&](int lane) { line = std::min(line, threads[lane].line); });
    for_lanes(warps_[warp].asking, [&](int lane) { lanes |= unsigned(threads[lane].line == line) << lane; });
    for_lanes(lanes, [&](int lane) { threads[lane].value = lanes, make_ready(warp * kWarp + lane); });
    warps_[warp].asking &= ~lanes;
  }
  return is_ready();
}

// Lockstep

void Scheduler::step(Step kind) {
  threads_[current_].turn = threads_[current_].depth * 4 + kind;
  warps_[current_ / kWarp].stepping |= 1u << current_ % kWarp;
  wait();
}

bool Scheduler::take_round() {
  for (int warp = 0; warp < warp_count_; ++warp) {
    const Thread* const threads = threads_ + warp * kWarp;
    int turn = -1;
    for_lanes(warps_[warp].stepping, [&](int lane) { turn = std::max(turn, threads[lane].turn); });
    for_lanes(warps_[warp].stepping, [&](int lane) {
      if (threads[lane].turn == turn) warps_[warp].stepping &= ~(1u << lane), make_ready(warp * kWarp + lane);
    });
  }
  return is_ready();
}

void Scheduler::try_lockstep() {
  if (!is_in_lockstep && launch_->try_restart()) abandon();
}

void Scheduler::report_race(const Finding& race, bool is_meant) {
  if (!is_meant) warn(race);
  try_lockstep();
  if (is_in_lockstep) return;
  __atomic_store_n(&launch_->job.kernel->needs_lockstep, 1, __ATOMIC_RELAXED);
  warn(
      finding(Finding::kDoubt, race.place,
              "threads depend on running in lockstep, and the launch had stored too much to start again that way. This "
              "block's values may not be a card's. Later blocks and launches run in lockstep"));
}

// Polling

void Scheduler::spin() {
  if (++threads_[current_].spins % kSpinsPerTurn) return;
  spinning_.push_back(current_);
  wait();
}

bool Scheduler::resume_spinners() {
  if (spinning_.empty()) return false;
  if (launch_->is_stopping) abandon();
  if (++idle_rounds_ % kIdleRoundsPerWorker == 0) {  // they may be waiting for another block
    if (idle_rounds_ == kIdleRoundsPerWorker && launch_->next_block < launch_->blocks) add_worker(*launch_);
    std::this_thread::yield();
  }
  for (const int thread : spinning_) make_ready(thread);
  spinning_.clear();
  return true;
}

// Findings

Finding Scheduler::finding(Finding::Kind kind, const void* place, const char* format, ...) const {
  Finding found{kind, current_, -1, block_, place, nullptr, {}};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(found.text, sizeof found.text, format, arguments);
  va_end(arguments);
  return found;
}

void Scheduler::warn(const Finding& warning) {
  if (warned_.emplace(warning.place, warning.kind).second) launch_->note(warning);
}

void Scheduler::fail(const Finding& fault) {
  const bool may_be_race = uses_shared && !is_in_lockstep && launch_->job.kernel->is_checked;
  if (!(may_be_race && launch_->try_restart())) launch_->note(fault), launch_->stop();
  abandon();
}

void Scheduler::abandon() {
  finished_.switch_to(worker_);
  __builtin_unreachable();
}

}  // namespace vgpu
