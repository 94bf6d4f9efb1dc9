// Depthwise 3×3 convolution. A block keeps a slab of channels, and strides over tiles of pixels. It copies a tile and
// its halo to shared memory, all at once. Then each thread goes down one column (y), with the weights of its own
// channels (x) in registers. A row of channels is ALIGNED if it is made of whole copies.

constexpr int V = COMPUTED_BYTES / sizeof(T), SLAB = SLAB_BYTES / sizeof(T), COPIED = COPIED_BYTES / sizeof(T);
using Channels = Lane<V, ALIGNED>;
static_assert(SLAB / V * TILE_COLUMNS == THREADS && SLAB == 4 * COPIED);

using Tile = ImageTile<TILE_ROWS, TILE_COLUMNS>;

struct Sides {
    int batch, height, width, channels;
    INLINE int tiles() const { return Tile::count(batch, height, width); }
};

// Writes the thread's column of a tile.
INLINE void store_column(const Tile& tile, const Channels& lane, T* to, const Vec<V> (&column)[TILE_ROWS]) {
    if (!lane.active() || !tile.has(0, threadIdx.y)) return;
    auto store = [&](int row) { lane.store(to, tile.pixel(row, threadIdx.y), column[row]); };
    // Most tiles are whole, and need no test for each row.
    if (tile.has(TILE_ROWS - 1, 0)) {
        EACH(row, TILE_ROWS) store(row);
    } else {
        EACH(row, TILE_ROWS)
            if (tile.has(row, 0)) store(row);
    }
}

// The block's slab of a tile and of HALO pixels around it.
template <int HALO>
struct alignas(16) Staged {
    T slabs[TILE_ROWS + 2 * HALO][TILE_COLUMNS + 2 * HALO][SLAB];

    // The values are there after `await_copies`.
    INLINE void copy(const Tile& tile, const T* from, int channels) {
        const int offset = thread_in_block() % 4 * COPIED;
        const Lane<COPIED, ALIGNED> lane(channels, blockIdx.y * SLAB + offset);
        tile.copy<HALO, THREADS>(lane, from, [&](int row, int column) { return &slabs[row][column][offset]; });
    }

    // The thread's channels, `across` columns from its own.
    INLINE Vec<V> at(int row, int across = 0) const {
        return Packed<T, V>::read(&slabs[row + HALO][threadIdx.y + HALO + across][threadIdx.x * V]).widen();
    }
};

// Goes down the thread's column and reads each value once. It calls `visit(row, tap, values)` for each tap that the
// value lies under.
template <class Visit>
INLINE void down_column(const Staged<1>& staged, Visit visit) {
    EACH(r, TILE_ROWS + 2)
        EACH(c, 3) {
            const Vec<V> values = staged.at(r - 1, c - 1);
            EACH(up, 3)
                if (r >= up && r - up < TILE_ROWS) visit(r - up, 3 * up + c, values);
        }
}

struct Weights {
    Vec<V> of_tap[9];

    INLINE Weights(const Channels& lane, const float* weights) {
        EACH(tap, 9) of_tap[tap] = lane.fetch_if(lane.active(), weights, tap).widen();
    }
};

// With a bias, SiLU follows. With `dy` too, the result is the gradient before SiLU, and `out` may be `dy`.
KERNEL(depthwise_forward, THREADS, 4)(const T* x, Sides s, const float* weight, const float* biases, const T* dy,
                                      T* out) {
    await_inputs();
    __shared__ Staged<1> staged_x;
    __shared__ Staged<0> staged_dy;
    const Channels lane(s.channels);
    const Weights weights(lane, weight);
    const Vec<V> bias = lane.fetch_if(biases && lane.active(), biases).widen();
    for (int index = blockIdx.x; index < s.tiles(); index += gridDim.x) {
        const Tile tile(s.height, s.width, index);
        staged_x.copy(tile, x, s.channels);
        if (dy) staged_dy.copy(tile, dy, s.channels);
        await_copies();
        Vec<V> sums[TILE_ROWS];
        EACH(row, TILE_ROWS) sums[row] = bias;
        down_column(staged_x,
                    [&](int row, int tap, const Vec<V>& values) { sums[row].add(values, weights.of_tap[tap]); });
        if (dy) {
            EACH(row, TILE_ROWS)
                EACH(i, V) sums[row][i] = staged_dy.at(row)[i] * silu_slope(sums[row][i]);
        } else if (biases) {
            EACH(row, TILE_ROWS)
                EACH(i, V) sums[row][i] = silu(sums[row][i]);
        }
        store_column(tile, lane, out, sums);
        __syncthreads();
    }
}

// Both gradients come from one window of dy: dx through the mirrored weights, and the weights' through x.
KERNEL(depthwise_backward, THREADS, 2)
(const T* x, const T* dy, Sides s, const float* weight, const T* so_far, T* dx, float* dweight, float* dbias) {
    await_inputs();
    __shared__ Staged<1> staged_dy;
    __shared__ Staged<0> staged_x, staged_so_far;
    const Channels lane(s.channels);
    const Weights weights(lane, weight);
    Vec<V> for_weight[9] = {}, for_bias = {};
    for (int index = blockIdx.x; index < s.tiles(); index += gridDim.x) {
        const Tile tile(s.height, s.width, index);
        staged_dy.copy(tile, dy, s.channels);
        staged_x.copy(tile, x, s.channels);
        if (so_far) staged_so_far.copy(tile, so_far, s.channels);
        await_copies();
        Vec<V> sums[TILE_ROWS] = {}, centres[TILE_ROWS];
        if (so_far)
            EACH(row, TILE_ROWS) sums[row] = staged_so_far.at(row);
        down_column(staged_dy, [&](int row, int mirrored, const Vec<V>& values) {
            if (mirrored == 0) centres[row] = staged_x.at(row);
            if (mirrored == 4) for_bias += values;
            sums[row].add(values, weights.of_tap[8 - mirrored]);
            for_weight[8 - mirrored].add(values, centres[row]);
        });
        store_column(tile, lane, dx, sums);
        __syncthreads();
    }

    // The nine taps and the bias are summed in two halves, since each sum takes two barriers.
    EACH(half, 2) {
        Vec<5 * V> five;
        EACH(n, 5)
            EACH(i, V) five[n * V + i] = 5 * half + n < 9 ? for_weight[5 * half + n][i] : for_bias[i];
        sum_down_block(five, [&](int column, float total) {
            const int tap = 5 * half + column / V % 5, channel = blockIdx.y * SLAB + column / (5 * V) * V + column % V;
            float* gradient = tap < 9 ? dweight + tap * s.channels : dbias;
            if (gradient && channel < s.channels) atomicAdd(gradient + channel, total);
        });
    }
}
