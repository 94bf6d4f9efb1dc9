// The four-way selective scan. `walk.cuh` says how threads map to data; the channels need not be ALIGNED.
//
// Backward stores no state for each position. With a = exp(dt · A) and g the gradient of the state h, the gradient of
// log a at position t is τ[t] = g[t] · a[t] · h[t-1], which seems to need h and g at once. But
//
//     τ[t] = τ[t+1] + dy[t] · C[t] · (a[t] · h[t-1]) - (a[t+1] · g[t+1]) · dt[t] · x[t] · B[t]
//
// where one term needs only h and the other only g. So one kernel walks ahead with h, and a second walks back with
// g. τ is set anew from h at the end of each chunk, so that rounding cannot pile up. A's gradient is Σ dt[t] · τ[t],
// which by parts weighs both terms with the sum of dt since the chunk began.

#include "walk.cuh"

#include "plain.cuh"

// Takes the state `h` through a tile. `emit(t, y)` gets what the thread's states add to each output.
template <class Emit>
INLINE void walk_tile(const Walk& walk, const Staged& staged, States& h, Emit emit) {
#pragma unroll 8
    for (int t = 0; t < TILE; ++t) {
        const Two dt = with_partner(staged.dt[t][threadIdx.x]), dt_x = with_partner(dt[0] * staged.x[t][threadIdx.x]);
        const Vec<HALF> b = own_half(staged.b[t]), c = own_half(staged.c[t]);
        Two y = {};
        EACH_STATE(k, i) {
            h[k][i] = exp2_fast(dt[k] * walk.rate[k][i]) * h[k][i] + dt_x[k] * b[i];
            y[k] += h[k][i] * c[i];
        }
        emit(t, y);
    }
    __syncthreads();
}

// What each segment makes of a state of zero.
KERNEL(scan_carries, BLOCK, 5)(SCAN_INPUTS, float* carries) {
    await_inputs();
    __shared__ Staged staged;
    static_assert(sizeof(staged) == FORWARD_SHARED_BYTES);
    if (blockIdx.x % g.segments == g.segments - 1) return;
    const Walk walk(g, dt_proj, dt_bias, a_log);
    States h = {};
    float elapsed = 0.f;
    for (int top = walk.begin; top < walk.end; top += TILE) {
        Spot(walk, top).stage(staged, x, projected, [] {});
        walk_tile(walk, staged, h, [&](int t, Two) { elapsed += staged.dt[t][threadIdx.x]; });
    }
    walk.put(carries + walk.slot(walk.segment, g.segments), h, elapsed);
}

KERNEL(scan_forward, BLOCK, 5)(SCAN_INPUTS, const float* carries, Parts<T> parts) {
    await_inputs();
    __shared__ Staged staged;
    static_assert(sizeof(staged) == FORWARD_SHARED_BYTES);
    const Walk walk(g, dt_proj, dt_bias, a_log);
    const float skip = walk.skip(d);
    States h = walk.carried_in(carries, 1);
    for (int top = walk.begin; top < walk.end; top += TILE) {
        const Spot spot(walk, top);
        spot.stage(staged, x, projected, [] {});
        walk_tile(walk, staged, h,
                  [&](int t, Two y) { staged.x[t][threadIdx.x] = sum_states(y) + skip * staged.x[t][threadIdx.x]; });
        spot.store(walk.part_of(parts), staged.x);
    }
}

// Writes C's gradient, h and the sum of dt at each chunk's end (`borders`), and at each position the first term of
// τ, weighed by the rates and summed over the states (`parts`). In segments, it also finds the g that each passes to
// the one before it (`returns`).
#define AHEAD_INPUTS \
    const T *dys, const float *carries, float *returns, float *borders, Parts<float> parts, T *dprojected, float *da_log

template <bool IN_SEGMENTS>
INLINE void backward_ahead(const Walk& walk, const T* x, const T* projected, AHEAD_INPUTS) {
    __shared__ Staged staged;
    __shared__ alignas(16) Column staged_dy;
    __shared__ ChannelSums dc;
    static_assert(sizeof(staged) + sizeof(staged_dy) + sizeof(dc) == AHEAD_SHARED_BYTES);
    const Geometry& g = walk.g;
    States h = IN_SEGMENTS ? walk.carried_in(carries, 1) : States{}, da = {}, returned = {}, decayed;
    EACH_STATE(k, i) decayed[k][i] = 1.f;
    Two in_chunk = {};
    float in_segment = 0.f;
    for (int top = walk.begin; top < walk.end; top += TILE) {
        const Spot spot(walk, top);
        const Runs<T> fetched = spot.fetch(dys);
        spot.stage(staged, x, projected, [&] { spot.put(staged_dy, fetched); });
#pragma unroll 4
        for (int t = 0; t < TILE; ++t) {
            const Two dt = with_partner(staged.dt[t][threadIdx.x]),
                      dt_x = with_partner(dt[0] * staged.x[t][threadIdx.x]);
            const Two dy = with_partner(staged_dy[t][threadIdx.x]);
            const Vec<HALF> b = own_half(staged.b[t]), c = own_half(staged.c[t]);
            in_chunk += dt;
            Two term = {};
            Vec<HALF> for_c;
            EACH_STATE(k, i) {
                const float a = exp2_fast(dt[k] * walk.rate[k][i]), kept = a * h[k][i], seen = c[i] * kept;
                h[k][i] = kept + dt_x[k] * b[i];
                for_c[i] = k ? for_c[i] + dy[k] * h[k][i] : dy[k] * h[k][i];
                term[k] += walk.rate[k][i] * seen;
                da[k][i] += (dy[k] * in_chunk[k]) * seen;
                if constexpr (IN_SEGMENTS) {
                    decayed[k][i] *= a;
                    returned[k][i] += decayed[k][i] * (dy[k] * c[i]);
                }
            }
            dc.sum_channels(t, for_c);
            staged.x[t][threadIdx.x] = dy[0] * sum_states(term);
        }
        if (walk.ends_a_chunk(top)) {
            walk.put(borders + walk.border(top), h, in_chunk[0]);
            in_segment += in_chunk[0], in_chunk = {};
        }
        __syncthreads();
        spot.store(walk.part_of(parts), staged.x);
        dc.store(spot, walk.part_of_projected(dprojected) + g.rank + g.states);
    }
    if constexpr (IN_SEGMENTS) walk.put(returns + walk.slot(walk.segment, g.segments), returned, in_segment);
    walk.add_to_a_log(da, da_log);
}

KERNEL(scan_backward_ahead, BLOCK, 4)(SCAN_INPUTS, AHEAD_INPUTS) {
    await_inputs();
    backward_ahead<false>(Walk(g, dt_proj, dt_bias, a_log), x, projected, dys, carries, returns, borders, parts,
                          dprojected, da_log);
}

KERNEL(scan_backward_ahead_in_segments, BLOCK, 4)(SCAN_INPUTS, AHEAD_INPUTS) {
    await_inputs();
    backward_ahead<true>(Walk(g, dt_proj, dt_bias, a_log), x, projected, dys, carries, returns, borders, parts,
                         dprojected, da_log);
}

// The slope of softplus where its value is `dt`: 1 - exp(-dt).
INLINE float softplus_slope(float dt) {
    const float series = dt * (1.f + dt * (-0.5f + dt * (1.f / 6.f))), direct = 1.f - exp2_fast(-dt * LOG2_E);
    return dt < 0.03f ? series : direct;
}

// The next two take a tile's gradients before softplus back through dt_proj: to its weights, and to its input.

INLINE void gather_for_dt_proj(const Walk& walk, int top, const Column& ddt, const T* projected, float* ddt_proj) {
    Vec<TILE> own;
    EACH(t, TILE) own[t] = ddt[t][threadIdx.x];
    auto times = [&](const Vec<TILE>& low) {
        Two sum = {};
        EACH(t, TILE) sum[t % 2] += own[t] * low[t];
        return sum[0] + sum[1];
    };
#pragma unroll 2
    for (int r = 0; r < walk.ranked.rank; ++r)
        walk.ranked.gathered(r)[threadIdx.x] += times(Packed<float, TILE>::read(walk.ranked.low(r)).widen());
    if (walk.g.rank <= STAGED_RANKS) return;

    // Each lane reads the further ranks at one position, and passes them to the others.
    const T* row = walk.projected_row(projected, walk.pixel(top + threadIdx.x % TILE));
#pragma unroll 1
    for (int r = STAGED_RANKS; r < walk.g.rank; ++r) {
        const float of_lane = float(row[r]);
        Vec<TILE> low;
        EACH(t, TILE) low[t] = __shfl_sync(WHOLE_WARP, of_lane, t);
        if (walk.has_channel()) atomicAdd(ddt_proj + walk.dt_proj_index(r), times(low));
    }
}

INLINE void store_for_low(const Spot& spot, const Column& ddt, T* dprojected) {
    T* dlow = spot.walk.projected_row(dprojected, spot.pixel);
    Vec<4> runs[RUNS];
    EACH(run, RUNS) runs[run] = read_four(&ddt[spot.t][spot.column(run)]);
    auto store_ranks = [&](int first, int end, auto weights_of) {
    // Two ranks share each exchange: the upper four threads end with the second.
#pragma unroll 1
        for (int r = first; r < end; r += 2) {
            Two sum = {};
            EACH(run, RUNS)
                EACH(k, 2) {
                    const Vec<4> weights = weights_of(min(r + k, end - 1), run);
                    EACH(i, 4) sum[k] += runs[run][i] * weights[i];
                }
            const bool second = spot.eighth >= 4;
            const float total =
                sum_lanes((second ? sum[1] : sum[0]) + __shfl_xor_sync(WHOLE_WARP, second ? sum[0] : sum[1], 4), 4);
            if (spot.exists && spot.eighth % 4 == 0 && r + second < end) dlow[unsigned(r + second)] = T(total);
        }
    };
    store_ranks(0, spot.walk.ranked.rank, [&](int r, int run) { return spot.staged_weights(r, run); });
    store_ranks(STAGED_RANKS, spot.walk.g.rank, [&](int r, int run) { return spot.unstaged_weights(r, run); });
}

// Where a block leaves a lane of x's gradient, as T: at the front of the floats that its own channels have in a row of
// `parts`. The lane that is returned counts in values of T.
template <int V>
INLINE Lane<V, ALIGNED> narrowed_in_place(Lane<V, ALIGNED> lane) {
    constexpr int SPREAD = sizeof(float) / sizeof(T);
    lane.channels *= SPREAD;
    lane.first = lane.first / BLOCK * BLOCK * SPREAD + lane.first % BLOCK;
    return lane;
}

// Walks back with g. Reads what the kernel before left in `parts`, and puts x's gradient in its place.
KERNEL(scan_backward_behind, BLOCK, 4)
(SCAN_INPUTS, const T* dys, const float* returns, const float* borders, Parts<float> parts, T* dprojected,
 float* ddt_proj, float* ddt_bias, float* da_log, float* dd) {
    await_inputs();
    __shared__ Staged staged;
    // `exchange` holds the first term of τ on the way in, and the gradient before softplus on the way out.
    __shared__ alignas(16) Column staged_dy, exchange;
    __shared__ ChannelSums db;
    static_assert(sizeof(staged) + sizeof(staged_dy) + sizeof(exchange) + sizeof(db) == BEHIND_SHARED_BYTES);
    const Walk walk(g, dt_proj, dt_bias, a_log);
    for (int r = 0; r < walk.ranked.rank; ++r) walk.ranked.gathered(r)[threadIdx.x] = 0.f;
    const float skip = walk.skip(d);
    States carried = walk.carried_in(returns, -1), da = {};
    Two in_chunk = {};
    float tau = 0.f, for_bias = 0.f, for_skip = 0.f;
    for (int top = (walk.end - 1) / TILE * TILE; top >= walk.begin; top -= TILE) {
        if (walk.ends_a_chunk(top)) {
            States h;
            in_chunk = walk.get(borders + walk.border(top), h);
            Two at_end = {};
            EACH_STATE(k, i) {
                at_end[k] += walk.rate[k][i] * (carried[k][i] * h[k][i]);
                da[k][i] += in_chunk[k] * (carried[k][i] * h[k][i]);
            }
            tau = sum_states(at_end);
        }
        const Spot spot(walk, top);
        const auto fetched = both(spot.fetch(dys), spot.fetch<float>(walk.part_of(parts)));
        spot.stage(staged, x, projected,
                   [&] { spot.put(staged_dy, fetched.first), spot.put(exchange, fetched.second); });
#pragma unroll 4
        for (int t = TILE - 1; t >= 0; --t) {
            const float input = staged.x[t][threadIdx.x];
            const Two dt = with_partner(staged.dt[t][threadIdx.x]), dt_x = with_partner(dt[0] * input);
            const Two dy = with_partner(staged_dy[t][threadIdx.x]);
            const Vec<HALF> b = own_half(staged.b[t]), c = own_half(staged.c[t]);
            Two term = {}, through_b = {};
            Vec<HALF> for_b;
            EACH_STATE(k, i) {
                const float fed = b[i] * carried[k][i], dh = carried[k][i] + dy[k] * c[i];
                term[k] += walk.rate[k][i] * fed;
                da[k][i] -= (dt_x[k] * in_chunk[k]) * fed;
                through_b[k] += dh * b[i];
                for_b[i] = k ? for_b[i] + dh * dt_x[k] : dh * dt_x[k];
                carried[k][i] = dh * exp2_fast(dt[k] * walk.rate[k][i]);
            }
            in_chunk.add(-1.f, dt);
            db.sum_channels(t, for_b);
            tau += exchange[t][threadIdx.x] - dt_x[0] * sum_states(term);
            const float ddt_x = sum_states(through_b), ddt = (tau * LN_2 + ddt_x * input) * softplus_slope(dt[0]);
            for_bias += ddt, for_skip += dy[0] * input;
            exchange[t][threadIdx.x] = ddt;
            staged.x[t][threadIdx.x] = ddt_x * dt[0] + skip * dy[0];
        }
        gather_for_dt_proj(walk, top, exchange, projected, ddt_proj);
        __syncthreads();
        spot.store_from(narrowed_in_place(spot.lane(0)).address(reinterpret_cast<T*>(walk.part_of(parts)), spot.pixel),
                        staged.x);
        db.store(spot, walk.part_of_projected(dprojected) + g.rank);
        store_for_low(spot, exchange, walk.part_of_projected(dprojected));
    }
    walk.add_to_a_log(da, da_log);
    if (!walk.has_channel()) return;
    for (int r = 0; r < walk.ranked.rank; ++r)
        atomicAdd(ddt_proj + walk.dt_proj_index(r), walk.ranked.gathered(r)[threadIdx.x]);
    atomicAdd(ddt_bias + walk.weight_index(), for_bias);
    if (walk.first_state == 0) atomicAdd(dd + walk.weight_index(), for_skip);
}

// Adds up x's gradient over the directions and `count` groups of states. `so_far` is added too, and may be `total`.
KERNEL(scan_merge, THREADS)(Parts<const float> parts, int count, int rows, int channels, const T* so_far, T* total) {
    await_inputs();
    const Lane<VECTOR, ALIGNED> lane(channels), in_part = narrowed_in_place(lane);
    if (!lane.active()) return;
    FOR_ITEMS(row, rows) {
        Vec<VECTOR> sum = lane.fetch_if(so_far, so_far, row).widen();
        for (int group = 0; group < count; ++group) {
            Packed<T, VECTOR> fetched[4];
            EACH(i, 4)
                fetched[i] =
                    in_part.fetch(reinterpret_cast<const T*>(parts.at(i) + (long)group * rows * channels), row);
            EACH(i, 4) sum += fetched[i].widen();
        }
        lane.store(total, row, sum);
    }
}
