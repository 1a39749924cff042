#include "global_memory.h"

#include <bit>
#include <cstring>
#include <span>

#include "libraries.h"

namespace vgpu {
namespace {

constexpr size_t kMostChunks = 2048;  // 32 MiB of stores, which take three times that

// The last store to a word of global memory. `bytes` are those of a plain one, and none for an atomic.
struct Mark {
  uint64_t is_stored : 1, bytes : 4, thread : 10, time : 17, block : 32;  // the time is from the block's start
};
constexpr Stamp kLatestTime = (1 << 17) - 1;

unsigned bytes_in_word(size_t offset, size_t nbytes) {
  return ((1 << std::min<size_t>(nbytes, 4)) - 1) << offset % 4 & 15;
}

std::mutex spare_mutex;
std::vector<std::unique_ptr<Journal::Chunk>> spare_chunks;  // the first touch of fresh memory is slow

}  // namespace

std::vector<Range> arenas() {
  std::vector<Range> ranges(64);
  for (size_t count; (count = bridge->list_arenas(ranges.data(), ranges.size())) != ranges.size();)
    ranges.resize(count);
  return ranges;
}

Journal::Area Journal::make_area(Range range, Operand* operand, bool is_writable) {
  Area area{range, operand, is_writable, {nullptr, std::free}};
  area.chunks.reset(static_cast<std::atomic<Chunk*>*>(std::calloc(range.nbytes / kChunkBytes + 1, sizeof(Chunk*))));
  return area;
}

Journal::Journal(Launch& launch) : launch_(launch) {
  for (Operand& operand : std::span(launch.job.operands, launch.job.operand_count))
    operands_.push_back(make_area(operand.range, &operand, true));
}

Journal::~Journal() {
  std::lock_guard lock(spare_mutex);
  for (const Opened& each : opened_) spare_chunks.emplace_back(each.chunk);
}

bool Journal::is_in_pool(const char* address, size_t nbytes) const {
  return std::ranges::any_of(arenas_, [&](const Range& arena) { return arena.holds(address, nbytes); });
}

Journal::Area* Journal::find(const char* address, size_t nbytes) {
  const auto after =
      std::ranges::upper_bound(operands_, address, {}, [](const Area& area) { return area.range.address; });
  if (after != operands_.begin() && after[-1].range.holds(address, nbytes)) return &after[-1];
  if (is_in_pool(address, nbytes)) return nullptr;
  std::lock_guard lock(launch_.mutex);
  for (Area& area : others_) {
    if (area.range.holds(address, nbytes)) return &area;
  }
  const Range pinned = bridge->find_pinned(address);
  const auto [range, is_writable] = pinned.nbytes ? Segment{pinned, true} : find_segment(address);
  return range.holds(address, nbytes) ? &others_.emplace_back(make_area(range, nullptr, is_writable)) : nullptr;
}

Journal::Chunk* Journal::open_chunk(Area& area, size_t number) {
  if (is_full_) return nullptr;
  std::lock_guard lock(launch_.mutex);
  if (Chunk* chunk = area.chunks[number]) return chunk;
  if (opened_.size() >= kMostChunks && !launch_.must_restart) {
    launch_.can_restart = false, is_full_ = true;
    return nullptr;
  }
  std::unique_lock spares(spare_mutex);
  if (spare_chunks.empty()) spare_chunks.emplace_back(new Chunk);
  Chunk* chunk = spare_chunks.back().release();
  spare_chunks.pop_back();
  spares.unlock();
  const Range range{area.range.address + number * kChunkBytes,
                    std::min(kChunkBytes, area.range.nbytes - number * kChunkBytes)};
  std::memcpy(chunk->old_bytes, range.address, range.nbytes);
  std::memset(chunk->stores, 0, (range.nbytes + 3) / 4 * sizeof(Mark));
  opened_.push_back({range, chunk});
  return area.chunks[number] = chunk;
}

// Only the words that the launch has stored, since another of the host's threads may be using the rest.
void Journal::undo() {
  for (const auto& [range, chunk] : opened_) {
    for (size_t i = 0; i < range.nbytes; ++i) {
      if (std::bit_cast<Mark>(chunk->stores[i / 4]).is_stored)
        const_cast<char*>(range.address)[i] = chunk->old_bytes[i];
    }
  }
}

void GlobalMemory::begin_launch(Journal& journal) {
  journal_ = &journal;
  uses_.clear();
  std::ranges::fill(by_place_, &nothing_);
}

void GlobalMemory::end_launch() {
  std::lock_guard lock(scheduler_.launch().mutex);
  const auto widen = [](const char*& begin, const char*& end, const char* other_begin, const char* other_end) {
    if (other_begin >= other_end) return;
    begin = begin ? std::min(begin, other_begin) : other_begin, end = std::max(end, other_end);
  };
  for (const auto& [area, use] : uses_) {
    if (!area->operand) continue;
    widen(area->operand->read_begin, area->operand->read_end, use.read_begin, use.read_end);
    widen(area->operand->write_begin, area->operand->write_end, use.write_begin, use.write_end);
  }
}

inline void GlobalMemory::check(const Access& access) {
  Use*& cached = by_place_[reinterpret_cast<uintptr_t>(access.place) / 4 % std::size(by_place_)];
  if (!cached->range.holds(access.address, access.nbytes) && (cached = find(access)) == &nothing_) return;
  Use& use = *cached;
  if (access.is_store) {
    use.write_begin = std::min(use.write_begin, access.address);
    use.write_end = std::max(use.write_end, access.address + access.nbytes);
    return note_store(access, *use.area);
  }
  use.read_begin = std::min(use.read_begin, access.address);
  use.read_end = std::max(use.read_end, access.address + access.nbytes);
  const size_t offset = access.address - use.range.address;
  const Journal::Chunk* chunk = use.area->chunks[offset / Journal::kChunkBytes].load(std::memory_order_acquire);
  if (!chunk || access.manner) return;
  const uint64_t bits = __atomic_load_n(&chunk->stores[offset % Journal::kChunkBytes / 4], __ATOMIC_RELAXED);
  if (std::bit_cast<Mark>(bits).bytes & bytes_in_word(offset, access.nbytes)) check_last_store(access, *use.area, bits);
}

GlobalMemory::Use* GlobalMemory::find(const Access& access) {
  for (const uint3* index : {&threadIdx, &blockIdx, &blockDim, &gridDim}) {  // which may be passed by reference
    if (Range{reinterpret_cast<const char*>(index), sizeof(uint3)}.holds(access.address)) return &nothing_;
  }
  Journal::Area* area = journal_->find(access.address, access.nbytes);
  if (!area) return report_stray(access), &nothing_;
  if (area->operand && area->operand->foreign_card) {
    scheduler_.fail(scheduler_.finding(Finding::kIllegalAddress, access.place,
                                       "%s on another card: %s is on cuda:%zu. Launch inside a CUDAGuard for that card",
                                       access.name(), area->operand->name, area->operand->foreign_card - 1));
  }
  const Range range = area->range;
  return &uses_.try_emplace(area, Use{range, area, range.end(), range.address, range.end(), range.address})
              .first->second;
}

void GlobalMemory::report_stray(const Access& access) {
  const Job& job = scheduler_.launch().job;
  const auto distance = [&](const Operand& operand) {
    return std::max(access.address - operand.range.end(), operand.range.address - access.address + 32);
  };
  const std::span operands(job.operands, job.operand_count);
  const auto nearest = std::ranges::min_element(operands, {}, distance);
  const bool is_in_pool = journal_->is_in_pool(access.address, access.nbytes);
  const bool is_load = is_in_pool && !access.is_store;  // any of the pool's addresses can be read
  if (is_load && scheduler_.has_warned(access.place)) return;
  if (nearest == operands.end() || (!is_in_pool && distance(*nearest) > 4096)) {
    const char* what = uintptr_t(access.address) < 1 << 20 ? "a null pointer"
                       : is_in_pool                        ? "in no tensor that the kernel was given"
                                                           : "a host pointer, or far outside its tensor";
    const Finding found =
        scheduler_.finding(is_load ? Finding::kDoubt : Finding::kIllegalAddress, access.place,
                           "%s out of bounds: the address %p is %s", access.name(), access.address, what);
    return is_load ? scheduler_.warn(found) : scheduler_.fail(found);
  }
  const Finding found =
      scheduler_.finding(is_load ? Finding::kDoubt : Finding::kFault, access.place,
                         "%s out of bounds: %zu bytes at byte %td of %s, which has %zu", access.name(), access.nbytes,
                         access.address - nearest->range.address, nearest->name, nearest->range.nbytes);
  is_load ? scheduler_.warn(found) : scheduler_.fail(found);
}

inline void GlobalMemory::note_store(const Access& access, Journal::Area& area) {
  if (!area.is_writable)
    scheduler_.fail(scheduler_.finding(Finding::kIllegalAddress, access.place, "store to a constant"));
  const Stamp time = (scheduler_.order.now - scheduler_.order.block_start) / kTick;
  const size_t start = access.address - area.range.address, end = start + access.nbytes;
  for (size_t offset = start; offset < end; offset = offset / 4 * 4 + 4) {
    Journal::Chunk* chunk = area.chunks[offset / Journal::kChunkBytes].load(std::memory_order_acquire);
    if (!chunk && !(chunk = journal_->open_chunk(area, offset / Journal::kChunkBytes))) return;
    const bool is_plain = !access.manner && time <= kLatestTime;
    const Mark mark{true, is_plain ? bytes_in_word(offset, end - offset) : 0, unsigned(scheduler_.thread()), time,
                    uint32_t(scheduler_.block())};
    __atomic_store_n(&chunk->stores[offset % Journal::kChunkBytes / 4], std::bit_cast<uint64_t>(mark),
                     __ATOMIC_RELAXED);
  }
}

void GlobalMemory::check_last_store(const Access& access, const Journal::Area& area, uint64_t bits) {
  const auto mark = std::bit_cast<Mark>(bits);
  const Order& order = scheduler_.order;
  const bool is_own_block = mark.block == uint32_t(scheduler_.block());
  if (is_own_block && order.precedes(order.block_start + mark.time * kTick + mark.thread, scheduler_.thread())) return;
  if (scheduler_.launch().has_fence) return;
  if (scheduler_.has_warned(access.place, Finding::kRace) && (is_in_lockstep || !is_own_block)) return;
  Finding found =
      scheduler_.finding(Finding::kRace, access.place,
                         "race in global memory: a load of byte %td of %s, with no barrier after another %s's store",
                         access.address - area.range.address, area.operand ? area.operand->name : "a variable",
                         is_own_block ? "thread" : "block");
  found.other_thread = is_own_block ? int(mark.thread) : -1;
  is_own_block ? scheduler_.report_race(found, false) : scheduler_.warn(found);
}

}  // namespace vgpu
