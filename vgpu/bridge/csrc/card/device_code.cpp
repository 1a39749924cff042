#include "card/device_code.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/plan.h"
#include "memory/allocator.h"
#include "memory/host_allocator.h"
#include "memory/ledger.h"
#include "memory/private_pools.h"

namespace vgpu {

Range find_allocation(const char* address) {
  void* block = vram.find_block(address, 1);
  if (!block) return {};
  const Range whole{vram.address(block), vram.nbytes(block)};
  return address < whole.address + whole.nbytes ? whole : Range{};
}

c10::DeviceIndex card_holding(const char* address) {
  if (const auto pool = find_part(address, 1).private_pool) return pool->index;
  void* block = vram.find_block(address, 1);
  void* ledger = block ? vram.ledger_of(block) : nullptr;
  return ledger ? std::ranges::find(ledgers, ledger) - ledgers : -1;
}

Pin* pin_range(const c10::StorageImpl* storage, Range range, bool is_writable) {
  void* block = storage ? holder_of(storage->data_ptr()) : nullptr;
  if (!block) block = vram.find_block(range.address, range.nbytes);
  TORCH_CHECK(block, "this tensor was made from a pointer that is not live vgpu memory");
  const int mode = VRAM_SHARED | (is_writable ? VRAM_WRITE : VRAM_READ);
  return new Pin(block, range.address - vram.address(block), range.nbytes, mode);
}

void verify_and_unpin(c10::ArrayRef<Pin*> pins) {
  const std::vector<std::unique_ptr<Pin>> owned(pins.begin(), pins.end());
  try {
    for (const Pin* pin : pins) pin->verify();
  } catch (const c10::Error&) {
    for (const Pin* pin : pins) pin->mark_writes_lost();
    throw;
  }
}

void report_finished(const char* name, c10::DeviceIndex device, c10::StreamId stream, c10::ArrayRef<Touched> reads,
                     c10::ArrayRef<Touched> writes, int64_t began) {
  note_use();
  if (!reports_launches()) return;
  const auto regions = [](c10::ArrayRef<Touched> ranges) {
    Regions all;
    for (const Touched& each : ranges) all.emplace_back(each.range).coverage = Coverage(each.coverage);
    return all;
  };
  Launch launch{intern(name), nullptr, {}, device, stream, regions(reads), regions(writes), nullptr, began};
  report_launch(launch, [] {});
}

const ExtensionServices& extension_services() {
  [[maybe_unused]] static auto& ops = (new torch::Library(torch::Library::FRAGMENT, "_vgpu", {}, __FILE__, __LINE__))
                                          ->def("cuda_runtime_call(str function, int[] arguments) -> int");
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_vgpu::cuda_runtime_call", "");
  constexpr auto call = [](const char* function, const int64_t* arguments, size_t count) {
    torch::jit::Stack stack{function, c10::IntArrayRef(arguments, count)};
    op.redispatchBoxed(kPythonKernelKeys, &stack);
    return stack.back().toInt();
  };
  static const ExtensionServices services{call, vram.list_arenas, find_pinned};
  return services;
}

}  // namespace vgpu
