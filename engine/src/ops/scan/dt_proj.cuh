// Expands a tile's dt from `low`, and takes its gradient back to dt_proj and to `low`.
//
// These are matrix products, but they stay off the tensor cores. Hopper lowers its clock by a tenth for a kernel that
// uses them at all, which costs the scan more than they save.

// Ranks go four at a time. Those past the last are zeros in shared memory.
constexpr int RANKS_AT_ONCE = 4;

INLINE Vec<4> read_four(const float* from) { return Packed<float, 4>::read(from).widen(); }

struct DtProjection {
    const Walk& walk;
    Staged& staged;
    const T* projected;
    const float* dt_proj;

    // What this stages is ready after the next `await_copies`.
    INLINE DtProjection(const Walk& walk, Staged& staged, const T* projected, const float* dt_proj,
                        const float* dt_bias)
        : walk(walk), staged(staged), projected(projected), dt_proj(dt_proj) {
        load_weights(0);
        staged.bias[threadIdx.x] = walk.has_channel() ? dt_bias[walk.weight_index()] : 0.f;
    }

    // A rank's row of dt_proj, or of its gradient.
    INLINE int row_of(int rank) const { return walk.direction * walk.g.rank + rank; }

    INLINE void load_weights(int first_rank) const {
        const int rank = first_rank + Spot::row_in_tile();
        Spot(walk, row_of(rank), rank < walk.g.rank).load(staged.weights, dt_proj);
    }

    // Calls `use(rank, r)` for every RANKS_AT_ONCE ranks from `rank` on, while they lie in shared memory from `r` on.
    // The first RANKS ranks are there before and after.
    template <class Use>
    INLINE void for_ranks(const Spot& spot, Use use) const {
        int rank = 0;
#pragma unroll 1
        do {
            use(rank, rank & RANKS - 1);
            rank = rank + RANKS_AT_ONCE < walk.g.rank ? rank + RANKS_AT_ONCE : 0;
            if (walk.g.rank > RANKS && rank % RANKS == 0) {
                __syncthreads();
                load_weights(rank);
                spot.put_low(staged, spot.fetch_low(projected, rank));
                await_copies();
            }
        } while (rank != 0);
    }

    // Waits until the whole block has put its share of the tile, and its copies have ended. Then fills `staged.dt`. A
    // thread takes four positions of four of its warp's channels.
    INLINE void expand(const Spot& spot) const {
        await_copies();
        const int top = threadIdx.x % 32 / 8 * 4, column = threadIdx.x / 32 * 32 + threadIdx.x % 8 * 4;
        Vec<4> dt[4];
        EACH(t, 4) dt[t] = read_four(staged.bias + column);
        for_ranks(spot, [&](int, int r) {
            EACH(i, RANKS_AT_ONCE) {
                const Vec<4> low = read_four(&staged.low[r + i][top]),
                             weights = read_four(&staged.weights[r + i][column]);
                EACH(t, 4) dt[t].add(low[t], weights);
            }
        });
        EACH(t, 4) {
            EACH(i, 4) dt[t][i] = softplus(dt[t][i]);
            Packed<float, 4>::narrow(dt[t]).write(&staged.dt[top + t][column]);
        }
        __syncwarp();
    }

    // The next two take `ddt`, a tile's gradient of dt before softplus. In this one a thread reads its own column.
    INLINE void add_to_weights(const Spot& spot, const Tile<float>& ddt, float* ddt_proj) const {
        Vec<TILE> own;
        EACH(t, TILE) own[t] = ddt[t][threadIdx.x];
        for_ranks(spot, [&](int rank, int r) {
            EACH(i, RANKS_AT_ONCE) {
                const Vec<TILE> low = Packed<float, TILE>::read(staged.low[r + i]).widen();
                float sum = own[0] * low[0];
                EACH(t, TILE - 1) sum += own[t + 1] * low[t + 1];
                float* total = advanced(ddt_proj + walk.channel(), row_of(rank + i), walk.g.channels * sizeof(float));
                if (walk.has_channel() && rank + i < walk.g.rank) atomicAdd(total, sum);
            }
        });
    }

    // In this one a thread reads its runs of the spot's position, so a barrier must come first.
    INLINE void store_low_gradient(const Spot& spot, const Tile<float>& ddt, T* dprojected) const {
        constexpr int RUNS = BLOCK / 32;
        Vec<4> runs[RUNS];
        EACH(run, RUNS) runs[run] = read_four(&ddt[spot.t][32 * run + 4 * spot.eighth]);
        // Each exchange halves the ranks that a thread is left with, and `sums[0]` ends with this one of them.
        const int kept = spot.eighth / 2;
        T* dlow = walk.projected_row(dprojected, spot.row) + unsigned(kept);
        for_ranks(spot, [&](int rank, int r) {
            Vec<RANKS_AT_ONCE> sums = {};
            EACH(run, RUNS)
                EACH(i, RANKS_AT_ONCE) {
                    const Vec<4> weights = read_four(&staged.weights[r + (i ^ kept)][32 * run + 4 * spot.eighth]);
                    EACH(j, 4) sums[i] += runs[run][j] * weights[j];
                }
            EACH(i, 2) sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i + 2], 4);
            sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[1], 2);
            const float total = sum_lanes(sums[0], 2);
            if (spot.exists && spot.eighth % 2 == 0 && rank + kept < walk.g.rank) dlow[unsigned(rank)] = T(total);
        });
    }
};
