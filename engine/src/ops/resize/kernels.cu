// Bilinear resizing, alone and inside a decoder's join. A thread keeps 8 channels and strides over the pixels that
// it writes. Backward gathers rather than scatters, so it needs no atomics.

constexpr int V = VECTOR;
using Channels = Lane<V, ALIGNED>;
enum Mode { NONE, GATE, AFFINE };

// The two input pixels that an output pixel lies between, along one axis.
struct Between {
    int before, after;
    float share;

    INLINE Between(int at, float step, int inputs) {
        const float place = fmaxf((at + 0.5f) * step - 0.5f, 0.f);
        before = min(int(place), inputs - 1), after = min(before + 1, inputs - 1), share = place - before;
    }

    INLINE float weight_of(int input) const {
        return (before == input ? 1.f - share : 0.f) + (after == input ? share : 0.f);
    }
};

struct Geometry {
    int batch, height, width, out_height, out_width, channels;
    INLINE int out_pixels() const { return batch * out_height * out_width; }
    INLINE float step_down() const { return float(height) / out_height; }
    INLINE float step_along() const { return float(width) / out_width; }
};

struct Sample {
    int pixel[4];
    float weight[4];

    INLINE Sample(Geometry g, unsigned out_pixel) {
        const unsigned line = out_pixel / g.out_width, image = line / g.out_height;
        const Between down(line - image * g.out_height, g.step_down(), g.height);
        const Between along(out_pixel - line * g.out_width, g.step_along(), g.width);
        EACH(corner, 4) {
            pixel[corner] = (image * g.height + (corner / 2 ? down.after : down.before)) * g.width +
                            (corner % 2 ? along.after : along.before);
            weight[corner] =
                (corner / 2 ? down.share : 1.f - down.share) * (corner % 2 ? along.share : 1.f - along.share);
        }
    }

    template <int WIDTH>
    INLINE Vec<WIDTH> of(const Lane<WIDTH, ALIGNED>& lane, const T* x) const {
        Vec<WIDTH> sum = {};
        EACH(corner, 4) sum.add(weight[corner], lane.load(x, pixel[corner]));
        return sum;
    }
};

// Logits often have one or two channels, for which a whole vector's work would be wasted.
constexpr int NARROW = 2;
INLINE bool is_narrow(Geometry g) { return !ALIGNED && g.channels <= NARROW; }

template <int WIDTH>
INLINE void resize(const T* x, Geometry g, T* y) {
    const Lane<WIDTH, ALIGNED> lane(g.channels);
    if (!lane.active()) return;
    FOR_ITEMS(pixel, g.out_pixels()) lane.store(y, pixel, Sample(g, pixel).of(lane, x));
}

KERNEL(resize_forward, THREADS)(const T* x, Geometry g, T* y) {
    await_inputs();
    if (is_narrow(g)) resize<NARROW>(x, g, y);
    else resize<V>(x, g, y);
}

// The outputs that read an input pixel lie within one input step of it.
INLINE int2 readers(int input, int inputs, int outputs) {
    const float ratio = float(outputs) / inputs;
    return make_int2(max(int(ceilf((input - 0.5f) * ratio - 0.5f)), 0),
                     min(int((input + 1.5f) * ratio - 0.5f), outputs - 1));
}

template <int WIDTH>
INLINE void gather(const T* dy, int dy_channels, Geometry g, T* dx, int dx_channels) {
    const Lane<WIDTH, ALIGNED> lane(g.channels), from = lane.in_rows_of(dy_channels);
    if (!lane.active()) return;
    FOR_ITEMS(pixel, g.batch * g.height * g.width) {
        const int line = unsigned(pixel) / g.width, image = unsigned(line) / g.height, row = line - image * g.height,
                  column = pixel - line * g.width;
        const int2 down = readers(row, g.height, g.out_height), along = readers(column, g.width, g.out_width);
        Vec<WIDTH> sum = {};
        // Doubling a size gives each input 4×4 readers, so these loops run once and twice.
        for (int left = along.x; left <= along.y; left += 4) {
            float across[4];
            EACH(c, 4) across[c] = Between(left + c, g.step_along(), g.width).weight_of(column);
            for (int top = down.x; top <= down.y; top += 2) {
                Packed<T, WIDTH> fetched[2][4];
                EACH(r, 2)
                    EACH(c, 4) {
                        fetched[r][c] = from.fetch_if(top + r <= down.y && left + c <= along.y, dy,
                                                      (image * g.out_height + top + r) * g.out_width + left + c);
                    }
                EACH(r, 2) {
                    const float weight = Between(top + r, g.step_down(), g.height).weight_of(row);
                    EACH(c, 4) sum.add(weight * across[c], fetched[r][c].widen());
                }
            }
        }
        lane.in_rows_of(dx_channels).store(dx, pixel, sum);
    }
}

// Rows of `dy` and of `dx` may be longer than the channels that are taken from them.
KERNEL(resize_backward, THREADS)(const T* dy, int dy_channels, Geometry g, T* dx, int dx_channels) {
    await_inputs();
    if (is_narrow(g)) gather<NARROW>(dy, dy_channels, g, dx, dx_channels);
    else gather<V>(dy, dy_channels, g, dx, dx_channels);
}

KERNEL(resize_join, THREADS)(const T* x, const T* guide, int mode, const T* skip, Geometry g, T* y) {
    await_inputs();
    const Channels lane(g.channels), in_guide = lane.in_rows_of(mode * g.channels),
                                     in_y = lane.in_rows_of(2 * g.channels);
    if (!lane.active()) return;
    FOR_ITEMS(pixel, g.out_pixels()) {
        const Packed<T, V> fetched = lane.fetch(skip, pixel);
        const Sample sample(g, pixel);
        const Vec<V> resized = sample.of(lane, x);
        Vec<V> guided = fetched.widen();
        if (mode == AFFINE) {
            const Vec<V> scale = sample.of(in_guide, guide), shift = sample.of(in_guide, guide + g.channels);
            EACH(i, V) guided[i] = guided[i] * (1.f + scale[i]) + shift[i];
        } else if (mode == GATE) {
            const Vec<V> gate = sample.of(in_guide, guide);
            EACH(i, V) guided[i] *= sigmoid(gate[i]);
        }
        in_y.store(y, pixel, resized);
        in_y.store(y + g.channels, pixel, guided);
    }
}

// `dy` starts at the guided half of the output's gradient.
KERNEL(resize_join_backward, THREADS)(const T* guide, int mode, const T* skip, const T* dy, Geometry g, T* dskip,
                                      T* dfactor) {
    await_inputs();
    const Channels lane(g.channels);
    if (!lane.active()) return;
    FOR_ITEMS(pixel, g.out_pixels()) {
        const auto fetched =
            both(lane.in_rows_of(2 * g.channels).fetch(dy, pixel), lane.fetch_if(mode != NONE, skip, pixel));
        Vec<V> back = fetched.first.widen();
        if (mode != NONE) {
            const Vec<V> factor = Sample(g, pixel).of(lane.in_rows_of(mode * g.channels), guide);
            Vec<V> product = fetched.second.widen();
            EACH(i, V) product[i] *= back[i];
            if (mode == AFFINE) {
                EACH(i, V) back[i] *= 1.f + factor[i];
            } else {
                EACH(i, V) {
                    const float gate = sigmoid(factor[i]);
                    product[i] *= gate * (1.f - gate), back[i] *= gate;
                }
            }
            lane.store(dfactor, pixel, product);
        }
        lane.store(dskip, pixel, back);
    }
}
