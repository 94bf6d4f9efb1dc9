// Square tiles in shared memory, and the two products that attention is made of. Half precision uses the tensor
// cores. f32 uses plain multiply-adds, and keeps its sums where the tensor cores would.

// A thread's share of a product: two of its warp's 16 rows, and of each two columns in every eight.
constexpr int SHARE = 32;
using Sums = Vec<SHARE>;

INLINE int lane_in_warp() { return threadIdx.x % 32; }
INLINE int top_of_warp() { return threadIdx.x / 32 * 16; }
INLINE constexpr int which_row(int i) { return i / 2 % 2; }
INLINE int own_row(int which) { return top_of_warp() + lane_in_warp() / 4 + 8 * which; }
INLINE int row_of(int i) { return own_row(which_row(i)); }
INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// The place of a tile in global memory, and how many rows and columns there are from its corner on.
template <class U>
struct Window {
    U* corner;
    int stride, rows, columns;

    template <int V>
    INLINE Lane<V, ALIGNED> lane(int first) const {
        return Lane<V, ALIGNED>(columns, first).in_rows_of(stride);
    }

    INLINE void store(const Sums& values, float scale) const {
        struct alignas(2 * sizeof(U)) Two {
            U first, second;
        };
        EACH(pair, SHARE / 2) {
            const int i = 2 * pair, column = column_of(i);
            if (row_of(i) >= rows || column >= columns) continue;
            U* to = corner + (long)row_of(i) * stride + column;
            const Two two = {U(values[i] * scale), U(values[i + 1] * scale)};
            if (ALIGNED) {
                *reinterpret_cast<Two*>(to) = two;
            } else {
                to[0] = two.first;
                if (column + 1 < columns) to[1] = two.second;
            }
        }
    }
};

template <class U>
struct Tile {
    // The values in 16 bytes. Each of eight rows has these units in another order, so a column lies in all banks.
    static constexpr int UNIT = 16 / sizeof(U);
    U* values;

    INLINE explicit Tile(int index) {
        extern __shared__ uint4 all_tiles[];
        values = reinterpret_cast<U*>(all_tiles) + index * SIDE * SIDE;
    }

    INLINE U* at(int row, int column) const { return values + row * SIDE + (column ^ (row & 7) * UNIT); }
    INLINE unsigned address(int row, int column) const { return __cvta_generic_to_shared(at(row, column)); }

    // Starts to copy a window, with zeros past its ends. `await_copies` finishes it.
    INLINE void load(const Window<const U>& from) const {
        constexpr int ACROSS = SIDE / UNIT, DOWN = BLOCK / ACROSS;
        const auto lane = from.template lane<UNIT>(threadIdx.x % ACROSS * UNIT);
        EACH(i, SIDE / DOWN) {
            const int row = threadIdx.x / ACROSS + i * DOWN;
            const bool exists = lane.active() && row < from.rows;
#if __CUDA_ARCH__ >= 800
            if (ALIGNED) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, lane.first)),
                             "l"(exists ? lane.address(from.corner, row) : from.corner), "r"(exists ? 16 : 0)
                             : "memory");
                continue;
            }
#endif
            lane.fetch_if(exists, from.corner, row).write(at(row, lane.first));
        }
    }
};

// ---- Half precision

// sums += left × rightᵀ.
template <class Half>
INLINE void add_dots(Sums& sums, Tile<Half> left, Tile<Half> right) {
    const int lane = lane_in_warp();
    EACH(k, SIDE / 16) {
        unsigned a[4], b[4];
        read_matrices<false>(a, left.address(top_of_warp() + lane % 16, 16 * k + lane / 16 * 8));
        EACH(n, SIDE / 16) {
            read_matrices<false>(b, right.address(16 * n + lane / 16 * 8 + lane % 8, 16 * k + lane / 8 % 2 * 8));
            EACH(i, 2) multiply_add<Half>(sums.at + 8 * n + 4 * i, a, b + 2 * i);
        }
    }
}

// sums += weights × right.
template <class Half>
INLINE void add_weighted(Sums& sums, const Sums& weights, Tile<Half> right) {
    const int lane = lane_in_warp();
    const auto a = Packed<Half, SHARE>::narrow(weights);
    EACH(k, SIDE / 16)
        EACH(n, SIDE / 16) {
            unsigned b[4];
            read_matrices<true>(b, right.address(16 * k + lane % 16, 16 * n + lane / 16 * 8));
            EACH(i, 2) multiply_add<Half>(sums.at + 8 * n + 4 * i, a.word + 4 * k, b + 2 * i);
        }
}

// ---- The same two in f32

INLINE void add_dots(Sums& sums, Tile<float> left, Tile<float> right) {
    using Four = Packed<float, 4>;
#pragma unroll 2
    for (int k = 0; k < SIDE; k += 4) {
        Vec<4> a[2];
        EACH(which, 2) a[which] = Four::read(left.at(own_row(which), k)).widen();
        EACH(i, SHARE) {
            const Vec<4> b = Four::read(right.at(column_of(i), k)).widen();
            EACH(step, 4) sums[i] += a[which_row(i)][step] * b[step];
        }
    }
}

INLINE void add_weighted(Sums& sums, const Sums& weights, Tile<float> right) {
    // A row's weights lie in four lanes, which take turns to hand theirs round.
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
        EACH(group, SIDE / 8)
            EACH(odd, 2) {
                float a[2];
                EACH(which, 2) a[which] = __shfl_sync(WHOLE_WARP, weights[4 * group + 2 * which + odd], holder, 4);
                EACH(pair, SHARE / 2) {
                    const int i = 2 * pair;
                    const float2 b = *reinterpret_cast<float2*>(right.at(8 * group + 2 * holder + odd, column_of(i)));
                    sums[i] += a[which_row(i)] * b.x, sums[i + 1] += a[which_row(i)] * b.y;
                }
            }
    }
}
