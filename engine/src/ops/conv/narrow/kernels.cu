// A dense 3×3 convolution with stride 1 on tensor cores, in HALF_PRECISION only. A block keeps one slab of the channels
// that it writes (y) and strides over tiles of pixels (x). Both counts of channels are multiples of 8.
//
// A row of a tile is one operand of a product. It is loaded once for each shift across, and serves three taps.

using Tile = ImageTile<TILE, TILE>;
constexpr int WARPS = BLOCK / 32, ROWS_OF_A_WARP = TILE / WARPS, COPIED = 8;
static_assert(TILE == 16 && SLAB == 32 && WARPS == 4, "the sizes of a warp's product fix these");

struct Sides {
    int batch, height, width, inputs, outputs;
    INLINE int tiles() const { return Tile::count(batch, height, width); }
};

// Slabs of channels in shared memory. Their runs of eight are shuffled by the column, against bank conflicts.
template <int ROWS, int COLUMNS>
struct alignas(128) Slabs {
    T values[ROWS][COLUMNS][SLAB];

    INLINE T* at(int row, int column, int channel) { return &values[row][column][channel ^ (column / 2 % 4 * COPIED)]; }
};
using Window = Slabs<TILE + 2, TILE + 2>;
// By tap, output and input.
using Weights = Slabs<9, SLAB>;
static_assert(sizeof(Window) == WINDOW_BYTES && sizeof(Weights) == WEIGHT_BYTES);

// The channels of a slab that the thread copies.
INLINE int copied_channel() { return threadIdx.x % 4 * COPIED; }
INLINE Lane<COPIED, true> copied_lane(int channels, int slab) { return {channels, slab * SLAB + copied_channel()}; }

template <int HALO, int SIDE>
INLINE void copy_tile(Slabs<SIDE, SIDE>& to, const Tile& tile, const T* from, int channels, int slab) {
    auto place = [&](int row, int column) { return to.at(row, column, copied_channel()); };
    tile.copy<HALO, BLOCK>(copied_lane(channels, slab), from, place);
}

INLINE void copy_weights(Weights& to, const T* weight, Sides s, int output_slab, int input_slab) {
    const auto lane = copied_lane(s.inputs, input_slab);
    const int in_slab = threadIdx.x / 4, output = output_slab * SLAB + in_slab;
    EACH(tap, 9)
        copy_to_shared(to.at(tap, in_slab, copied_channel()), lane, lane.active() && output < s.outputs, weight,
                       output * 9 + tap);
}

// A warp's rows of a tile, for a slab of channels.
using Sums = Vec<4>[ROWS_OF_A_WARP][SLAB / 8];

INLINE int warp_top() { return threadIdx.x / 32 * ROWS_OF_A_WARP; }

// BACKWARD, the taps are mirrored, and the product sums over the weights' outputs.
template <bool BACKWARD>
INLINE void add_slab(Sums& sums, Window& window, Weights& weights) {
    EACH(across, 3)
        EACH(step, SLAB / 16) {
            const int depth = 16 * step;
            Fragment rows[ROWS_OF_A_WARP + 2];
            EACH(row, ROWS_OF_A_WARP + 2) {
                rows[row] = load_fragment<false>(
                    LEFT, [&](int column, int k) { return window.at(warp_top() + row, across + column, depth + k); });
            }
            EACH(down, 3)
                EACH(half, 2) {
                    const int tap = 3 * down + across, first = 16 * half;
                    const Fragment right = load_fragment<BACKWARD>(RIGHT, [&](int n, int k) {
                        return BACKWARD ? weights.at(8 - tap, depth + k, first + n)
                                        : weights.at(tap, first + n, depth + k);
                    });
                    EACH(row, ROWS_OF_A_WARP)
                        EACH(j, 2) multiply_add<T>(sums[row][2 * half + j], rows[row + down], right, j);
                }
        }
}

// Writes a warp's rows by way of its part of the window, which no warp may still be reading.
INLINE void store_sums(const Sums& sums, Window& window, const Tile& tile, T* to, int channels) {
    EACH(row, ROWS_OF_A_WARP)
        EACH(j, SLAB / 8)
            for_each_pair(sums[row][j], [&](int column, int channel, Vec<2> pair) {
                Packed<T, 2>::narrow(pair).write(window.at(warp_top() + row, column, 8 * j) + channel);
            });
    __syncwarp();
    const auto lane = copied_lane(channels, blockIdx.y);
    EACH(i, ROWS_OF_A_WARP)
        EACH(half, 2) {
            const int row = warp_top() + i, column = 8 * half + threadIdx.x % 32 / 4;
            const auto values = Packed<T, COPIED>::read(window.at(row, column, copied_channel()));
            if (lane.active() && tile.has(row, column)) values.write(lane.address(to, tile.pixel(row, column)));
        }
}

// The output from the input or, BACKWARD, the input's gradient from the output's.
template <bool BACKWARD>
INLINE void convolve(Sides s, const T* from, const T* weight, T* to) {
    extern __shared__ Window dynamic[];
    Window& window = dynamic[0];
    Weights* weights = reinterpret_cast<Weights*>(dynamic + 1);
    const int read_channels = BACKWARD ? s.outputs : s.inputs, slabs = ceil_div(read_channels, SLAB);
    for (int slab = 0; slab < slabs; ++slab)
        copy_weights(weights[slab], weight, s, BACKWARD ? slab : blockIdx.y, BACKWARD ? blockIdx.y : slab);
    for (int index = blockIdx.x; index < s.tiles(); index += gridDim.x) {
        const Tile tile(s.height, s.width, index);
        Sums sums = {};
#pragma unroll 1
        for (int slab = 0; slab < slabs; ++slab) {
            copy_tile<1>(window, tile, from, read_channels, slab);
            await_copies();
            add_slab<BACKWARD>(sums, window, weights[slab]);
            __syncthreads();
        }
        store_sums(sums, window, tile, to, BACKWARD ? s.inputs : s.outputs);
        __syncthreads();
    }
}

// A block takes one slab of inputs (y) and one of outputs (z), and each of its warps a quarter of each tap.
INLINE void add_weight_gradient(Sides s, const T* x, const T* dy, float* dweight) {
    __shared__ Window window;
    __shared__ Slabs<TILE, TILE> staged_dy;
    const int warp = threadIdx.x / 32, first_output = warp / 2 * 16, first_input = warp % 2 * 16;
    Vec<4> sums[9][2] = {};
    for (int index = blockIdx.x; index < s.tiles(); index += gridDim.x) {
        const Tile tile(s.height, s.width, index);
        copy_tile<1>(window, tile, x, s.inputs, blockIdx.y);
        copy_tile<0>(staged_dy, tile, dy, s.outputs, blockIdx.z);
        await_copies();
        Fragment dy_rows[TILE];
        EACH(row, TILE + 2) {
            if (row < TILE)
                dy_rows[row] =
                    load_fragment<true>(LEFT, [&](int n, int k) { return staged_dy.at(row, k, first_output + n); });
            EACH(across, 3) {
                const Fragment right = load_fragment<true>(
                    RIGHT, [&](int n, int k) { return window.at(row, across + k, first_input + n); });
                EACH(down, 3)
                    if (row >= down && row - down < TILE)
                        EACH(j, 2) multiply_add<T>(sums[3 * down + across][j], dy_rows[row - down], right, j);
            }
        }
        __syncthreads();
    }
    EACH(tap, 9)
        EACH(j, 2)
            for_each_pair(sums[tap][j], [&](int row, int column, Vec<2> pair) {
                const int output = blockIdx.z * SLAB + first_output + row;
                const Lane<2, true> lane(s.inputs, blockIdx.y * SLAB + first_input + 8 * j + column);
                if (output < s.outputs && lane.active()) lane.add_atomically(dweight, output * 9 + tap, pair);
            });
}

KERNEL(narrow_conv_forward, BLOCK, 3)(Sides s, const T* x, const T* weight, T* y) {
    await_inputs();
    convolve<false>(s, x, weight, y);
}

KERNEL(narrow_conv_input_gradient, BLOCK, 3)(Sides s, const T* dy, const T* weight, T* dx) {
    await_inputs();
    convolve<true>(s, dy, weight, dx);
}

KERNEL(narrow_conv_weight_gradient, BLOCK, 3)(Sides s, const T* x, const T* dy, float* dweight) {
    await_inputs();
    add_weight_gradient(s, x, dy, dweight);
}
