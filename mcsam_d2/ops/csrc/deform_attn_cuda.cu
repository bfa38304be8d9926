// Deformable attention on NVIDIA GPUs. Values are float32, float16 or bfloat16; all arithmetic is float32.
//
// An item is one head of one query. A thread owns a pack of an item's channels, which it moves in one wide load, so
// each position and weight is read once for a pack, and at the same address as the item's other threads.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "deform_attn.h"

namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T at[kWidth];
};

// By name, since a build may switch the implicit conversions off.
__device__ inline float widen(float x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, __half& to) { to = __float2half(x); }
__device__ inline void narrow(float x, __nv_bfloat16& to) { to = __float2bfloat16(x); }

template <typename T, int kWidth>
__device__ inline Pack<float, kWidth> load(const void* array, int64_t index) {
  const Pack<T, kWidth> stored = *reinterpret_cast<const Pack<T, kWidth>*>(static_cast<const T*>(array) + index);
  Pack<float, kWidth> wide;
#pragma unroll
  for (int c = 0; c < kWidth; ++c) wide.at[c] = widen(stored.at[c]);
  return wide;
}

template <int kWidth>
__device__ inline void add_scaled(float* to, float scale, const Pack<float, kWidth>& x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (kWidth == 4) {
    atomicAdd(reinterpret_cast<float4*>(to),
              make_float4(scale * x.at[0], scale * x.at[1], scale * x.at[2], scale * x.at[3]));
  } else
#endif
  {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) atomicAdd(to + c, scale * x.at[c]);
  }
}

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

// Index in `value` of the item's first channel at pixel 0.
__device__ inline int64_t item_origin(const Problem& p, int64_t item) {
  return (item / (p.queries * p.heads) * p.pixels * p.heads + item % p.heads) * p.channels;
}

// Distance in `value` from the item's origin to corner k, or -1 if the corner is outside the map.
__device__ inline int64_t corner_offset(const Problem& p, const Level& level, const Cell<float>& cell, int k) {
  const int32_t x = cell.x + k % 2, y = cell.y + k / 2;
  if (x < 0 || x >= level.width || y < 0 || y >= level.height) return -1;
  return (level.start + y * level.width + x) * (p.heads * p.channels);
}

__device__ inline Cell<float> locate_sample(const Problem& p, int64_t sample, const Level& level) {
  const float* uv = static_cast<const float*>(p.locations) + 2 * sample;
  return locate(uv[0], uv[1], level);
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Problem p, const int packs) {
  const int64_t item = thread_index() / packs, channel = thread_index() % packs * kWidth;
  if (item >= p.batch * p.queries * p.heads) return;
  const int64_t origin = item_origin(p, item) + channel;

  float sum[kWidth] = {};
  int64_t sample = item * p.levels * p.points;
  for (int l = 0; l < p.levels; ++l) {
    const Level level = p.level[l];
    for (int point = 0; point < p.points; ++point, ++sample) {
      const Cell<float> cell = locate_sample(p, sample, level);
      const float weight = static_cast<const float*>(p.weights)[sample];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int64_t offset = corner_offset(p, level, cell, k);
        if (offset < 0) continue;
        const Pack<float, kWidth> pixel = load<T, kWidth>(p.value, origin + offset);
        const float scale = weight * corner_weight(cell, k);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) sum[c] += scale * pixel.at[c];
      }
    }
  }
  Pack<T, kWidth> result;
#pragma unroll
  for (int c = 0; c < kWidth; ++c) narrow(sum[c], result.at[c]);
  *reinterpret_cast<Pack<T, kWidth>*>(static_cast<T*>(p.output) + item * p.channels + channel) = result;
}

// `lanes` is a power of two up to a warp, so an item never straddles warps. Every lane ends with the sum.
__device__ inline float sum_over_lanes(float x, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(0xffffffffu, x, distance);
  return x;
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) backward_kernel(const Problem p, const int lanes) {
  // Threads past the end may not return, since the shuffles name the whole warp. They follow item 0 and write nothing.
  const bool active = thread_index() / lanes < p.batch * p.queries * p.heads;
  const int64_t item = active ? thread_index() / lanes : 0;
  const int lane = threadIdx.x % lanes;
  const int64_t origin = item_origin(p, item);

  int64_t sample = item * p.levels * p.points;
  for (int l = 0; l < p.levels; ++l) {
    const Level level = p.level[l];
    for (int point = 0; point < p.points; ++point, ++sample) {
      const Cell<float> cell = locate_sample(p, sample, level);
      const float weight = static_cast<const float*>(p.weights)[sample];
      float dot[4] = {};
      for (int channel = lane * kWidth; active && channel < p.channels; channel += lanes * kWidth) {
        const Pack<float, kWidth> grad = load<T, kWidth>(p.grad_output, item * p.channels + channel);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int64_t offset = corner_offset(p, level, cell, k);
          if (offset < 0) continue;
          const int64_t index = origin + offset + channel;
          const Pack<float, kWidth> pixel = load<T, kWidth>(p.value, index);
#pragma unroll
          for (int c = 0; c < kWidth; ++c) dot[k] += pixel.at[c] * grad.at[c];
          add_scaled(static_cast<float*>(p.grad_value) + index, weight * corner_weight(cell, k), grad);
        }
      }
      // The gradient is linear in the dots, so each lane's share can be taken first and summed after.
      const SampleGradient<float> share = sample_gradient(cell, dot, weight, level);
      const float grad_u = sum_over_lanes(share.u, lanes), grad_v = sum_over_lanes(share.v, lanes);
      const float grad_weight = sum_over_lanes(share.weight, lanes);
      if (active && lane == 0) {
        static_cast<float*>(p.grad_locations)[2 * sample] = grad_u;
        static_cast<float*>(p.grad_locations)[2 * sample + 1] = grad_v;
        static_cast<float*>(p.grad_weights)[sample] = grad_weight;
      }
    }
  }
}

const char* start(void (*kernel)(Problem, int), const Problem& p, const Launch& launch, int threads_per_item) {
  const int64_t blocks = (p.batch * p.queries * p.heads * threads_per_item + kThreads - 1) / kThreads;
  if (blocks > INT32_MAX) return "the input is too large for one launch";
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(launch.handle);
  // This library has its own copy of the CUDA runtime, and the calling thread may have no context yet.
  cudaError_t status = cudaSetDevice(launch.index);
  if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, p, threads_per_item);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// A contiguous view can start anywhere in its storage.
bool aligned(const void* array, size_t bytes) { return reinterpret_cast<uintptr_t>(array) % bytes == 0; }

template <typename T>
const char* forward(const Problem& p, const Launch& launch) {
  constexpr int kWide = 16 / sizeof(T);
  if (p.channels % kWide == 0 && aligned(p.value, 16) && aligned(p.output, 16))
    return start(forward_kernel<T, kWide>, p, launch, int(p.channels / kWide));
  return start(forward_kernel<T, 1>, p, launch, int(p.channels));
}

int lanes_for(int64_t packs) {
  int lanes = 1;
  while (lanes < packs && lanes < kWarp) lanes *= 2;
  return lanes;
}

// Packs of four whatever the type, since the float32 atomics set the pace.
template <typename T>
const char* backward(const Problem& p, const Launch& launch) {
  if (p.channels % 4 == 0 && aligned(p.value, 4 * sizeof(T)) && aligned(p.grad_output, 4 * sizeof(T)) &&
      aligned(p.grad_value, 16))
    return start(backward_kernel<T, 4>, p, launch, lanes_for(p.channels / 4));
  return start(backward_kernel<T, 1>, p, launch, lanes_for(p.channels));
}

}  // namespace

const char* deform_attn_forward(const Problem* p, const Launch* launch) {
  switch (p->dtype) {
    case kFloat32: return forward<float>(*p, *launch);
    case kFloat16: return forward<__half>(*p, *launch);
    case kBFloat16: return forward<__nv_bfloat16>(*p, *launch);
    default: return "unsupported dtype";
  }
}

const char* deform_attn_backward(const Problem* p, const Launch* launch) {
  switch (p->dtype) {
    case kFloat32: return backward<float>(*p, *launch);
    case kFloat16: return backward<__half>(*p, *launch);
    case kBFloat16: return backward<__nv_bfloat16>(*p, *launch);
    default: return "unsupported dtype";
  }
}
