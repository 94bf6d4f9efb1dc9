// The four-way selective scan. `walk.cuh` and `tile.cuh` say how threads map to data. The channels need not be ALIGNED.
//
// Backward stores no state for each position. With a = exp(dt · A) and g the gradient of the state h, the gradient of
// log a at position t is τ[t] = g[t] · a[t] · h[t-1], which seems to need h and g at once. But
//
//     τ[t] = τ[t+1] + dy[t] · C[t] · (a[t] · h[t-1]) - (a[t+1] · g[t+1]) · dt[t] · x[t] · B[t]
//
// where one term needs only h and the other only g. So one kernel walks ahead with h, and a second walks back with
// g. τ is set anew from h at the end of each chunk, so that rounding cannot pile up. A's gradient is Σ dt[t] · τ[t],
// which by parts weighs both terms with the sum of dt since the chunk began.
//
// The loops over a tile's positions are bound by reads of registers. Reordering their statements changes which
// registers the compiler picks, and with that a kernel's time by up to 5%.

#include "functions.cuh"
#include "walk.cuh"
#include "tile.cuh"
#include "dt_proj.cuh"
#include "plain.cuh"

// The cuts between backward's segments, which differ from forward's: `count` of them, `apart` positions from each
// other. Forward saves h at each one in `starts`, and backward starts the following segment from it.
struct Cuts {
    int count, apart;
};

#define FORWARD_INPUTS const Cuts cuts, float *starts, Parts<T> parts

// Takes the state `h` through the block's segment, and returns the sum of dt. It may also write the outputs.
// A block often has its multiprocessor to itself, so it fetches each tile while it walks the one before.
template <bool WITH_OUTPUTS>
INLINE float walk_forward(const DtProjection& projection, const T* x, const float* d, States& h, FORWARD_INPUTS) {
    const Walk& walk = projection.walk;
    Staged& staged = projection.staged;
    const float skip = walk.skip(d);
    float elapsed = 0.f;
    int cut = walk.begin / cuts.apart;
    Spot next = Spot::in_tile(walk, walk.begin);
    FetchedX next_x(next, x);
    FetchedProjection next_projection(next, projection.projected);
    for (int top = walk.begin; top < walk.end; top += TILE) {
        const Spot spot = next;
        next_x.put(spot, staged);
        next_projection.put(spot, staged);
        next.move_to_tile(top + TILE);
        next_x = FetchedX(next, x);
        next_projection = FetchedProjection(next, projection.projected);
        projection.expand(spot);
#pragma unroll 8
        for (int t = 0; t < TILE; ++t) {
            const Position at(staged, t);
            elapsed += at.dt[0];
            Two y;
            EACH(k, 2) {
                h[k] = h[k] * walk.decay(k, at.dt);
                h[k].add(at.dt_x[k], at.b);
                y[k] = dot(at.c, h[k]);
            }
            if constexpr (WITH_OUTPUTS) staged.x[t][threadIdx.x] = T(sum_states(y) + skip * at.x);
        }
        __syncthreads();
        if constexpr (WITH_OUTPUTS) {
            spot.store(walk.part_of(parts), staged.x);
            const bool is_at_cut = cut < cuts.count && top + TILE == (cut + 1) * cuts.apart;
            if (is_at_cut) walk.put(starts + walk.slot(cut++, cuts.count), h, 0.f);
        }
    }
    return elapsed;
}

// Finds what each segment but the last makes of a state of zero (`carries`). The first does start at zero, so its
// outputs are written too.
KERNEL(scan_forward_from_zero, BLOCK, 4)(SCAN_INPUTS, float* carries, FORWARD_INPUTS) {
    await_inputs();
    Staged& staged = shared_memory<Staged, FORWARD_FLOATS, FORWARD_VALUES>();
    const Walk walk(g, blockIdx.z, a_log, staged.table);
    const DtProjection projection(walk, staged, projected, dt_proj, dt_bias);
    States h = {};
    const float elapsed = walk.segment == 0 ? walk_forward<true>(projection, x, d, h, cuts, starts, parts)
                                            : walk_forward<false>(projection, x, d, h, cuts, starts, parts);
    walk.put(carries + walk.cut_after(walk.segment), h, elapsed);
}

// Writes the outputs of the last segments, as many as the grid has.
KERNEL(scan_forward, BLOCK, 4)(SCAN_INPUTS, const float* carries, FORWARD_INPUTS) {
    await_inputs();
    Staged& staged = shared_memory<Staged, FORWARD_FLOATS, FORWARD_VALUES>();
    const Walk walk(g, g.segments - gridDim.z + blockIdx.z, a_log, staged.table);
    const DtProjection projection(walk, staged, projected, dt_proj, dt_bias);
    States h = walk.carried_in(carries, 1);
    walk_forward<true>(projection, x, d, h, cuts, starts, parts);
}

struct StagedAhead : Staged {
    Tile<T> dy;
    ChannelSums dc;
};

#define AHEAD_INPUTS \
    const T *dys, const float *starts, float *returns, float *borders, Parts<float> parts, T *dprojected, float *da_log

template <bool FOLLOWS_A_SEGMENT>
INLINE void walk_ahead(const DtProjection& projection, StagedAhead& staged, const T* x, AHEAD_INPUTS) {
    const Walk& walk = projection.walk;
    const Geometry& g = walk.g;
    States h = {}, da = {}, returned = {}, decayed;
    if constexpr (FOLLOWS_A_SEGMENT) walk.get(starts + walk.cut_after(walk.segment - 1), h);
    EACH_STATE(k, i) decayed[k][i] = 1.f;
    Two in_chunk = {};
    float in_segment = 0.f;
    for (int top = walk.begin; top < walk.end; top += TILE) {
        const Spot spot = Spot::in_tile(walk, top);
        spot.load(staged.dy, dys);
        spot.load(staged.x, x);
        FetchedProjection(spot, projection.projected).put(spot, staged);
        projection.expand(spot);
#pragma unroll 4
        for (int t = 0; t < TILE; ++t) {
            const Position at(staged, t);
            const Two dy = with_partner(float(staged.dy[t][threadIdx.x]));
            Two term = {};
            Half for_c;
            in_chunk += at.dt;
            EACH_STATE(k, i) {
                const float a = exp2_fast(walk.rate[k][i] * at.dt[k]);
                if constexpr (FOLLOWS_A_SEGMENT) {
                    decayed[k][i] *= a;
                    returned[k][i] += dy[k] * (at.c[i] * decayed[k][i]);
                }
                const float kept = a * h[k][i];
                const float seen = kept * at.c[i];
                da[k][i] += (dy[k] * in_chunk[k]) * seen;
                term[k] += seen * walk.rate[k][i];
                h[k][i] = kept + at.dt_x[k] * at.b[i];
            }
            // The position's dt has been used, and τ's first term takes its place.
            staged.dt[t][threadIdx.x] = dy[0] * sum_states(term);
            EACH_STATE(k, i) for_c[i] = k ? for_c[i] + dy[k] * h[k][i] : dy[k] * h[k][i];
            staged.dc.sum_channels(t, for_c);
        }
        if (walk.ends_a_chunk(top)) {
            walk.put(borders + walk.border(top), h, in_chunk[0]);
            in_segment += in_chunk[0], in_chunk = {};
        }
        __syncthreads();
        spot.store(walk.part_of(parts), staged.dt);
        staged.dc.store(spot, walk.part_of_projected(dprojected), g.rank + g.states);
    }
    if constexpr (FOLLOWS_A_SEGMENT) walk.put(returns + walk.cut_after(walk.segment - 1), returned, in_segment);
    walk.add_to_a_log(da, staged.table, da_log);
}

// Writes C's gradient, h and the sum of dt at each chunk's end (`borders`), and at each position the first term of
// τ, weighed by the rates and summed over the states (`parts`). A segment after the first also finds the g that it
// passes to the one before it (`returns`).
KERNEL(scan_backward_ahead, BLOCK, 4)(SCAN_INPUTS, AHEAD_INPUTS) {
    await_inputs();
    StagedAhead& staged = shared_memory<StagedAhead, AHEAD_FLOATS, BACKWARD_VALUES>();
    const Walk walk(g, blockIdx.z, a_log, staged.table);
    const DtProjection projection(walk, staged, projected, dt_proj, dt_bias);
    if (walk.segment == 0)
        walk_ahead<false>(projection, staged, x, dys, starts, returns, borders, parts, dprojected, da_log);
    else walk_ahead<true>(projection, staged, x, dys, starts, returns, borders, parts, dprojected, da_log);
}

// Where a block leaves a lane of x's gradient, as T: at the front of the floats that its own channels have in a row of
// `parts`. The lane that is returned counts in values of T.
template <int V>
INLINE Lane<V, ALIGNED> narrowed_in_place(Lane<V, ALIGNED> lane) {
    constexpr int SPREAD = sizeof(float) / sizeof(T);
    lane.channels *= SPREAD;
    lane.first += (lane.first & -BLOCK) * (SPREAD - 1);
    return lane;
}

struct StagedBehind : Staged {
    Tile<T> dy;
    Tile<float> first_term;
    ChannelSums db;
    // Σ B · C over the block's states.
    float b_dot_c[TILE];
};

// Walks back with g. Reads what the kernel before left in `parts`, and puts x's gradient in its place.
KERNEL(scan_backward_behind, BLOCK, 4)
(SCAN_INPUTS, const T* dys, const float* returns, const float* borders, Parts<float> parts, T* dprojected,
 float* ddt_proj, float* ddt_bias, float* da_log, float* dd) {
    await_inputs();
    StagedBehind& staged = shared_memory<StagedBehind, BEHIND_FLOATS, BACKWARD_VALUES>();
    const Walk walk(g, blockIdx.z, a_log, staged.table);
    const DtProjection projection(walk, staged, projected, dt_proj, dt_bias);
    const float skip = walk.skip(d);
    States carried = walk.carried_in(returns, -1), da = {};
    Two in_chunk = {};
    float tau = 0.f, for_bias = 0.f, for_skip = 0.f;
    for (int top = (walk.end - 1) / TILE * TILE; top >= walk.begin; top -= TILE) {
        const Spot spot = Spot::in_tile(walk, top);
        spot.load(staged.dy, dys);
        spot.load<float>(staged.first_term, walk.part_of(parts));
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
        spot.load(staged.x, x);
        const FetchedProjection fetched(spot, projected);
        fetched.put(spot, staged);
        const float b_dot_c = sum_lanes(fetched.b[0] * fetched.c[0] + fetched.b[1] * fetched.c[1], 8);
        if (spot.eighth == 0) staged.b_dot_c[spot.t] = b_dot_c;
        projection.expand(spot);
#pragma unroll 2
        for (int t = TILE - 1; t >= 0; --t) {
            const Position at(staged, t);
            const Two dy = with_partner(float(staged.dy[t][threadIdx.x]));
            Two term, through_b;
            Half for_b = {};
            for_skip += dy[0] * at.x;
            EACH(k, 2) {
                const Half fed = at.b * carried[k];
                Half dh = carried[k];
                dh.add(dy[k], at.c);
                carried[k] = dh * walk.decay(k, at.dt);
                through_b[k] = sum(fed);
                term[k] = dot(walk.rate[k], fed);
                for_b.add(at.dt_x[k], dh);
                da[k].add(-at.dt_x[k] * in_chunk[k], fed);
            }
            tau += staged.first_term[t][threadIdx.x] - at.dt_x[0] * sum_states(term);
            // The gradient of dt · x is Σ B · dh.
            const float ddt_x = sum_states(through_b) + dy[0] * staged.b_dot_c[t];
            staged.db.sum_channels(t, for_b);
            // The gradients of x and of dt before softplus take the places of x and of τ's first term.
            staged.x[t][threadIdx.x] = T(ddt_x * at.dt[0] + skip * dy[0]);
            in_chunk.add(-1.f, at.dt);
            const float ddt = (tau * LN_2 + ddt_x * at.x) * softplus_slope(at.dt[0]);
            for_bias += ddt;
            staged.first_term[t][threadIdx.x] = ddt;
        }
        projection.add_to_weights(spot, staged.first_term, ddt_proj);
        __syncthreads();
        projection.store_low_gradient(spot, staged.first_term, walk.part_of_projected(dprojected));
        T* dx = reinterpret_cast<T*>(walk.part_of(parts));
        spot.store_from(narrowed_in_place(spot.first_run<T>()).address(dx, spot.row), staged.x);
        staged.db.store(spot, walk.part_of_projected(dprojected), g.rank);
    }
    walk.add_to_a_log(da, staged.table, da_log);
    if (!walk.has_channel()) return;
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
