// Dice, cross-entropy and focal loss. A thread takes whole pixels and loops over their classes.

constexpr int PIXELS = PIXELS_PER_THREAD;

struct Sides {
    int batch, pixels, classes;
    INLINE int sums_per_image() const { return 2 * classes + 1; }

    // The same sides, if there is one class. Code that is given these is compiled without its loops over classes.
    INLINE Sides with_one_class() const { return {batch, pixels, 1}; }
};

struct Terms {
    float dice, entropy, focal, smoothing;
};

// With one class, the softmax is over that logit and an unseen zero, which makes it a sigmoid.
struct Pixel {
    const T* z;
    int classes;
    float mask, highest, total;

    INLINE Pixel() {}

    INLINE Pixel(const T* logits, const float* masks, int classes, long pixel)
        : z(logits + pixel * classes), classes(classes), mask(masks[pixel]) {
        highest = classes == 1 ? 0.f : float(z[0]);
        for (int k = 0; k < classes; ++k) highest = fmaxf(highest, float(z[k]));
        total = classes == 1 ? expf(-highest) : 0.f;
        for (int k = 0; k < classes; ++k) total += expf(float(z[k]) - highest);
    }

    INLINE float probability(int k) const { return __fdividef(expf(float(z[k]) - highest), total); }
    INLINE float target(int k) const { return classes == 1 ? mask : float(int(mask) == k); }
    // A class that the model lacks gives a loss that is not a number.
    INLINE float own() const { return unsigned(int(mask)) < classes ? float(z[int(mask)]) : nanf(""); }
    INLINE float entropy() const { return logf(total) + (highest - (classes == 1 ? float(z[0]) * mask : own())); }
};

// Every thread of the block must call it.
INLINE float sum_block(float value) {
    __shared__ float of_warp[THREADS / 32];
    value = sum_lanes(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return sum_lanes(of_warp[threadIdx.x % (THREADS / 32)], THREADS / 32);
}

INLINE void add_to_sums(const T* logits, const float* masks, Sides s, Terms terms, float* sums) {
    const int blocks = ceil_div(s.pixels, THREADS * PIXELS), image = blockIdx.x / blocks;
    const int first = blockIdx.x % blocks * THREADS * PIXELS + threadIdx.x;
    auto exists = [&](int i) { return first + i * THREADS < s.pixels; };
    auto add = [&](int index, float value) {
        value = sum_block(value);
        if (threadIdx.x == 0) atomicAdd(sums + (long)image * s.sums_per_image() + index, value);
    };
    Pixel pixels[PIXELS];
    // The last pixel stands in for those past it, so that no branch lies between the loads.
    EACH(i, PIXELS)
        pixels[i] = Pixel(logits, masks, s.classes, (long)image * s.pixels + min(first + i * THREADS, s.pixels - 1));
    float own_terms = 0.f;
    EACH(i, PIXELS)
        if (exists(i)) {
            const float entropy = pixels[i].entropy(), miss = 1.f - expf(-entropy);
            own_terms += entropy * (terms.entropy + terms.focal * miss * miss);
        }
    add(2 * s.classes, own_terms);
    for (int k = 0; k < s.classes; ++k) {
        float overlap = 0.f, total = 0.f;
        EACH(i, PIXELS)
            if (exists(i)) {
                const float probability = pixels[i].probability(k), target = pixels[i].target(k);
                overlap += probability * target, total += probability + target;
            }
        add(k, overlap), add(s.classes + k, total);
    }
}

// A block takes 2048 pixels of one image. `sums` starts at zero.
KERNEL(loss_sums, THREADS)(const T* logits, const float* masks, Sides s, Terms terms, float* sums) {
    await_inputs();
    if (s.classes == 1) add_to_sums(logits, masks, s.with_one_class(), terms, sums);
    else add_to_sums(logits, masks, s, terms, sums);
}

// One block.
KERNEL(loss_total, THREADS)(const float* sums, Sides s, Terms terms, float* loss) {
    await_inputs();
    float total = 0.f;
    FOR_FLAT(index, (long)s.batch * s.classes) {
        const float* of_image = sums + index / s.classes * s.sums_per_image();
        const int k = index % s.classes;
        total += terms.dice *
                 (1.f - (2.f * of_image[k] + terms.smoothing) / (of_image[s.classes + k] + terms.smoothing)) /
                 s.classes;
        if (k == 0) total += of_image[2 * s.classes] / s.pixels;
    }
    total = sum_block(total);
    if (threadIdx.x == 0) *loss = total / s.batch;
}

INLINE void write_gradient(const T* logits, const float* masks, Sides s, Terms terms, const float* sums,
                           const float* dloss, T* dlogits) {
    const float scale = *dloss / s.batch;
    FOR_FLAT(index, (long)s.batch * s.pixels) {
        const Pixel pixel(logits, masks, s.classes, index);
        const float* of_image = sums + long(unsigned(index) / s.pixels) * s.sums_per_image();
        auto dprobability = [&](int k) {
            const float above = 2.f * of_image[k] + terms.smoothing, below = of_image[s.classes + k] + terms.smoothing;
            return terms.dice * (above / below - 2.f * pixel.target(k)) / (below * s.classes);
        };
        const float entropy = pixel.entropy(), miss = 1.f - expf(-entropy);
        const float dentropy = (terms.entropy + terms.focal * miss * (miss + 2.f * (1.f - miss) * entropy)) / s.pixels;
        float expected = 0.f;
        for (int k = 0; k < s.classes; ++k) expected += pixel.probability(k) * dprobability(k);
        for (int k = 0; k < s.classes; ++k) {
            const float probability = pixel.probability(k);
            dlogits[index * s.classes + k] =
                T(scale * (probability * (dprobability(k) - expected) + dentropy * (probability - pixel.target(k))));
        }
    }
}

KERNEL(loss_backward, THREADS)(const T* logits, const float* masks, Sides s, Terms terms, const float* sums,
                               const float* dloss, T* dlogits) {
    await_inputs();
    if (s.classes == 1) write_gradient(logits, masks, s.with_one_class(), terms, sums, dloss, dlogits);
    else write_gradient(logits, masks, s, terms, sums, dloss, dlogits);
}
