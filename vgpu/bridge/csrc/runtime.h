// The parts that torch asks of any accelerator. Each is registered once, when the bridge is installed.
#pragma once

#include <ATen/core/Generator.h>

namespace vgpu {

void install_guard();
void install_hooks();
void install_allocator();
void install_scratch_allocator();

c10::Allocator* install_pinned_allocator();
bool is_pinned(const void* address);

at::Generator new_generator(c10::DeviceIndex index);
// Python makes the default generators, so that it has them as objects.
void set_default_generator(c10::GeneratorImpl* generator);
const at::Generator& default_generator(c10::DeviceIndex index);
// The CPU generator that does the work of a device's generator.
const at::Generator& engine_of(const at::Generator& generator);

}  // namespace vgpu
