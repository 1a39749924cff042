// A 16-bit float and its pair. cuda_fp16.h and cuda_bf16.h each include this, with these macros:
//   VGPU_ONE, VGPU_TWO, VGPU_RAW, VGPU_RAW2    the types
//   VGPU_FORMAT                 its NarrowFormat
//   VGPU_NAMED(before, after)   an intrinsic's name, around "half" or "bfloat16"
//   VGPU_HAS_CONVERSIONS, VGPU_HAS_OPERATORS, VGPU_HAS_PAIR_OPERATORS    torch's default flags turn these off

struct alignas(2) VGPU_RAW {
  unsigned short x;
};
struct alignas(4) VGPU_RAW2 {
  unsigned short x, y;
};

struct alignas(2) VGPU_ONE {
  unsigned short __x;

  VGPU_ONE() = default;
  constexpr VGPU_ONE(const VGPU_RAW& raw) : __x(raw.x) {}
  operator VGPU_RAW() const { return {__x}; }
  operator VGPU_RAW() const volatile { return {__x}; }
  VGPU_ONE& operator=(const VGPU_RAW& raw) { return __x = raw.x, *this; }
  volatile VGPU_ONE& operator=(const VGPU_RAW& raw) volatile { return __x = raw.x, *this; }
#ifdef VGPU_HAS_CONVERSIONS
  VGPU_ONE(float value) : __x(VGPU_FORMAT::encode(value)) {}
  VGPU_ONE(double value) : __x(VGPU_FORMAT::encode(value)) {}
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  VGPU_ONE(Integer value) : VGPU_ONE(double(value)) {}
  operator float() const { return VGPU_FORMAT::decode(__x); }
  VGPU_ONE& operator=(float value) { return __x = VGPU_FORMAT::encode(value), *this; }
  VGPU_ONE& operator=(double value) { return __x = VGPU_FORMAT::encode(value), *this; }
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  VGPU_ONE& operator=(Integer value) {
    return *this = double(value);
  }
#endif
};

struct alignas(4) VGPU_TWO {
  VGPU_ONE x, y;

  VGPU_TWO() = default;
  constexpr VGPU_TWO(const VGPU_ONE& x, const VGPU_ONE& y) : x(x), y(y) {}
  constexpr VGPU_TWO(const VGPU_RAW2& raw) : x(VGPU_RAW{raw.x}), y(VGPU_RAW{raw.y}) {}
  operator VGPU_RAW2() const { return {x.__x, y.__x}; }
};

#define VGPU_WIDE(value) VGPU_FORMAT::decode((value).__x)
#define VGPU_NARROW(...) VGPU_ONE(VGPU_RAW{(unsigned short)VGPU_FORMAT::encode(__VA_ARGS__)})

inline VGPU_ONE VGPU_NAMED(__float2, )(float value) { return VGPU_NARROW(value); }
inline VGPU_ONE VGPU_NAMED(__double2, )(double value) { return VGPU_NARROW(value); }
inline float VGPU_NAMED(__, 2float)(VGPU_ONE value) { return VGPU_WIDE(value); }
inline VGPU_TWO VGPU_NAMED(make_, 2)(VGPU_ONE x, VGPU_ONE y) { return {x, y}; }
inline VGPU_TWO VGPU_NAMED(__halves2, 2)(VGPU_ONE x, VGPU_ONE y) { return {x, y}; }
inline VGPU_TWO VGPU_NAMED(__floats2, 2_rn)(float x, float y) { return {VGPU_NARROW(x), VGPU_NARROW(y)}; }
inline VGPU_TWO VGPU_NAMED(__float2, 2_rn)(float value) { return {VGPU_NARROW(value), VGPU_NARROW(value)}; }
inline VGPU_TWO VGPU_NAMED(__float22, 2_rn)(float2 pair) { return {VGPU_NARROW(pair.x), VGPU_NARROW(pair.y)}; }
inline float2 VGPU_NAMED(__, 22float2)(VGPU_TWO pair) { return {VGPU_WIDE(pair.x), VGPU_WIDE(pair.y)}; }
inline float __low2float(VGPU_TWO pair) { return VGPU_WIDE(pair.x); }
inline float __high2float(VGPU_TWO pair) { return VGPU_WIDE(pair.y); }
inline VGPU_ONE VGPU_NAMED(__low2, )(VGPU_TWO pair) { return pair.x; }
inline VGPU_ONE VGPU_NAMED(__high2, )(VGPU_TWO pair) { return pair.y; }
inline VGPU_TWO VGPU_NAMED(__low2, 2)(VGPU_TWO pair) { return {pair.x, pair.x}; }
inline VGPU_TWO VGPU_NAMED(__high2, 2)(VGPU_TWO pair) { return {pair.y, pair.y}; }
inline VGPU_TWO VGPU_NAMED(__lows2, 2)(VGPU_TWO a, VGPU_TWO b) { return {a.x, b.x}; }
inline VGPU_TWO VGPU_NAMED(__highs2, 2)(VGPU_TWO a, VGPU_TWO b) { return {a.y, b.y}; }
inline VGPU_TWO __lowhigh2highlow(VGPU_TWO pair) { return {pair.y, pair.x}; }
inline short VGPU_NAMED(__, _as_short)(VGPU_ONE value) { return value.__x; }
inline unsigned short VGPU_NAMED(__, _as_ushort)(VGPU_ONE value) { return value.__x; }
inline VGPU_ONE VGPU_NAMED(__short_as_, )(short bits) { return VGPU_RAW{(unsigned short)bits}; }
inline VGPU_ONE VGPU_NAMED(__ushort_as_, )(unsigned short bits) { return VGPU_RAW{bits}; }

#define VGPU_FROM(mode, name, T) \
  inline VGPU_ONE VGPU_NAMED(__##name##2, _##mode)(T value) { return VGPU_NARROW(value, vgpu::Rounding::mode); }
#define VGPU_BOTH_WAYS(mode, name, T)                                   \
  VGPU_FROM(mode, name, T)                                              \
  inline T VGPU_NAMED(__, 2##name##_##mode)(VGPU_ONE value) {           \
    return vgpu::to_integer<T, vgpu::Rounding::mode>(VGPU_WIDE(value)); \
  }
VGPU_FOR_ROUNDINGS(VGPU_FROM, float, float)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, short, short)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, ushort, unsigned short)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, int, int)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, uint, unsigned)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, ll, long long)
VGPU_FOR_ROUNDINGS(VGPU_BOTH_WAYS, ull, unsigned long long)
#undef VGPU_BOTH_WAYS
#undef VGPU_FROM

// Each result is computed in double, and rounded once.
#define VGPU_UNARY(name, pair_name, result) \
  inline VGPU_ONE name(VGPU_ONE x) {        \
    const double a = VGPU_WIDE(x);          \
    return VGPU_NARROW(result);             \
  }                                         \
  inline VGPU_TWO pair_name(VGPU_TWO x) { return {name(x.x), name(x.y)}; }
#define VGPU_BINARY(name, pair_name, result)         \
  inline VGPU_ONE name(VGPU_ONE x, VGPU_ONE y) {     \
    const double a = VGPU_WIDE(x), b = VGPU_WIDE(y); \
    return VGPU_NARROW(result);                      \
  }                                                  \
  inline VGPU_TWO pair_name(VGPU_TWO x, VGPU_TWO y) { return {name(x.x, y.x), name(x.y, y.y)}; }
#define VGPU_FUSED(suffix, result)                                         \
  inline VGPU_ONE __hfma##suffix(VGPU_ONE x, VGPU_ONE y, VGPU_ONE z) {     \
    const double a = double(VGPU_WIDE(x)) * VGPU_WIDE(y) + VGPU_WIDE(z);   \
    return VGPU_NARROW(result);                                            \
  }                                                                        \
  inline VGPU_TWO __hfma2##suffix(VGPU_TWO x, VGPU_TWO y, VGPU_TWO z) {    \
    return {__hfma##suffix(x.x, y.x, z.x), __hfma##suffix(x.y, y.y, z.y)}; \
  }
#define VGPU_ARITHMETIC(name, sign)                      \
  VGPU_BINARY(__h##name, __h##name##2, a sign b)         \
  VGPU_BINARY(__h##name##_rn, __h##name##2_rn, a sign b) \
  VGPU_BINARY(__h##name##_sat, __h##name##2_sat, std::fmin(std::fmax(a sign b, 0), 1))
#define VGPU_COMPARISON(name, result)                                                                      \
  inline bool __h##name(VGPU_ONE x, VGPU_ONE y) {                                                          \
    const float a = VGPU_WIDE(x), b = VGPU_WIDE(y);                                                        \
    return result;                                                                                         \
  }                                                                                                        \
  inline VGPU_TWO __h##name##2(VGPU_TWO x, VGPU_TWO y) {                                                   \
    return {VGPU_NARROW(__h##name(x.x, y.x)), VGPU_NARROW(__h##name(x.y, y.y))};                           \
  }                                                                                                        \
  inline bool __hb##name##2(VGPU_TWO x, VGPU_TWO y) { return __h##name(x.x, y.x) && __h##name(x.y, y.y); } \
  inline unsigned __h##name##2_mask(VGPU_TWO x, VGPU_TWO y) {                                              \
    return __h##name(x.x, y.x) * 0xffffu | __h##name(x.y, y.y) * 0xffff0000u;                              \
  }

VGPU_ARITHMETIC(add, +)
VGPU_ARITHMETIC(sub, -)
VGPU_ARITHMETIC(mul, *)
VGPU_BINARY(__hdiv, __h2div, a / b)
VGPU_BINARY(__hmax, __hmax2, std::fmax(a, b))
VGPU_BINARY(__hmin, __hmin2, std::fmin(a, b))
VGPU_BINARY(__hmax_nan, __hmax2_nan, a > b || a != a ? a : b)
VGPU_BINARY(__hmin_nan, __hmin2_nan, a < b || a != a ? a : b)
VGPU_FUSED(, a)
VGPU_FUSED(_sat, std::fmin(std::fmax(a, 0), 1))
VGPU_FUSED(_relu, a < 0 ? 0 : a)
VGPU_UNARY(__hneg, __hneg2, -a)
VGPU_UNARY(__habs, __habs2, std::fabs(a))
VGPU_UNARY(hsqrt, h2sqrt, std::sqrt(a))
VGPU_UNARY(hrsqrt, h2rsqrt, 1 / std::sqrt(a))
VGPU_UNARY(hrcp, h2rcp, 1 / a)
VGPU_UNARY(hexp, h2exp, std::exp(a))
VGPU_UNARY(hexp2, h2exp2, std::exp2(a))
VGPU_UNARY(hexp10, h2exp10, std::pow(10, a))
VGPU_UNARY(hlog, h2log, std::log(a))
VGPU_UNARY(hlog2, h2log2, std::log2(a))
VGPU_UNARY(hlog10, h2log10, std::log10(a))
VGPU_UNARY(hsin, h2sin, std::sin(a))
VGPU_UNARY(hcos, h2cos, std::cos(a))
VGPU_UNARY(htanh, h2tanh, std::tanh(a))
VGPU_UNARY(htanh_approx, h2tanh_approx, std::tanh(a))
VGPU_UNARY(hceil, h2ceil, std::ceil(a))
VGPU_UNARY(hfloor, h2floor, std::floor(a))
VGPU_UNARY(htrunc, h2trunc, std::trunc(a))
VGPU_UNARY(hrint, h2rint, std::nearbyint(a))
VGPU_COMPARISON(eq, a == b)
VGPU_COMPARISON(ne, a<b || a> b)
VGPU_COMPARISON(lt, a < b)
VGPU_COMPARISON(le, a <= b)
VGPU_COMPARISON(gt, a > b)
VGPU_COMPARISON(ge, a >= b)
VGPU_COMPARISON(equ, !(a < b || a > b))
VGPU_COMPARISON(neu, a != b)
VGPU_COMPARISON(ltu, !(a >= b))
VGPU_COMPARISON(leu, !(a > b))
VGPU_COMPARISON(gtu, !(a <= b))
VGPU_COMPARISON(geu, !(a < b))
#undef VGPU_COMPARISON
#undef VGPU_ARITHMETIC
#undef VGPU_FUSED
#undef VGPU_BINARY
#undef VGPU_UNARY

inline bool __hisnan(VGPU_ONE x) { return std::isnan(VGPU_WIDE(x)); }
inline VGPU_TWO __hisnan2(VGPU_TWO x) { return {VGPU_NARROW(__hisnan(x.x)), VGPU_NARROW(__hisnan(x.y))}; }
inline int __hisinf(VGPU_ONE x) { return std::isinf(VGPU_WIDE(x)) ? (VGPU_WIDE(x) < 0 ? -1 : 1) : 0; }

#define VGPU_OPERATOR(T, sign, name)                                    \
  inline T operator sign(const T& x, const T& y) { return name(x, y); } \
  inline T& operator sign## = (T & x, const T& y) { return x = name(x, y); }
#define VGPU_RELATION(T, sign, name) \
  inline bool operator sign(const T& x, const T& y) { return name(x, y); }

#ifdef VGPU_HAS_OPERATORS
VGPU_OPERATOR(VGPU_ONE, +, __hadd)
VGPU_OPERATOR(VGPU_ONE, -, __hsub)
VGPU_OPERATOR(VGPU_ONE, *, __hmul)
VGPU_OPERATOR(VGPU_ONE, /, __hdiv)
VGPU_RELATION(VGPU_ONE, ==, __heq)
VGPU_RELATION(VGPU_ONE, !=, __hneu)
VGPU_RELATION(VGPU_ONE, <, __hlt)
VGPU_RELATION(VGPU_ONE, <=, __hle)
VGPU_RELATION(VGPU_ONE, >, __hgt)
VGPU_RELATION(VGPU_ONE, >=, __hge)
inline VGPU_ONE operator+(const VGPU_ONE& x) { return x; }
inline VGPU_ONE operator-(const VGPU_ONE& x) { return __hneg(x); }
inline VGPU_ONE& operator++(VGPU_ONE& x) { return x += VGPU_NARROW(1); }
inline VGPU_ONE& operator--(VGPU_ONE& x) { return x -= VGPU_NARROW(1); }
#endif

#ifdef VGPU_HAS_PAIR_OPERATORS
VGPU_OPERATOR(VGPU_TWO, +, __hadd2)
VGPU_OPERATOR(VGPU_TWO, -, __hsub2)
VGPU_OPERATOR(VGPU_TWO, *, __hmul2)
VGPU_OPERATOR(VGPU_TWO, /, __h2div)
VGPU_RELATION(VGPU_TWO, ==, __hbeq2)
VGPU_RELATION(VGPU_TWO, !=, __hbneu2)
VGPU_RELATION(VGPU_TWO, <, __hblt2)
VGPU_RELATION(VGPU_TWO, <=, __hble2)
VGPU_RELATION(VGPU_TWO, >, __hbgt2)
VGPU_RELATION(VGPU_TWO, >=, __hbge2)
inline VGPU_TWO operator+(const VGPU_TWO& x) { return x; }
inline VGPU_TWO operator-(const VGPU_TWO& x) { return __hneg2(x); }
#endif

#ifdef __CUDACC__
VGPU_SHUFFLES(VGPU_ONE)
VGPU_SHUFFLES(VGPU_TWO)
inline VGPU_ONE atomicAdd(VGPU_ONE* address, VGPU_ONE value) {
  return vgpu::atomic(address, [value](VGPU_ONE old) { return __hadd(old, value); });
}
inline VGPU_TWO atomicAdd(VGPU_TWO* address, VGPU_TWO value) {
  return vgpu::atomic(address, [value](VGPU_TWO old) { return __hadd2(old, value); });
}
#endif

#undef VGPU_RELATION
#undef VGPU_OPERATOR
#undef VGPU_NARROW
#undef VGPU_WIDE
#undef VGPU_HAS_PAIR_OPERATORS
#undef VGPU_HAS_OPERATORS
#undef VGPU_HAS_CONVERSIONS
#undef VGPU_NAMED
#undef VGPU_FORMAT
#undef VGPU_RAW2
#undef VGPU_RAW
#undef VGPU_TWO
#undef VGPU_ONE
