// A narrow 1×1 product in HALF_PRECISION only, with the batch norm before it or after it. The weight stays in shared
// memory while a block strides over tiles of rows, and a tile is fetched while the one before it is multiplied.
//
// Each kernel is compiled for at most INPUTS and OUTPUTS channels. Both real counts are multiples of 8.

#include "../batchnorm/norm.cuh"
#include "product.cuh"

struct Sides {
    int rows, inputs, outputs;
};

// The rows of a tile that a thread moves, always for the same 8 channels.
template <int ROWS, int COLUMNS>
struct Mover {
    static constexpr int LANES = COLUMNS / V, APART = THREADS / LANES, COUNT = (ROWS + APART - 1) / APART;
    using Vector = Packed<T, V>;
    struct Fetched {
        Vector at[COUNT];
    };

    Lane<V, true> lane;
    int rows;

    INLINE Mover(int rows, int channels) : lane(channels, threadIdx.x % LANES * V), rows(rows) {}

    static INLINE int row(int i) { return threadIdx.x / LANES + i * APART; }
    INLINE bool has(int top, int i) const { return lane.active() && top + row(i) < rows; }
    INLINE bool is_first_of_its_lane() const { return lane.active() && row(0) == 0; }

    // Zeros, if `from` is null.
    INLINE Fetched fetch(const T* from, int top) const {
        Fetched out;
        EACH(i, COUNT) out.at[i] = lane.fetch_if(from && has(top, i), from, top + row(i));
        return out;
    }

    INLINE void put(Matrix<ROWS, COLUMNS>& to, int i, const Vector& values) const {
        if (ROWS >= APART || row(i) < ROWS) values.write(&to.at[row(i)][lane.first]);
    }

    INLINE Vec<V> get(const Matrix<ROWS, COLUMNS>& from, int i) const {
        return Vector::read(&from.at[row(i)][lane.first]).widen();
    }

    INLINE void put_all(Matrix<ROWS, COLUMNS>& to, const Fetched& fetched) const {
        EACH(i, COUNT) put(to, i, fetched.at[i]);
    }

    // Puts the values through a norm and SiLU on their way, and returns the slopes of SiLU.
    INLINE Fetched put_activated(Matrix<ROWS, COLUMNS>& to, const Fetched& fetched, const Affine& affine) const {
        Fetched slopes;
        EACH(i, COUNT) {
            Vec<V> values = fetched.at[i].widen(), slope;
            EACH(c, V) {
                const float normed = affine.of(values, c);
                values[c] = silu(normed), slope[c] = silu_slope(normed);
            }
            put(to, i, Vector::narrow(values));
            slopes.at[i] = Vector::narrow(slope);
        }
        return slopes;
    }

    // Adds each thread's `values` to its channels of `totals`, by way of a matrix that no thread needs any more. Every
    // thread of the block must call it.
    INLINE void add_to_totals(float* totals, const Vec<V>& values, Matrix<ROWS, COLUMNS>& spare) const {
        static_assert(sizeof(spare) >= WARPS * COLUMNS * sizeof(float));
        auto& of_warp = reinterpret_cast<float (&)[WARPS][COLUMNS]>(spare);
        Vec<V> sum = values;
        for (int distance = LANES; distance < 32; distance *= 2)
            EACH(c, V) sum[c] += __shfl_xor_sync(WHOLE_WARP, sum[c], distance);
        __syncthreads();
        if (threadIdx.x % 32 < LANES) Packed<float, V>::narrow(sum).write(&of_warp[threadIdx.x / 32][lane.first]);
        __syncthreads();
        if (threadIdx.x >= lane.channels) return;
        float total = 0.f;
        EACH(warp, WARPS) total += of_warp[warp][threadIdx.x];
        atomicAdd(totals + threadIdx.x, total);
    }
};

// In shared memory, a struct of floats for each of a tile's lanes. A thread reaches that of its own lane.
template <class Value, int LANES>
struct ByLane {
    // The padding is against bank conflicts.
    struct alignas(16) Padded {
        Value value;
        float padding[4];
    } of_lane[LANES];

    INLINE void put(const Value& value) { of_lane[threadIdx.x % LANES].value = value; }
    INLINE Value get() const { return of_lane[threadIdx.x % LANES].value; }
};

// y = x × weightᵀ + bias + addend, where `addend` may be `y`. If `before` has statistics, x first goes through that
// norm and SiLU. `totals` gets the sums of y and of its squares, for a norm that follows.
#define FORWARD_INPUTS \
    Sides s, const T *x, Norm before, const T *weight, const T *bias, const T *addend, T *y, float *totals

template <int INPUTS, int OUTPUTS>
INLINE void forward(FORWARD_INPUTS) {
    constexpr int ROWS = FORWARD_TILE_VALUES / (INPUTS > OUTPUTS ? INPUTS : OUTPUTS);
    __shared__ Matrix<OUTPUTS, INPUTS> staged_weight;
    __shared__ Matrix<ROWS, INPUTS> staged_x;
    __shared__ Matrix<ROWS, OUTPUTS> staged_y;
    const Mover<ROWS, INPUTS> in(s.rows, s.inputs);
    const Mover<ROWS, OUTPUTS> out(s.rows, s.outputs);
    const Mover<OUTPUTS, INPUTS> of_weight(s.outputs, s.inputs);
    const int first_top = blockIdx.x * ROWS, step = gridDim.x * ROWS;
    auto next_x = in.fetch(x, first_top);
    auto next_addend = out.fetch(addend, first_top);
    const auto biases = out.lane.fetch_if(bias && out.lane.active(), bias);
    const auto weights = of_weight.fetch(weight, 0);
    Affine affine = {};
    if (before.statistics && in.lane.active())
        affine = finish_statistics(in.lane, before, s.rows, blockIdx.x == 0 && in.is_first_of_its_lane());
    of_weight.put_all(staged_weight, weights);

    Vec<V> sum = {}, squares = {};
    for (int top = first_top; top < s.rows; top += step) {
        if (before.statistics) {
            in.put_activated(staged_x, next_x, affine);
        } else {
            in.put_all(staged_x, next_x);
        }
        next_x = in.fetch(x, top + step);
        __syncthreads();
        Product<ROWS, OUTPUTS> product;
        product.template add<INPUTS>(along_rows(staged_x), along_rows(staged_weight));
        product.write(staged_y);
        __syncthreads();
        EACH(i, out.COUNT) {
            if (!out.has(top, i)) continue;
            Vec<V> values = out.get(staged_y, i);
            if (bias || addend) values += biases.widen(), values += next_addend.at[i].widen();
            out.lane.store(y, top + out.row(i), values);
            sum += values;
            squares.add(values, values);
        }
        if (addend) next_addend = out.fetch(addend, top + step);
    }
    if (!totals) return;
    out.add_to_totals(totals, sum, staged_y);
    out.add_to_totals(totals + s.outputs, squares, staged_y);
}

// The gradients of the weight, the bias and x, from one reading of dy and x. `so_far` is added to dx, and may be it.
//
// If `y` is not null, the norm `after` and SiLU followed it, and `dy` is the gradient of their output. If
// `statistics_before` is not null, x went through that norm and SiLU. Then dx is the gradient of their output, and
// `totals_before` gets the sums that `NormGradient` needs.
#define BACKWARD_INPUTS                                                                               \
    Sides s, const T *dy, const T *y, NormGradient after, const T *x, const float *statistics_before, \
        float *totals_before, const T *weight, const T *so_far, T *dx, float *dweight, float *dbias

template <int INPUTS, int OUTPUTS>
INLINE void backward(BACKWARD_INPUTS) {
    constexpr int ROWS = BACKWARD_TILE_VALUES / (INPUTS > OUTPUTS ? INPUTS : OUTPUTS);
    __shared__ Matrix<OUTPUTS, INPUTS> staged_weight;
    __shared__ Matrix<ROWS, INPUTS> staged_x, staged_dx;
    __shared__ Matrix<ROWS, OUTPUTS> staged_dy;
    // Each lane's part of the two norms. There is no room for these in registers.
    __shared__ ByLane<InputGradient, OUTPUTS / V> through_after;
    __shared__ ByLane<Affine, INPUTS / V> affine_before;
    const Mover<ROWS, INPUTS> in(s.rows, s.inputs);
    const Mover<ROWS, OUTPUTS> out(s.rows, s.outputs);
    const Mover<OUTPUTS, INPUTS> of_weight(s.outputs, s.inputs);
    const int first_top = blockIdx.x * ROWS, step = gridDim.x * ROWS;
    auto next_dy = out.fetch(dy, first_top), next_y = out.fetch(y, first_top);
    auto next_x = in.fetch(x, first_top);
    const auto weights = of_weight.fetch(weight, 0);
    if (y && out.is_first_of_its_lane()) through_after.put(finish_gradient(out.lane, after, s.rows, blockIdx.x == 0));
    if (statistics_before && in.row(0) == 0)
        affine_before.put(in.lane.active() ? saved_affine(in.lane, statistics_before) : Affine{});
    of_weight.put_all(staged_weight, weights);
    __syncthreads();

    Product<OUTPUTS, INPUTS> for_weight;
    Vec<V> for_bias = {};
    // Of dz, the gradient before SiLU, and of dz · x.
    Vec<V> sum = {}, weighted = {};
    for (int top = first_top; top < s.rows; top += step) {
        if (y) {
            const InputGradient gradient = through_after.get();
            EACH(i, out.COUNT) {
                const Vec<V> values = gradient.of(next_y.at[i].widen(), next_dy.at[i].widen());
                next_dy.at[i] = out.has(top, i) ? Packed<T, V>::narrow(values) : Packed<T, V>{};
            }
        }
        out.put_all(staged_dy, next_dy);
        if (dbias)
            EACH(i, out.COUNT) for_bias += next_dy.at[i].widen();
        next_dy = out.fetch(dy, top + step);
        if (y) next_y = out.fetch(y, top + step);

        // A norm before the product leaves its slopes for later. Without one, there may be a gradient so far.
        const auto own_x = next_x;
        decltype(next_x) slopes_or_so_far;
        if (statistics_before) {
            slopes_or_so_far = in.put_activated(staged_x, own_x, affine_before.get());
        } else {
            in.put_all(staged_x, own_x);
            slopes_or_so_far = in.fetch(so_far, top);
        }
        next_x = in.fetch(x, top + step);
        __syncthreads();

        Product<ROWS, INPUTS> for_x;
        for_x.template add<OUTPUTS>(along_rows(staged_dy), down_columns(staged_weight));
        for_x.write(staged_dx);
        for_weight.template add<ROWS>(down_columns(staged_dy), down_columns(staged_x));
        __syncthreads();

        EACH(i, in.COUNT) {
            if (!in.has(top, i)) continue;
            Vec<V> values = in.get(staged_dx, i);
            if (statistics_before) {
                Vec<V> dz = slopes_or_so_far.at[i].widen();
                EACH(c, V) dz[c] *= values[c];
                sum += dz;
                weighted.add(dz, own_x.at[i].widen());
            } else {
                values += slopes_or_so_far.at[i].widen();
            }
            in.lane.store(dx, top + in.row(i), values);
        }
    }
    for_weight.for_each_sum([&](int output, int input, Vec<2> pair) {
        if (output < s.outputs && input < s.inputs)
            Lane<2, true>(s.inputs, input).add_atomically(dweight, output, pair);
    });
    if (dbias) out.add_to_totals(dbias, for_bias, staged_dy);
    if (!statistics_before) return;
    const Vec<V> mean = in.lane.fetch_if(in.lane.active(), statistics_before, MEAN).widen();
    EACH(c, V) weighted[c] -= mean[c] * sum[c];
    in.add_to_totals(totals_before, sum, staged_x);
    in.add_to_totals(totals_before + s.inputs, weighted, staged_x);
}

#define POINTWISE(INPUTS, OUTPUTS)                                                                                   \
    KERNEL(pointwise_forward_##INPUTS##_to_##OUTPUTS, THREADS, 2)(FORWARD_INPUTS) {                                  \
        await_inputs();                                                                                              \
        forward<INPUTS, OUTPUTS>(s, x, before, weight, bias, addend, y, totals);                                     \
    }                                                                                                                \
    KERNEL(pointwise_backward_##INPUTS##_to_##OUTPUTS, THREADS, 2)(BACKWARD_INPUTS) {                                \
        await_inputs();                                                                                              \
        backward<INPUTS, OUTPUTS>(s, dy, y, after, x, statistics_before, totals_before, weight, so_far, dx, dweight, \
                                  dbias);                                                                            \
    }

POINTWISE(32, 32)
POINTWISE(32, 64)
POINTWISE(64, 32)
POINTWISE(64, 64)
POINTWISE(64, 128)
POINTWISE(128, 64)
