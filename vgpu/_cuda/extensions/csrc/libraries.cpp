#include "libraries.h"

#include <link.h>

#include <algorithm>
#include <span>

namespace vgpu {
namespace {

// Calls `visit` with the library that holds the address, for each of its segments.
template <class Visit>
void for_segments(const char* address, Visit visit) {
  auto search = [&](const dl_phdr_info& library) {
    const auto range_of = [&](const auto& header) {
      return Range{reinterpret_cast<const char*>(library.dlpi_addr + header.p_vaddr),
                   header.p_type == PT_LOAD ? header.p_memsz : 0};
    };
    const std::span headers(library.dlpi_phdr, library.dlpi_phnum);
    if (std::ranges::none_of(headers, [&](const auto& header) { return range_of(header).holds(address); }))
      return false;
    for (const auto& header : headers) visit(library, Segment{range_of(header), bool(header.p_flags & PF_W)});
    return true;
  };
  dl_iterate_phdr([](dl_phdr_info* library, size_t,
                     void* state) -> int { return (*static_cast<decltype(search)*>(state))(*library); },
                  &search);
}

}  // namespace

Segment find_segment(const char* address) {
  Segment found{};
  for_segments(address,
               [&](const auto&, const Segment& segment) { found = segment.range.holds(address) ? segment : found; });
  return found;
}

// The variables of the library that has this code.
EXPORT void vgpu_find_variables(const char* code, Range* found) {
  for_segments(code, [&](const auto&, const Segment& segment) {
    if (segment.is_writable && segment.range.nbytes) *found = segment.range;
  });
}

// The file that has this code, and the code's address in it.
EXPORT const char* vgpu_find_library(const char* code, size_t* address) {
  const char* file = nullptr;
  for_segments(code, [&](const dl_phdr_info& library, const auto&) {
    file = library.dlpi_name, *address = uintptr_t(code) - library.dlpi_addr;
  });
  return file;
}

}  // namespace vgpu
