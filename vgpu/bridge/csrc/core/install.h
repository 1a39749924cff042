// The parts that torch asks of any accelerator. Each is registered once, when the bridge is installed.
#pragma once

namespace vgpu {

void install_guard();
void install_hooks();
void install_allocator();
void install_scratch_allocator();
void install_host_allocator();

}  // namespace vgpu
