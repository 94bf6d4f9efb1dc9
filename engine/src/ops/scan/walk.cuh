// Which sequence a block of the fused scan walks, and which of its states a thread keeps.
//
// A block takes one image in one direction (x), BLOCK channels and STATES states (y), and one segment (z). A thread
// owns a channel. It pairs with the lane 16 away, and the two split the states of their two channels, 8 each. That
// halves both the reads of B and C and the shuffles that sum over channels.

constexpr int HALF = STATES / 2;
constexpr int CHUNK = std::is_same_v<T, float> ? CHUNK_IN_F32 : CHUNK_IN_HALF_PRECISION;

struct Geometry {
    int batch, height, width, channels, states, rank, segments, segment_length;
    // To divide by the height, multiply by the first and shift right by the second.
    int height_multiplier, height_shift;

    INLINE int length() const { return height * width; }
    INLINE unsigned long pixels_before(unsigned part) const { return (unsigned long)part * unsigned(batch * length()); }
    INLINE int projected_width() const { return rank + 2 * states; }

    // Rows, columns, rows backwards, columns backwards.
    INLINE int pixel(int direction, int position) const {
        const unsigned at = direction < 2 ? position : length() - 1 - position;
        const unsigned column = (unsigned long)at * unsigned(height_multiplier) >> height_shift;
        return direction % 2 ? (at - column * height) * width + column : at;
    }
};

// The arguments that every kernel starts with.
#define SCAN_INPUTS                                                                                                 \
    const __grid_constant__ Geometry g, const T *x, const T *projected, const float *dt_proj, const float *dt_bias, \
        const float *a_log, const float *d

// A number for the thread's own channel, and one for its partner's.
using Two = Vec<2>;

INLINE Two with_partner(float own) { return {{own, __shfl_xor_sync(WHOLE_WARP, own, 16)}}; }

// The sum over all states for the thread's own channel.
INLINE float sum_states(Two halves) { return halves[0] + __shfl_xor_sync(WHOLE_WARP, halves[1], 16); }

// A number for each state in the thread's half.
using Half = Vec<HALF>;

INLINE Half operator*(Half one, const Half& other) {
    EACH(i, HALF) one[i] *= other[i];
    return one;
}

INLINE float dot(const Half& one, const Half& other) {
    float total = one[0] * other[0];
    EACH(i, HALF - 1) total += one[i + 1] * other[i + 1];
    return total;
}

INLINE float sum(const Half& values) {
    float total = values[0];
    EACH(i, HALF - 1) total += values[i + 1];
    return total;
}

// The same for both channels.
struct States {
    Half at[2];
    INLINE Half& operator[](int k) { return at[k]; }
    INLINE const Half& operator[](int k) const { return at[k]; }
};

#define EACH_STATE(k, i) \
    EACH(i, HALF)        \
        EACH(k, 2)

// Which of the block's channels and states `States::at[k][i]` is. The twist of the states is for `ChannelSums`.
INLINE int channel_in_block(int k) { return threadIdx.x ^ 16 * k; }
INLINE int state_in_block(int i) { return (threadIdx.x % 32 / 2 & 14) ^ i; }

// Shared memory for a number of each of the block's channels and states.
using StateTable = float[BLOCK][STATES];

struct Walk {
    const Geometry& g;
    int segment, image, direction, group, state_group, first_state, first_channel, begin, end;
    // A · log₂e.
    States rate;

    // `table` is free again after the block's next barrier.
    INLINE Walk(const Geometry& g, int segment, const float* a_log, StateTable& table) : g(g), segment(segment) {
        const int channel_groups = ceil_div(g.channels, BLOCK);
        image = blockIdx.x / 4, direction = blockIdx.x % 4, group = blockIdx.y;
        state_group = group / channel_groups;
        first_state = state_group * STATES, first_channel = group % channel_groups * BLOCK;
        begin = segment * g.segment_length, end = min(begin + g.segment_length, g.length());
        in_order_of_a_log(
            table, [&](float& cell, bool exists, int index) { cell = exists ? -__expf(a_log[index]) * LOG2_E : 0.f; });
        __syncthreads();
        EACH_STATE(k, i) rate[k][i] = table[channel_in_block(k)][state_in_block(i)];
    }

    // a = exp(dt · A) of the thread's own channel (`k` 0) or of its partner's (1).
    INLINE Half decay(int k, Two dt) const {
        Half a;
        EACH(i, HALF) a[i] = exp2_fast(rate[k][i] * dt[k]);
        return a;
    }

    // A thread past the last channel works on zeros and writes nothing.
    INLINE int channel() const { return first_channel + threadIdx.x; }
    INLINE bool has_channel() const { return channel() < g.channels; }
    INLINE int weight_index() const { return direction * g.channels + channel(); }

    // Calls `visit(cell, exists, index in a_log)` for the whole table, with neighbouring lanes at neighbouring indices.
    template <class Visit>
    INLINE void in_order_of_a_log(StateTable& table, Visit visit) const {
        const int n = threadIdx.x % STATES, state = first_state + n;
        EACH(pass, STATES) {
            const int column = pass * (BLOCK / STATES) + threadIdx.x / STATES, channel = first_channel + column;
            const bool exists = channel < g.channels && state < g.states;
            visit(table[column][n], exists, (direction * g.channels + channel) * g.states + state);
        }
    }

    // A position past the segment's end gets the last one's pixel.
    INLINE int pixel(int position) const { return image * g.length() + g.pixel(direction, min(position, end - 1)); }

    // A pixel's part of the projection, or of its gradient, for the block's direction.
    template <class Value>
    INLINE Value* projected_row(Value* projected, int pixel) const {
        const int bytes = g.projected_width() * sizeof(Value);
        return advanced(advanced(projected, direction, bytes), pixel, 4 * bytes);
    }

    // What x is multiplied by on its way past the states. One group of states sees to it.
    INLINE float skip(const float* d) const { return first_state == 0 && has_channel() ? d[weight_index()] : 0.f; }

    // The block's part of an output that is summed over directions and groups of states.
    template <class Value>
    INLINE Value* part_of(const Parts<Value>& parts) const {
        return parts.at(direction) + g.pixels_before(state_group) * unsigned(g.channels);
    }

    INLINE T* part_of_projected(T* parts) const {
        return parts + g.pixels_before(group) * unsigned(4 * g.projected_width());
    }

    // The thread's STATES + 1 numbers, BLOCK apart, at the `index`th of `count` places along the sequence.
    INLINE long slot(unsigned index, unsigned count) const {
        const unsigned long sequence = (unsigned long)blockIdx.y * gridDim.x + blockIdx.x;
        return (sequence * count + index) * (STATES + 1) * BLOCK + threadIdx.x;
    }

    INLINE long cut_after(int segment) const { return slot(segment, g.segments - 1); }
    INLINE long border(int top) const { return slot(top / CHUNK, ceil_div(g.length(), CHUNK)); }
    INLINE bool ends_a_chunk(int top) const { return (top + TILE) % CHUNK == 0 || top + TILE >= end; }

    static INLINE void put(float* slot, const States& states, float elapsed) {
        EACH_STATE(k, i) slot[(k * HALF + i) * BLOCK] = states[k][i];
        slot[STATES * BLOCK] = elapsed;
    }

    static INLINE Two get(const float* slot, States& states) {
        EACH_STATE(k, i) states[k][i] = slot[(k * HALF + i) * BLOCK];
        return with_partner(slot[STATES * BLOCK]);
    }

    // What reaches this segment from those before it (`step` 1) or after it (-1). Each left what it makes from zero,
    // and the sum of its dt, at its cut on this side.
    INLINE States carried_in(const float* carries, int step) const {
        States total = {}, own;
#pragma unroll 3
        for (int other = step > 0 ? 0 : g.segments - 1; other != segment; other += step) {
            const Two dt = get(carries + cut_after(step > 0 ? other : other - 1), own);
            EACH_STATE(k, i) total[k][i] = exp2_fast(dt[k] * rate[k][i]) * total[k][i] + own[k][i];
        }
        return total;
    }

    // `da` is the gradient of A. It goes through `table`, so that a warp's atomic adds share their cache lines.
    INLINE void add_to_a_log(const States& da, StateTable& table, float* da_log) const {
        __syncthreads();
        EACH_STATE(k, i) table[channel_in_block(k)][state_in_block(i)] = da[k][i] * rate[k][i] * LN_2;
        __syncthreads();
        in_order_of_a_log(table, [&](float cell, bool exists, int index) {
            if (exists) atomicAdd(da_log + index, cell);
        });
    }
};
