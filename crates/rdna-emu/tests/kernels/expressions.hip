// Evaluates C++ expressions on each thread's three 64-bit inputs. The test lists the expressions
// in RESULTS, and gives what each should yield in Rust.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long;
using i64 = long;
using f16 = _Float16;
using f16x2 = f16 __attribute__((ext_vector_type(2)));
using u16x2 = u16 __attribute__((ext_vector_type(2)));
using i16x2 = i16 __attribute__((ext_vector_type(2)));

#define DEVICE __attribute__((device, always_inline)) inline

// NaNs compare as one value, whatever their payload.
DEVICE u64 bits(float value) { return value != value ? 1ul << 40 : __builtin_bit_cast(u32, value); }
DEVICE u64 bits(f16 value) { return bits(float(value)); }
DEVICE u64 bits(f16x2 pair) { return bits(pair.x) * 3 + bits(pair.y); }
DEVICE u64 bits(u16x2 pair) { return __builtin_bit_cast(u32, pair); }
DEVICE u64 bits(i16x2 pair) { return __builtin_bit_cast(u32, pair); }
template <class Integer>
DEVICE u64 bits(Integer value) {
  return u64(value);
}

template <class To>
DEVICE To as(u32 word) {
  return __builtin_bit_cast(To, word);
}

DEVICE void evaluate(const u64* __restrict in, u64* __restrict out) {
  const u64 A = in[0], B = in[1], C = in[2];
  const u32 a = A, b = B, c = C;
  const float x = as<float>(a), y = as<float>(b), z = as<float>(c);
  const f16x2 p = as<f16x2>(a), q = as<f16x2>(b), r = as<f16x2>(c);
#define RESULT(...) *out++ = bits(__VA_ARGS__);
  RESULTS
}

// One row per thread, so the vector ALU does the work.
extern "C" __attribute__((global)) void vector(const u64* in, u64* out, u32 results) {
  const u32 row = __builtin_amdgcn_workgroup_id_x() * 32 + __builtin_amdgcn_workitem_id_x();
  evaluate(in + 3 * row, out + results * row);
}

// One row per workgroup, so the scalar ALU does what it can.
extern "C" __attribute__((global)) void scalar(const u64* in, u64* out, u32 results) {
  const u32 row = __builtin_amdgcn_workgroup_id_x();
  evaluate(in + 3 * row, out + results * row);
}
