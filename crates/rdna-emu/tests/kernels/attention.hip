// A small WMMA attention kernel with the instruction mix of a real one: f16, head size 64, 64
// queries a workgroup, K and V double-buffered through LDS. Lengths are multiples of the tiles.

#define DEVICE __attribute__((device, always_inline)) inline

#ifdef __GFX12__
constexpr bool kGfx12 = true;
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#else
constexpr bool kGfx12 = false;
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#endif

constexpr int kHead = 64, kKeys = 32, kThreads = 128, kSteps = kHead / 16;
constexpr int kElements = kGfx12 ? 8 : 16;

using Half8 = _Float16 __attribute__((ext_vector_type(8)));
using Fragment = _Float16 __attribute__((ext_vector_type(kElements), aligned(16)));
using Accumulator = float __attribute__((ext_vector_type(8)));

struct Stage {
  _Float16 k[kKeys][kHead + 8];
  _Float16 v_transposed[kHead][kKeys + 8];
};

DEVICE float other_half_wave(float value) {
  const int bits = __builtin_bit_cast(int, value);
  return __builtin_bit_cast(
      float, __builtin_amdgcn_permlanex16(0, bits, 0x76543210, 0xfedcba98, true, false));
}

DEVICE Fragment load_fragment(const _Float16* row, int half) {
  return *reinterpret_cast<const Fragment*>(row + (kGfx12 ? 8 * half : 0));
}

DEVICE Fragment to_fragment(Accumulator weights, int half) {
  Fragment fragment;
  for (int e = 0; e < 8; ++e) {
    if constexpr (kGfx12) {
      fragment[e] = weights[e];
    } else {
      const float other = other_half_wave(weights[e]);
      fragment[2 * e] = half ? other : weights[e];
      fragment[2 * e + 1] = half ? weights[e] : other;
    }
  }
  return fragment;
}

DEVICE void stage_tile(Stage& stage, const _Float16* k, const _Float16* v, int thread) {
  for (int chunk = thread; chunk < kKeys * kHead / 8; chunk += kThreads) {
    const int key = chunk / 8, column = chunk % 8 * 8;
    *reinterpret_cast<Half8*>(&stage.k[key][column]) = reinterpret_cast<const Half8*>(k)[chunk];
    const Half8 values = reinterpret_cast<const Half8*>(v)[chunk];
    for (int e = 0; e < 8; ++e) stage.v_transposed[column + e][key] = values[e];
  }
}

extern "C" __attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads))) void attention(
    const _Float16* q, const _Float16* k, const _Float16* v, float* out, int keys) {
  __attribute__((shared, aligned(16))) Stage stages[2];
  const int thread = __builtin_amdgcn_workitem_id_x(), column = thread % 16, half = thread / 16 % 2;
  const int query = __builtin_amdgcn_workgroup_id_x() * 64 + thread / 32 * 16 + column;

  Fragment queries[kSteps];
#pragma unroll
  for (int d = 0; d < kSteps; ++d) queries[d] = load_fragment(q + query * kHead + 16 * d, half);
  Accumulator output[kSteps] = {};
  float maximum = -__builtin_inff(), sum = 0;

  for (int first = 0; first < keys; first += kKeys) {
    Stage& stage = stages[first / kKeys % 2];
    stage_tile(stage, k + first * kHead, v + first * kHead, thread);
    // This stage is complete, and everyone has finished reading the other.
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");

#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      Accumulator scores = {};
#pragma unroll
      for (int d = 0; d < kSteps; ++d) {
        scores = WMMA(load_fragment(&stage.k[key + column][16 * d], half), queries[d], scores);
      }
      float next = maximum;
      for (int e = 0; e < 8; ++e) next = __builtin_fmaxf(next, scores[e]);
      next = __builtin_fmaxf(next, other_half_wave(next));
      const float rescale = __builtin_amdgcn_exp2f(maximum - next);
      maximum = next;
      sum *= rescale;
      for (int e = 0; e < 8; ++e) sum += scores[e] = __builtin_amdgcn_exp2f(scores[e] - next);
      const Fragment weights = to_fragment(scores, half);
#pragma unroll
      for (int d = 0; d < kSteps; ++d) {
        const Fragment values = load_fragment(&stage.v_transposed[16 * d + column][key], half);
        output[d] = WMMA(values, weights, output[d] * rescale);
      }
    }
  }

  sum += other_half_wave(sum);
#pragma unroll
  for (int d = 0; d < kSteps; ++d) {
    for (int e = 0; e < 8; ++e) {
      out[query * kHead + 16 * d + (kGfx12 ? 8 * half + e : 2 * e + half)] = output[d][e] / sum;
    }
  }
}
