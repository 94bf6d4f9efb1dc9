// Causal attention whose scores never leave the registers. A block keeps 64 positions of one head, and walks over the
// tiles of 64 that they may meet. A head of more than 64 channels is cut into slices, each with a block of its own that
// finds the scores again. Positions past the end read as zeros, which add nothing to any gradient.
//
// ALIGNED says that a head fills whole vectors of 8. Logarithms are to base 2.

#include "tiles.cuh"

constexpr float LOG2_E = 1.44269504f;
enum Part { QUERIES, KEYS, VALUES };

struct Sides {
    int length, heads, head_size;
};

// What a block works on. Those with the longest walks come first.
struct Place : Sides {
    int tiles, slices, tile, slice, head, sample;

    INLINE Place(Sides sides, bool walks_back)
        : Sides(sides), tiles(ceil_div(length, SIDE)), slices(ceil_div(head_size, SIDE)) {
        tile = walks_back ? tiles - 1 - blockIdx.x % tiles : blockIdx.x % tiles;
        slice = blockIdx.x / tiles % slices;
        head = blockIdx.x / tiles / slices % heads, sample = blockIdx.x / tiles / slices / heads;
    }

    template <class U>
    INLINE Window<U> in_qkv(U* qkv, Part part, int tile, int slice) const {
        return in_rows(qkv + part * heads * head_size, tile, slice, 3);
    }

    template <class U>
    INLINE Window<U> in_rows(U* rows, int tile, int slice, int parts = 1) const {
        const int stride = parts * heads * head_size;
        U* corner = rows + ((long)sample * length + tile * SIDE) * stride + head * head_size + slice * SIDE;
        return {corner, stride, length - tile * SIDE, head_size - slice * SIDE};
    }

    // Of an array with one number for each query.
    INLINE long first_query(int tile) const { return (((long)sample * heads + head) * tiles + tile) * SIDE; }

    // Calls `use(slice)` once the tiles are free, last with the block's own slice.
    template <class Use>
    INLINE void for_slices(Use use) const {
        int next = slice;
        do {
            next = next + 1 == slices ? 0 : next + 1;
            __syncthreads();
            use(next);
        } while (next != slice);
    }
};

// The softmax is taken on the way: when a row meets a higher score, what it has gathered shrinks.
KERNEL(attention_forward, BLOCK)(const T* qkv, Sides sides, float scale, T* y, float* log_totals) {
    await_inputs();
    const Place p(sides, true);
    const Tile<T> queries(0), keys(1), values(2);
    Sums gathered = {};
    float highest[2] = {-INFINITY, -INFINITY}, total[2] = {};
    scale *= LOG2_E;
    for (int other = 0; other <= p.tile; ++other) {
        Sums scores = {};
        p.for_slices([&](int slice) {
            if (other == 0 || p.slices > 1) queries.load(p.in_qkv(qkv, QUERIES, p.tile, slice));
            keys.load(p.in_qkv(qkv, KEYS, other, slice));
            if (slice == p.slice) values.load(p.in_qkv(qkv, VALUES, other, slice));
            await_copies();
            add_dots(scores, queries, keys);
        });
        if (other == p.tile)
            EACH(i, SHARE) scores[i] = column_of(i) > row_of(i) ? -INFINITY : scores[i];
        float top[2] = {-INFINITY, -INFINITY}, shrink[2];
        EACH(i, SHARE) top[which_row(i)] = fmaxf(top[which_row(i)], scores[i]);
        EACH(r, 2) {
            EACH(step, 2) top[r] = fmaxf(top[r], __shfl_xor_sync(WHOLE_WARP, top[r], 1 << step));
            top[r] = fmaxf(highest[r], top[r] * scale);
            shrink[r] = exp2f(highest[r] - top[r]);
            highest[r] = top[r], total[r] *= shrink[r];
        }
        EACH(i, SHARE) {
            scores[i] = exp2f(scores[i] * scale - highest[which_row(i)]);
            total[which_row(i)] += scores[i];
            gathered[i] *= shrink[which_row(i)];
        }
        add_weighted(gathered, scores, values);
    }
    EACH(r, 2) {
        total[r] = sum_lanes(total[r], 4);
        if (p.slice == 0 && threadIdx.x % 4 == 0)
            log_totals[p.first_query(p.tile) + own_row(r)] = highest[r] + log2f(total[r]);
        total[r] = 1.f / total[r];
    }
    EACH(i, SHARE) gathered[i] *= total[which_row(i)];
    p.in_rows(y, p.tile, p.slice).store(gathered, 1.f);
}

// The dot product of one row of two windows. The four lanes that share the row must call it.
INLINE float dot_of_rows(Window<const T> a, Window<const T> b, int row) {
    float total = 0.f;
    for (int first = threadIdx.x % 4 * 8; first < a.columns && row < a.rows; first += 32) {
        const auto lane = a.lane<8>(first);
        const Vec<8> left = lane.load(a.corner, row), right = lane.load(b.corner, row);
        EACH(i, 8) total += left[i] * right[i];
    }
    return sum_lanes(total, 4);
}

// Also leaves `means` for the next kernel: y · dy, which is the mean gradient of a query's weights.
KERNEL(attention_query_gradient, BLOCK)
(const T* qkv, const T* y, const T* dy, const float* log_totals, Sides sides, float scale, float* means, T* dqkv) {
    await_inputs();
    const Place p(sides, true);
    const Tile<T> queries(0), keys(1), values(2), dys(3);
    float log_total[2], mean[2];
    EACH(r, 2) {
        const long query = p.first_query(p.tile) + own_row(r);
        log_total[r] = log_totals[query];
        mean[r] = dot_of_rows(p.in_rows(y, p.tile, 0), p.in_rows(dy, p.tile, 0), own_row(r));
        if (p.slice == 0 && threadIdx.x % 4 == 0) means[query] = mean[r];
    }
    Sums dqueries = {};
    for (int other = 0; other <= p.tile; ++other) {
        Sums scores = {}, back = {};
        p.for_slices([&](int slice) {
            if (other == 0 || p.slices > 1) {
                queries.load(p.in_qkv(qkv, QUERIES, p.tile, slice));
                dys.load(p.in_rows(dy, p.tile, slice));
            }
            keys.load(p.in_qkv(qkv, KEYS, other, slice));
            values.load(p.in_qkv(qkv, VALUES, other, slice));
            await_copies();
            add_dots(scores, queries, keys);
            add_dots(back, dys, values);
        });
        if (other == p.tile)
            EACH(i, SHARE) scores[i] = column_of(i) > row_of(i) ? -INFINITY : scores[i];
        EACH(i, SHARE)
            back[i] = (back[i] - mean[which_row(i)]) * exp2f(scores[i] * (scale * LOG2_E) - log_total[which_row(i)]);
        add_weighted(dqueries, back, keys);
    }
    p.in_qkv(dqkv, QUERIES, p.tile, p.slice).store(dqueries, scale);
}

// Here the rows of the scores are keys, and their columns are queries.
KERNEL(attention_key_value_gradient, BLOCK)
(const T* qkv, const T* dy, const float* log_totals, const float* means, Sides sides, float scale, T* dqkv) {
    await_inputs();
    const Place p(sides, false);
    const Tile<T> queries(0), keys(1), values(2), dys(3);
    // Each lane of a warp fetches the numbers of two queries.
    auto of_column = [](float2 two, int i) { return __shfl_sync(WHOLE_WARP, i % 2 ? two.y : two.x, column_of(i) / 2); };
    Sums dkeys = {}, dvalues = {};
    for (int other = p.tile; other < p.tiles; ++other) {
        const float2 log_total = reinterpret_cast<const float2*>(log_totals + p.first_query(other))[lane_in_warp()],
                     mean = reinterpret_cast<const float2*>(means + p.first_query(other))[lane_in_warp()];
        Sums scores = {}, back = {};
        p.for_slices([&](int slice) {
            if (other == p.tile || p.slices > 1) {
                keys.load(p.in_qkv(qkv, KEYS, p.tile, slice));
                values.load(p.in_qkv(qkv, VALUES, p.tile, slice));
            }
            queries.load(p.in_qkv(qkv, QUERIES, other, slice));
            dys.load(p.in_rows(dy, other, slice));
            await_copies();
            add_dots(scores, keys, queries);
            add_dots(back, values, dys);
        });
        if (other == p.tile)
            EACH(i, SHARE) scores[i] = row_of(i) > column_of(i) ? -INFINITY : scores[i];
        EACH(column, SHARE / 2) {
            const int first = column / 2 * 4 + column % 2;
            const float its_log_total = of_column(log_total, first), its_mean = of_column(mean, first);
            EACH(r, 2) {
                const int i = first + 2 * r;
                scores[i] = exp2f(scores[i] * (scale * LOG2_E) - its_log_total);
                back[i] = (back[i] - its_mean) * scores[i];
            }
        }
        add_weighted(dvalues, scores, dys);
        add_weighted(dkeys, back, queries);
    }
    p.in_qkv(dqkv, KEYS, p.tile, p.slice).store(dkeys, scale);
    p.in_qkv(dqkv, VALUES, p.tile, p.slice).store(dvalues, 1.f);
}
