// Compiles one family of kernels once for each precision. Inside a family, `T` is the type of activations, and
// `KERNEL(name, threads)` opens a kernel, whose symbol gets the variant's suffix.
//
// A family that mentions the constant ALIGNED is compiled a second time with it false, for rows whose channels do
// not fill whole vectors. A family that says "HALF_PRECISION only" is not compiled for f32.
//
// build.rs has declared the constants of `launch/sizes.rs` before this file, and those of the family's own `sizes.rs`.

#include "common.cuh"
#include "tensor_cores.cuh"
#include "tiles.cuh"

#define JOIN_(name, suffix) name##_##suffix
#define JOIN(name, suffix) JOIN_(name, suffix)
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) JOIN(name, VARIANT)

// The engine refuses bf16 on a GPU before sm_80, so code that only such GPUs run can leave it out. PTX runs on all
// later GPUs too. build.rs sets PTX_ARCHITECTURE to the architecture whose PTX is kept.
#define WITH_BF16 (__CUDA_ARCH__ >= 800 || __CUDA_ARCH__ == 10 * PTX_ARCHITECTURE)

#define ALIGNED true

#ifndef WITHOUT_F32
#define VARIANT f32
namespace VARIANT {
using T = float;
#include FAMILY
}  // namespace VARIANT
#undef VARIANT
#endif

#define VARIANT f16
namespace VARIANT {
using T = __half;
#include FAMILY
}  // namespace VARIANT
#undef VARIANT

#if WITH_BF16
#define VARIANT bf16
namespace VARIANT {
using T = __nv_bfloat16;
#include FAMILY
}  // namespace VARIANT
#undef VARIANT
#endif

#ifdef WITH_UNALIGNED
#undef ALIGNED
#define ALIGNED false

#define VARIANT f32_unaligned
namespace VARIANT {
using T = float;
#include FAMILY
}  // namespace VARIANT
#undef VARIANT

#define VARIANT f16_unaligned
namespace VARIANT {
using T = __half;
#include FAMILY
}  // namespace VARIANT
#undef VARIANT

#if WITH_BF16
#define VARIANT bf16_unaligned
namespace VARIANT {
using T = __nv_bfloat16;
#include FAMILY
}  // namespace VARIANT
#endif
#endif
