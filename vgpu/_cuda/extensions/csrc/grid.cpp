// Runs a launch: deals its blocks to workers, and starts it again in lockstep if they find a race.
#include <list>
#include <thread>

#include "worker.h"

namespace vgpu {
namespace {

std::mutex idle_mutex;
std::vector<std::unique_ptr<Worker>> idle_workers;  // their memory is warm

// One attempt at a launch.
struct Run : Launch {
  Run(Job& job, bool is_restart) : Launch(job), is_restart(is_restart) { can_restart = !is_restart; }

  const bool is_restart;
  Journal journal{*this};
  // Under the mutex.
  std::list<std::thread> helpers;
  uint32_t workers = 1;
  std::exception_ptr failure;
};

std::unique_ptr<Worker> take_worker() {
  std::lock_guard lock(idle_mutex);
  if (idle_workers.empty()) return std::make_unique<Worker>();
  std::unique_ptr<Worker> worker = std::move(idle_workers.back());
  idle_workers.pop_back();
  return worker;
}

void run_blocks(Run& run, Worker& worker) {
  const Kernel& kernel = *run.job.kernel;
  worker.scheduler.begin_launch(run), worker.shared.begin_launch(), worker.global.begin_launch(run.journal);
  // Neighbouring blocks mostly use neighbouring memory. In a grid that fits the card, a block may wait for any other.
  const int64_t share = run.blocks > run.job.resident_blocks ? 32 : 1;
  for (int64_t block = 0, end = 0; !run.is_stopping; ++block) {
    if (block == end) block = run.next_block.fetch_add(share), end = block + share;
    if (block >= run.blocks) break;
    is_in_lockstep = kernel.is_checked && (run.is_restart || __atomic_load_n(&kernel.needs_lockstep, __ATOMIC_RELAXED));
    worker.scheduler.order.begin_block(), worker.shared.begin_block();
    this_worker = &worker;
    worker.scheduler.run_block(block);
    this_worker = nullptr, is_in_lockstep = false;
    if (worker.printed.empty() && !run.job.is_cooperative) continue;
    std::lock_guard lock(run.mutex);
    run.printed[block] = std::exchange(worker.printed, {});
    ++run.blocks_finished, run.grid_changed.notify_all();
  }
  worker.global.end_launch();
}

bool add_helper(Run& run, uint32_t most);

// Each worker starts the next, so a launch that is soon over starts few.
void work(Run& run) noexcept try {
  if (run.next_block + 1 < run.blocks) add_helper(run, run.job.cores);
  std::unique_ptr<Worker> worker = take_worker();
  run_blocks(run, *worker);
  std::lock_guard lock(idle_mutex);
  if (idle_workers.size() < run.job.cores) idle_workers.push_back(std::move(worker));
} catch (...) {
  run.stop();
  std::lock_guard lock(run.mutex);
  run.failure = std::current_exception();
}

bool add_helper(Run& run, uint32_t most) try {
  std::lock_guard lock(run.mutex);
  if (run.workers >= most) return false;
  run.helpers.emplace_back(work, std::ref(run));
  return ++run.workers;
} catch (const std::system_error&) {
  return false;
}

// Returns false if the launch has been undone, to start again.
bool attempt(Job& job, bool is_restart, std::vector<Finding>& first_races) {
  Run run(job, is_restart);
  work(run);
  for (std::unique_lock lock(run.mutex); !run.helpers.empty(); lock.lock()) {
    std::thread helper = std::move(run.helpers.front());
    run.helpers.pop_front();
    lock.unlock(), helper.join();
  }
  if (run.failure) std::rethrow_exception(run.failure);
  const auto is_race = [](const Finding& each) { return each.kind == Finding::kRace; };
  if (run.must_restart) {
    std::ranges::copy_if(run.findings, std::back_inserter(first_races), is_race);
    run.journal.undo();
    return false;
  }
  // Lockstep words a race better, but hides one in global memory: all the lanes' loads then come before their stores.
  if (std::ranges::none_of(run.findings, is_race)) {
    for (const Finding& race : first_races) run.note(race);
  }
  for (const auto& [block, text] : run.printed) std::fwrite(text.data(), 1, text.size(), stdout);
  if (!run.printed.empty()) std::fflush(stdout);
  std::ranges::stable_partition(run.findings, &Finding::is_warning);
  job.finding_count = std::ranges::copy(run.findings, job.findings).out - job.findings;
  return true;
}

}  // namespace

void Launch::note(const Finding& finding) {
  std::lock_guard lock(mutex);
  const auto is_same = [&](const Finding& other) {
    return finding.is_warning() ? other.kind == finding.kind && other.place == finding.place : !other.is_warning();
  };
  if (const auto same = std::ranges::find_if(findings, is_same); same != findings.end()) {
    if (finding.block < same->block) *same = finding;
  } else if (findings.size() + finding.is_warning() < Job::kMostFindings) {
    findings.push_back(finding);
  }
}

bool Launch::try_restart() {
  std::lock_guard lock(mutex);
  if (can_restart) must_restart = is_stopping = true, grid_changed.notify_all();
  return can_restart;
}

void Launch::stop() {
  std::lock_guard lock(mutex);
  is_stopping = true, grid_changed.notify_all();
}

bool add_worker(Launch& launch) {
  return add_helper(static_cast<Run&>(launch), std::max(launch.job.resident_blocks, launch.job.cores)) ||
         (launch.job.is_cooperative && static_cast<Run&>(launch).workers >= launch.blocks);
}

// Returns null, or the text of the host's own failure.
EXPORT const char* vgpu_run(Job* job) noexcept try {
  std::vector<Finding> first_races;
  if (!attempt(*job, false, first_races)) attempt(*job, true, first_races);
  return nullptr;
} catch (const std::exception& error) {
  static thread_local std::string message;
  return (message = error.what()).c_str();
}

// Gives the aligned words of the range that point into a pool, up to `capacity` of them, and returns their number.
EXPORT size_t vgpu_find_pointers(const char* address, size_t nbytes, const char** found, size_t capacity) {
  const std::vector<Range> ranges = arenas();
  const char *lowest = reinterpret_cast<const char*>(UINTPTR_MAX), *highest = nullptr;
  for (const Range& arena : ranges) lowest = std::min(lowest, arena.address), highest = std::max(highest, arena.end());
  size_t count = 0;
  for (size_t offset = -uintptr_t(address) % sizeof(char*); offset + sizeof(char*) <= nbytes; offset += sizeof(char*)) {
    const char* word = *reinterpret_cast<const char* const*>(address + offset);
    if (word < lowest || word >= highest || std::ranges::none_of(ranges, [&](auto arena) { return arena.holds(word); }))
      continue;
    if (count < capacity) found[count] = word;
    ++count;
  }
  return count;
}

}  // namespace vgpu
