// The built-in vector types, with the alignments that the programming guide lists.
#pragma once

#include "abi.h"

#define VGPU_VECTORS_BUT_3(name, T)                                             \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define VGPU_VECTORS(name, T)    \
  struct name##3 { T x, y, z; }; \
  VGPU_VECTORS_BUT_3(name, T)

VGPU_VECTORS(char, signed char)
VGPU_VECTORS(uchar, unsigned char)
VGPU_VECTORS(short, short)
VGPU_VECTORS(ushort, unsigned short)
VGPU_VECTORS(int, int)
VGPU_VECTORS_BUT_3(uint, unsigned)
VGPU_VECTORS(long, long)
VGPU_VECTORS(ulong, unsigned long)
VGPU_VECTORS(longlong, long long)
VGPU_VECTORS(ulonglong, unsigned long long)
VGPU_VECTORS(float, float)
VGPU_VECTORS(double, double)

#undef VGPU_VECTORS
#undef VGPU_VECTORS_BUT_3
