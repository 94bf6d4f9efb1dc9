// Batch norm + SiLU (+ residual). A thread keeps 8 channels and strides over pixels.
//
// Each pass is a kernel that sums into two rows of `totals`, and one in which every thread finishes the statistics of
// its own channels. The kernels that sum read from the last pixel to the first: the end of what was just written is
// still in the cache, and the start will be there for the kernel that follows.

#include "norm.cuh"

using Channels = Lane<V, ALIGNED>;

INLINE bool is_first_of_its_lane() { return blockIdx.x == 0 && threadIdx.y == 0; }

// Sums distances from the first pixel, so that a large mean cannot swamp the variance.
KERNEL(batchnorm_sums, THREADS)(const T* x, int rows, int channels, float* totals) {
    await_inputs();
    const Channels lane(channels);
    Vec<V> sum = {}, squares = {};
    if (lane.active()) {
        const Packed<T, V> pivot = lane.fetch(x);
        for_rows<4>(
            rows, [&](int row) { return lane.fetch(x, rows - 1 - row); },
            [&](int, auto fetched) {
                Vec<V> distance = fetched.widen();
                distance.add(-1.f, pivot.widen());
                sum += distance;
                squares.add(distance, distance);
            });
    }
    add_to_channels(totals, channels, sum);
    add_to_channels(totals + channels, channels, squares);
}

template <class FindAffine>
INLINE void apply(const Channels& lane, const T* x, int rows, FindAffine find_affine, const T* addend, T* y) {
    Affine affine;
    for_rows<4>(
        rows, [&](int row) { return both(lane.fetch(x, row), lane.fetch_if(addend, addend, row)); },
        [&] { affine = find_affine(); },
        [&](int row, auto fetched) {
            Vec<V> in = fetched.first.widen(), out = fetched.second.widen();
            EACH(i, V) out[i] += silu(affine.of(in, i));
            lane.store(y, row, out);
        });
}

KERNEL(batchnorm_forward, THREADS)(const T* x, int rows, int channels, Norm norm, const T* addend, T* y) {
    await_inputs();
    const Channels lane(channels);
    if (!lane.active()) return;
    apply(lane, x, rows, [&] { return finish_statistics(lane, norm, rows, is_first_of_its_lane()); }, addend, y);
}

KERNEL(batchnorm_remake, THREADS)(const T* x, int rows, int channels, const float* statistics, T* y) {
    await_inputs();
    const Channels lane(channels);
    if (lane.active()) apply(lane, x, rows, [&] { return saved_affine(lane, statistics); }, nullptr, y);
}

// The totals of `NormGradient`.
KERNEL(batchnorm_backward_sums, THREADS, 3)
(const T* x, const T* dy, int rows, int channels, const float* statistics, float* totals) {
    await_inputs();
    const Channels lane(channels);
    Vec<V> sum = {}, centred = {};
    if (lane.active()) {
        const Vec<V> mean = lane.load(statistics, MEAN);
        const Affine affine = saved_affine(lane, statistics);
        for_rows<2>(
            rows, [&](int row) { return both(lane.fetch(x, rows - 1 - row), lane.fetch(dy, rows - 1 - row)); },
            [&](int, auto fetched) {
                const Vec<V> in = fetched.first.widen(), out = fetched.second.widen();
                EACH(i, V) {
                    const float dz = out[i] * silu_slope(affine.of(in, i));
                    sum[i] += dz;
                    centred[i] += dz * (in[i] - mean[i]);
                }
            });
    }
    add_to_channels(totals, channels, sum);
    add_to_channels(totals + channels, channels, centred);
}

KERNEL(batchnorm_backward, THREADS)(const T* x, const T* dy, int rows, int channels, NormGradient norm, T* dx) {
    await_inputs();
    const Channels lane(channels);
    if (!lane.active()) return;
    InputGradient gradient;
    for_rows<2>(
        rows, [&](int row) { return both(lane.fetch(x, row), lane.fetch(dy, row)); },
        [&] { gradient = finish_gradient(lane, norm, rows, is_first_of_its_lane()); },
        [&](int row, auto fetched) {
            lane.store(dx, row, gradient.of(fetched.first.widen(), fetched.second.widen()));
        });
}
