// What differs between a processor and a GPU. NVRTC compiles these headers too, so they use no library.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// An operator runs once for each item. On a GPU, several lanes may share one item's loop.
struct Thread {
  int item, lane, lanes;
};

#ifdef __CUDACC_RTC__
template <class T> T fetch_add(T* value, T term) { return atomicAdd(value, term); }
inline int fetch_or(int* value, int bits) { return atomicOr(value, bits); }
inline int exchange(int* value, int next) { return atomicExch(value, next); }
inline float minus_infinity() { return __int_as_float(0xff800000); }
#else
template <class T> T fetch_add(T* value, T term) { return (*value += term) - term; }
inline int exchange(int* value, int next) { return std::exchange(*value, next); }
inline int fetch_or(int* value, int bits) { return exchange(value, *value | bits); }
inline float minus_infinity() { return -INFINITY; }
#endif

template <class T> T least(T a, T b) { return b < a ? b : a; }
template <class T> T most(T a, T b) { return a < b ? b : a; }

// SplitMix64's step and finaliser.
inline u64 scramble(u64 x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
