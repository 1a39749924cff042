// For `vgpu fit`: an op on a large tensor only makes its results, of the shapes that its Meta kernel gives.
//
// A storage past the limit is unmaterialized: its bytes are never touched. A small one whose values would have come
// from such a storage holds placeholders. Ops on it are computed as usual, so that the program can go on.
#pragma once

#include <cstddef>

namespace vgpu {

// SIZE_MAX ends the dry run.
void set_dry_run_limit(size_t largest_computed_bytes);

}  // namespace vgpu
