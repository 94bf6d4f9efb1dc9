// What the kernels share: wide loads of channels-last data, sums across a block, and activation functions.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#define INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr unsigned WHOLE_WARP = 0xffffffffu;

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Every kernel starts with this. From Hopper on, a kernel is launched while the one before it is still ending.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Activation functions

INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float silu_slope(float x) {
    float s = sigmoid(x);
    return s * (1.f + x * (1.f - s));
}

// ---- Vectors of neighbouring channels

// V values as f32, in registers.
template <int V>
struct Vec {
    float at[V];
    INLINE float& operator[](int i) { return at[i]; }
    INLINE float operator[](int i) const { return at[i]; }
    INLINE void operator+=(const Vec& other) {
        EACH(i, V) at[i] += other[i];
    }
    INLINE void add(float scale, const Vec& other) {
        EACH(i, V) at[i] += scale * other[i];
    }
    INLINE void add(const Vec& a, const Vec& b) {
        EACH(i, V) at[i] += a[i] * b[i];
    }
};

// V values as they lie in memory. Fetching several before widening any keeps their loads in flight together.
template <class T, int V>
struct Packed {
    static constexpr int WORDS = V * sizeof(T) / 4;
    unsigned word[WORDS];

    INLINE Vec<V> widen() const {
        Vec<V> out;
        EACH(i, WORDS) {
            if constexpr (std::is_same_v<T, float>) {
                out[i] = __uint_as_float(word[i]);
            } else if constexpr (std::is_same_v<T, __half>) {
                out[2 * i] = __half2float(__ushort_as_half(word[i] & 0xffff));
                out[2 * i + 1] = __half2float(__ushort_as_half(word[i] >> 16));
            } else {
                out[2 * i] = __uint_as_float(word[i] << 16);
                out[2 * i + 1] = __uint_as_float(word[i] & 0xffff0000);
            }
        }
        return out;
    }

    static INLINE Packed narrow(const Vec<V>& values) {
        Packed out;
        EACH(i, WORDS) {
            if constexpr (std::is_same_v<T, float>) {
                out.word[i] = __float_as_uint(values[i]);
            } else if constexpr (std::is_same_v<T, __half>) {
                __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
                out.word[i] = reinterpret_cast<unsigned&>(pair);
            } else {
                __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
                out.word[i] = reinterpret_cast<unsigned&>(pair);
            }
        }
        return out;
    }

    // From an address aligned to the vector, or to 16 bytes if that is less.
    static INLINE Packed read(const T* from) {
        Packed out;
        if constexpr (WORDS == 1) {
            out.word[0] = *reinterpret_cast<const unsigned*>(from);
        } else if constexpr (WORDS == 2) {
            uint2 two = *reinterpret_cast<const uint2*>(from);
            out.word[0] = two.x, out.word[1] = two.y;
        } else {
            EACH(i, WORDS / 4) {
                uint4 four = reinterpret_cast<const uint4*>(from)[i];
                out.word[4 * i] = four.x, out.word[4 * i + 1] = four.y;
                out.word[4 * i + 2] = four.z, out.word[4 * i + 3] = four.w;
            }
        }
        return out;
    }

    INLINE void write(T* to) const {
        if constexpr (WORDS == 1) {
            *reinterpret_cast<unsigned*>(to) = word[0];
        } else if constexpr (WORDS == 2) {
            *reinterpret_cast<uint2*>(to) = make_uint2(word[0], word[1]);
        } else {
            EACH(i, WORDS / 4) {
                reinterpret_cast<uint4*>(to)[i] =
                    make_uint4(word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]);
            }
        }
    }
};

// `start + count * size` bytes. With unsigned factors of 32 bits, that is one instruction.
template <class T>
INLINE T* advanced(T* start, unsigned count, unsigned size) {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(start) + (unsigned long)count * size);
}

// The V channels that a thread keeps for its whole life, in rows of `channels`. By default the block's x and the
// grid's y run along the channels. A lane past the end is not `active` and must touch no memory. Unless `Whole`, the
// last lane may be short and rows may be unaligned, so values move one by one and the missing ones read as zero.
template <int V, bool Whole>
struct Lane {
    int channels, first, count;

    INLINE Lane(int channels, int first) : channels(channels), first(first), count(min(V, channels - first)) {}
    INLINE explicit Lane(int channels) : Lane(channels, (blockIdx.y * blockDim.x + threadIdx.x) * V) {}

    INLINE bool active() const { return count > 0; }
    INLINE bool has(int i) const { return Whole || i < count; }

    // `rows` is in global memory.
    template <class T>
    INLINE T* address(T* rows, int row) const {
        return advanced(advanced(rows, first, sizeof(T)), row, channels * sizeof(T));
    }

    template <class T>
    INLINE Packed<T, V> fetch(const T* rows, int row = 0) const {
        const T* from = address(rows, row);
        if constexpr (Whole) {
            return Packed<T, V>::read(from);
        } else {
            Vec<V> values;
            EACH(i, V) values[i] = i < count ? float(from[i]) : 0.f;
            return Packed<T, V>::narrow(values);
        }
    }

    template <class T>
    INLINE Packed<T, V> fetch_if(bool wanted, const T* rows, int row = 0) const {
        return wanted ? fetch(rows, row) : Packed<T, V>{};
    }

    template <class T>
    INLINE Vec<V> load(const T* rows, int row = 0) const {
        return fetch(rows, row).widen();
    }

    template <class T>
    INLINE void store(T* rows, int row, const Vec<V>& values) const {
        T* to = address(rows, row);
        if constexpr (Whole) {
            Packed<T, V>::narrow(values).write(to);
        } else {
            EACH(i, V)
                if (i < count) to[i] = T(values[i]);
        }
    }

    INLINE void add_atomically(float* rows, int row, const Vec<V>& values) const {
        float* to = address(rows, row);
#if __CUDA_ARCH__ >= 900
        if constexpr (Whole && V == 4)
            atomicAdd(reinterpret_cast<float4*>(to), make_float4(values[0], values[1], values[2], values[3]));
        else if constexpr (Whole && V == 2) atomicAdd(reinterpret_cast<float2*>(to), make_float2(values[0], values[1]));
        else
#endif
            EACH(i, V)
                if (has(i)) atomicAdd(to + i, values[i]);
    }

    // The same channels in rows of another length.
    INLINE Lane in_rows_of(int length) const {
        Lane other = *this;
        other.channels = length;
        return other;
    }
};

// Up to four arrays; the rest are null.
template <class T>
struct Parts {
    T *first, *second, *third, *fourth;
    INLINE T* at(int index) const { return index < 2 ? (index ? second : first) : (index == 2 ? third : fourth); }
};

template <class A, class B>
struct Pair {
    A first;
    B second;
};

template <class A, class B>
INLINE Pair<A, B> both(A first, B second) {
    return {first, second};
}

// ---- Loops

// The block's y and the grid's x stride over `count` items.
#define FOR_ITEMS(item, count) \
    for (int item = blockIdx.x * blockDim.y + threadIdx.y; item < (count); item += gridDim.x * blockDim.y)

// All threads of the grid stride over `count` items.
#define FOR_FLAT(item, count) \
    for (long item = (long)blockIdx.x * blockDim.x + threadIdx.x; item < (count); item += (long)gridDim.x * blockDim.x)

// Strides over rows, AHEAD at a time: all are fetched before any is used, so `use` may write over its input.
// `prepare` runs once, while the first rows are on their way.
template <int AHEAD, class Fetch, class Prepare, class Use>
INLINE void for_rows(int rows, Fetch fetch, Prepare prepare, Use use) {
    const int down = blockDim.y;
    int top = blockIdx.x * down * AHEAD + threadIdx.y;
    decltype(fetch(0)) fetched[AHEAD];
    auto fetch_all = [&] {
        EACH(i, AHEAD)
            if (top + i * down < rows) fetched[i] = fetch(top + i * down);
    };
    fetch_all();
    prepare();
    while (top < rows) {
        EACH(i, AHEAD)
            if (top + i * down < rows) use(top + i * down, fetched[i]);
        top += gridDim.x * down * AHEAD;
        fetch_all();
    }
}

template <int AHEAD, class Fetch, class Use>
INLINE void for_rows(int rows, Fetch fetch, Use use) {
    for_rows<AHEAD>(rows, fetch, [] {}, use);
}

// ---- Sums

// The total over aligned groups of `width` lanes, a power of two. The whole warp must call it.
INLINE float sum_lanes(float value, int width = 32) {
    for (int distance = width / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

template <int FLOATS>
INLINE float* shared_floats() {
    __shared__ float floats[FLOATS];
    return floats;
}

// Sums `values` down the block's y, and calls `emit(column, total)` once for each of the block's x × V columns.
// Every thread of the block must call it.
template <int MAX_THREADS = THREADS, int V, class Emit>
INLINE void sum_down_block(const Vec<V>& values, Emit emit) {
    float* tile = shared_floats<MAX_THREADS * V>();
    const int width = blockDim.x * V;
    __syncthreads();
    EACH(i, V) tile[thread_in_block() * V + i] = values[i];
    __syncthreads();
    for (int column = thread_in_block(); column < width; column += blockDim.x * blockDim.y) {
        float total = 0.f;
#pragma unroll 8
        for (int row = 0; row < blockDim.y; ++row) total += tile[row * width + column];
        emit(column, total);
    }
}

// Adds each default lane's `values` to its channels of `totals`. Every thread of the block must call it.
template <int MAX_THREADS = THREADS, int V>
INLINE void add_to_channels(float* totals, int channels, const Vec<V>& values) {
    sum_down_block<MAX_THREADS>(values, [&](int column, float total) {
        int channel = blockIdx.y * blockDim.x * V + column;
        if (channel < channels) atomicAdd(totals + channel, total);
    });
}
