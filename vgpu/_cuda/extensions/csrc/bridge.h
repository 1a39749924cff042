// What the bridge lends to this library: its ExtensionServices, in card/device_code.h.
#pragma once

#include <cstddef>
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace vgpu {

struct Range {
  const char* address;
  size_t nbytes;

  const char* end() const { return address + nbytes; }
  bool holds(const char* first, size_t count = 1) const {
    return size_t(first - address) < nbytes && count <= size_t(end() - first);
  }
};

struct Bridge {
  int64_t (*call)(const char* function, const int64_t* arguments, size_t count);
  size_t (*list_arenas)(Range* ranges, size_t capacity);
  Range (*find_pinned)(const void* address);
};

inline const Bridge* bridge;  // null once Python has begun to exit

}  // namespace vgpu
