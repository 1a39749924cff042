// The types of Thrust's that torch's headers use in CUDA code.
#pragma once

#include <complex>
#include <tuple>
#include <utility>

namespace thrust {

template <class T>
struct complex : std::complex<T> {
  using std::complex<T>::complex;
  complex(const std::complex<T>& other) : std::complex<T>(other) {}
};

#define VGPU_FROM_STD(name)                                        \
  template <class... Numbers>                                      \
  auto name(const Numbers&... numbers) {                           \
    const auto result = std::name(numbers...);                     \
    return complex<typename decltype(result)::value_type>(result); \
  }
VGPU_FROM_STD(acos)
VGPU_FROM_STD(acosh)
VGPU_FROM_STD(asin)
VGPU_FROM_STD(asinh)
VGPU_FROM_STD(atan)
VGPU_FROM_STD(atanh)
VGPU_FROM_STD(conj)
VGPU_FROM_STD(cos)
VGPU_FROM_STD(cosh)
VGPU_FROM_STD(exp)
VGPU_FROM_STD(log)
VGPU_FROM_STD(log10)
VGPU_FROM_STD(polar)
VGPU_FROM_STD(pow)
VGPU_FROM_STD(sin)
VGPU_FROM_STD(sinh)
VGPU_FROM_STD(sqrt)
VGPU_FROM_STD(tan)
VGPU_FROM_STD(tanh)
#undef VGPU_FROM_STD

using std::abs, std::arg, std::norm;
using std::get, std::make_pair, std::make_tuple, std::pair, std::tie, std::tuple;

}  // namespace thrust
