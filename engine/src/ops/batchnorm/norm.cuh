// The arithmetic of batch norm + SiLU for one thread's channels, which the fused 1×1 products use too.

constexpr int V = VECTOR;
enum Statistic { MEAN, RECIPROCAL, SCALE, SHIFT };

// A norm before its statistics are known. `totals` has the sums of the values and of their squares, each less `pivot`
// if that is not null. Without `totals`, the norm evaluates on its running statistics.
struct Norm {
    const float* totals;
    const T* pivot;
    const float *weight, *bias;
    float *running_mean, *running_variance, *statistics;
    float epsilon, momentum;
};

// What a norm amounts to.
struct Affine {
    Vec<V> scale, shift;

    INLINE float of(const Vec<V>& x, int i) const { return x[i] * scale[i] + shift[i]; }
};

template <class Channels>
INLINE Affine saved_affine(const Channels& lane, const float* statistics) {
    return {lane.load(statistics, SCALE), lane.load(statistics, SHIFT)};
}

// Every thread finishes the statistics of its own channels. One for each channel also `writes` them, and moves the
// running ones.
template <class Channels>
INLINE Affine finish_statistics(const Channels& lane, const Norm& norm, int rows, bool writes) {
    Vec<V> scale = lane.load(norm.weight), shift = lane.load(norm.bias), reciprocal;
    Vec<V> mean = lane.load(norm.totals ? norm.totals : norm.running_mean),
           variance = lane.load(norm.totals ? norm.totals + lane.channels : norm.running_variance);
    // These are loaded with the others, so that the thread that writes does not wait for memory twice.
    Vec<V> moved_mean = lane.fetch_if(writes, norm.running_mean).widen(),
           moved_variance = lane.fetch_if(writes, norm.running_variance).widen();
    if (norm.totals) {
        const Vec<V> pivot = lane.fetch_if(norm.pivot, norm.pivot).widen();
        const float share = 1.f / rows;
        EACH(i, V) {
            const float offset = mean[i] * share;
            mean[i] = pivot[i] + offset, variance[i] = fabsf(variance[i] * share - offset * offset);
        }
    }
    EACH(i, V) {
        reciprocal[i] = rsqrtf(variance[i] + norm.epsilon);
        scale[i] *= reciprocal[i];
        shift[i] -= mean[i] * scale[i];
    }
    if (norm.totals && writes) {
        lane.store(norm.statistics, MEAN, mean), lane.store(norm.statistics, RECIPROCAL, reciprocal);
        lane.store(norm.statistics, SCALE, scale), lane.store(norm.statistics, SHIFT, shift);
        EACH(i, V) {
            moved_mean[i] += norm.momentum * (mean[i] - moved_mean[i]);
            moved_variance[i] += norm.momentum * (variance[i] * (rows / (rows - 1.f)) - moved_variance[i]);
        }
        lane.store(norm.running_mean, 0, moved_mean), lane.store(norm.running_variance, 0, moved_variance);
    }
    return {scale, shift};
}

// A norm in backward, once `totals` has the sums of dz, the gradient before SiLU, and of dz · (x - mean).
struct NormGradient {
    const float *statistics, *totals;
    float *dweight, *dbias;
};

// dx = scale · dz + slope · x + offset.
struct InputGradient {
    Affine affine;
    Vec<V> slope, offset;

    INLINE Vec<V> of(const Vec<V>& x, const Vec<V>& dy) const {
        Vec<V> dx;
        EACH(i, V) dx[i] = affine.scale[i] * dy[i] * silu_slope(affine.of(x, i)) + (slope[i] * x[i] + offset[i]);
        return dx;
    }
};

// One thread for each channel also `writes` the gradients of the norm's weight and bias.
template <class Channels>
INLINE InputGradient finish_gradient(const Channels& lane, const NormGradient& norm, int rows, bool writes) {
    const Vec<V> mean = lane.load(norm.statistics, MEAN), reciprocal = lane.load(norm.statistics, RECIPROCAL);
    const Affine affine = saved_affine(lane, norm.statistics);
    Vec<V> for_bias = lane.load(norm.totals, 0), for_weight = lane.load(norm.totals, 1), slope, offset;
    const float share = 1.f / rows;
    EACH(i, V) {
        for_weight[i] *= reciprocal[i];
        slope[i] = -share * affine.scale[i] * for_weight[i] * reciprocal[i];
        offset[i] = -share * affine.scale[i] * for_bias[i] - slope[i] * mean[i];
    }
    // Unlike a load and a store, an atomic add does not wait for memory.
    if (writes) lane.add_atomically(norm.dweight, 0, for_weight), lane.add_atomically(norm.dbias, 0, for_bias);
    return {affine, slope, offset};
}
