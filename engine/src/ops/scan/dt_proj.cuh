// Expands a tile's dt from `low`, and takes its gradient back. Each warp multiplies for its own 32 channels, on tensor
// cores in half precision.

static_assert(TILE == 16 && RANKS == 16, "each is a side of a product");

// A thread's share of a product's 16 × 16 sums: that of the first eight columns, and that of the rest.
struct Square {
    Vec<4> half[2];

    // Calls `visit(row, column, pair)` for each two neighbours of a row that the thread has.
    template <class Visit>
    INLINE void for_each(Visit visit) const {
        EACH(i, 2) for_each_pair(half[i], [&](int row, int column, Two pair) { visit(row, 8 * i + column, pair); });
    }

    // `left(row, k)` and `right(column, k)` give addresses in shared memory, as for `load_fragment`. From `depth` on to
    // 16, the operands are zeros.
    template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, class Left, class Right>
    INLINE void add_product(Left left, Right right, int depth = 16) {
        if constexpr (IN_F32) {
            const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
#pragma unroll 4
            for (int k = 0; k < depth; ++k)
                EACH(i, 2)
                    EACH(j, 4) half[i][j] += *left(row + j / 2 * 8, k) * *right(8 * i + column + j % 2, k);
        } else {
            const Fragment a = load_fragment<LEFT_TRANSPOSED>(LEFT, left);
            const Fragment b = load_fragment<RIGHT_TRANSPOSED>(RIGHT, right);
            EACH(i, 2) multiply_add<T>(half[i], a, b, i);
        }
    }
};

// The first of the warp's channels in its first (0) or second (1) square.
INLINE int first_of_square(int which) { return threadIdx.x / 32 * 32 + 16 * which; }

struct DtProjection {
    const Walk& walk;
    Staged& staged;
    const T* projected;
    const float* dt_proj;

    // What this stages is ready after the block's next barrier.
    INLINE DtProjection(const Walk& walk, Staged& staged, const T* projected, const float* dt_proj,
                        const float* dt_bias)
        : walk(walk), staged(staged), projected(projected), dt_proj(dt_proj) {
        staged.bias[threadIdx.x] = walk.has_channel() ? dt_bias[walk.weight_index()] : 0.f;
        load_weights(0);
    }

    // A rank's row of dt_proj, or of its gradient.
    INLINE int row_of(int rank) const { return walk.direction * walk.g.rank + rank; }

    INLINE void load_weights(int first_rank) const {
#pragma unroll 4
        for (int r = 0; r < RANKS; ++r) {
            const bool exists = walk.has_channel() && first_rank + r < walk.g.rank;
            const float* weight =
                advanced(dt_proj + walk.channel(), row_of(first_rank + r), walk.g.channels * sizeof(float));
            staged.weights[r][threadIdx.x] = T(exists ? *weight : 0.f);
        }
    }

    INLINE void load_low(const Spot& spot, int first_rank) const {
        const int first = first_rank + spot.first_of_two();
        const T* low = walk.projected_row(projected, spot.pixel) + unsigned(first);
        EACH(i, 2) staged.low[spot.t][spot.first_of_two() + i] = first + i < walk.g.rank ? low[i] : T{};
    }

    // Calls `use(first_rank)` while each RANKS ranks lie in shared memory. The first ranks are there before and after.
    template <class Use>
    INLINE void for_each_turn(const Spot& spot, Use use) const {
        int first_rank = 0;
        do {
            use(first_rank);
            if (walk.g.rank <= RANKS) return;
            first_rank = first_rank + RANKS < walk.g.rank ? first_rank + RANKS : 0;
            __syncthreads();
            load_weights(first_rank);
            load_low(spot, first_rank);
            __syncthreads();
        } while (first_rank != 0);
    }

    // Fills `staged.dt`, once `load_low` and a barrier have brought the tile's first ranks.
    INLINE void expand(const Spot& spot) const {
        Square dt[2];
        EACH(which, 2)
            EACH(i, 2) {
                const float* bias = staged.bias + first_of_square(which) + 8 * i + threadIdx.x % 4 * 2;
                const Two pair = Packed<float, 2>::read(bias).widen();
                dt[which].half[i] = {{pair[0], pair[1], pair[0], pair[1]}};
            }
        for_each_turn(spot, [&](int first_rank) {
            EACH(which, 2)
                dt[which].add_product<false, true>(
                    [&](int t, int r) { return &staged.low[t][r]; },
                    [&](int column, int r) { return &staged.weights[r][first_of_square(which) + column]; },
                    min(walk.g.rank - first_rank, RANKS));
        });
        EACH(which, 2)
            dt[which].for_each([&](int t, int column, Two pair) {
                const Two positive = {{softplus(pair[0]), softplus(pair[1])}};
                Packed<float, 2>::narrow(positive).write(&staged.dt[t][first_of_square(which) + column]);
            });
        __syncwarp();
    }

    // Takes a tile's gradient of dt before softplus back to dt_proj and to `low`. It overwrites `staged.dt`, and holds
    // a barrier after which all warps have walked the tile.
    INLINE void backward(const Spot& spot, const Tile<T>& ddt, float* ddt_proj, T* dprojected) const {
        __syncwarp();
        for_each_turn(spot, [&](int first_rank) {
            EACH(which, 2) add_to_weights(ddt, which, first_rank, ddt_proj);
            stage_low_gradient(ddt);
            __syncthreads();
            Two total = {};
            EACH(warp, BLOCK / 32)
                total += Packed<float, 2>::read(&staged.dt[spot.t][32 * warp + spot.first_of_two()]).widen();
            spot.store_two(dprojected, first_rank, walk.g.rank - first_rank, total);
        });
    }

    INLINE void add_to_weights(const Tile<T>& ddt, int which, int first_rank, float* ddt_proj) const {
        Square sums = {};
        sums.add_product<true, true>([&](int r, int t) { return &staged.low[t][r]; },
                                     [&](int column, int t) { return &ddt[t][first_of_square(which) + column]; });
        sums.for_each([&](int r, int column, Two pair) {
            const Lane<2, ALIGNED> lane(walk.g.channels, walk.first_channel + first_of_square(which) + column);
            const int rank = first_rank + r;
            if (lane.active() && rank < walk.g.rank) lane.add_atomically(ddt_proj, row_of(rank), pair);
        });
    }

    // Leaves what the warp's channels add to the gradient of `low` in the first of its columns of `staged.dt`.
    INLINE void stage_low_gradient(const Tile<T>& ddt) const {
        Square sums = {};
        EACH(which, 2)
            sums.add_product<false, false>(
                [&](int t, int column) { return &ddt[t][first_of_square(which) + column]; },
                [&](int r, int column) { return &staged.weights[r][first_of_square(which) + column]; });
        sums.for_each([&](int t, int r, Two pair) {
            Packed<float, 2>::narrow(pair).write(&staged.dt[t][first_of_square(0) + r]);
        });
    }
};
