// What the fused scan's kernels share: which sequence a block walks, and how a tile of it goes in and out.
//
// A block takes one segment of one image in one direction (x, y), for BLOCK channels and STATES states (z). The
// sequence goes by in TILE positions, which lie in shared memory as columns of f32. Threads see a tile in two ways:
//
// - To move it and to expand dt, eight threads share a position, each with four runs of four channels (`Spot`).
// - To walk it, a thread owns a column. It pairs with the lane 16 away, and the two split the states of their two
//   channels, 8 each. That halves both the reads of B and C and the shuffles that sum over channels.

constexpr int HALF = STATES / 2, RUNS = 4;
constexpr int CHUNK = sizeof(T) == 4 ? CHUNK_IN_F32 : CHUNK_IN_HALF_PRECISION;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;

struct Geometry {
    int batch, height, width, channels, states, rank, segments, segment_length;

    INLINE int length() const { return height * width; }
    INLINE int projected_width() const { return rank + 2 * states; }

    // Rows, columns, rows backwards, columns backwards.
    INLINE int pixel(int direction, int position) const {
        const unsigned at = direction < 2 ? position : length() - 1 - position;
        return direction % 2 ? at % height * width + at / height : at;
    }
};

// The arguments that every kernel starts with.
#define SCAN_INPUTS                                                                                                 \
    const __grid_constant__ Geometry g, const T *x, const T *projected, const float *dt_proj, const float *dt_bias, \
        const float *a_log, const float *d

using Column = float[TILE][BLOCK];
using Run = Lane<4, ALIGNED>;

// A number for the thread's own channel, and one for its partner's.
using Two = Vec<2>;

INLINE Two with_partner(float own) { return {{own, __shfl_xor_sync(WHOLE_WARP, own, 16)}}; }

// The sum over all states for the thread's own channel.
INLINE float sum_states(Two halves) { return halves[0] + __shfl_xor_sync(WHOLE_WARP, halves[1], 16); }

// The thread's half of the states, for both channels.
struct States {
    float at[2][HALF];
    INLINE float* operator[](int k) { return at[k]; }
    INLINE const float* operator[](int k) const { return at[k]; }
};

#define EACH_STATE(k, i) \
    EACH(i, HALF)        \
        EACH(k, 2)

// Which of the block's states register i holds. The twist is for `ChannelSums`.
INLINE int state_in_block(int i) { return (threadIdx.x % 32 / 2 & 12) ^ i; }

INLINE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// log(1 + e) for e from 0 to 1, within 1.3e-6 of itself. The fast logarithm is too coarse next to 1.
INLINE float log_of_one_plus(float e) {
    constexpr float COEFFICIENTS[] = {0.0141409421f, -0.0664015481f, 0.149223578f, -0.235038437f,
                                      0.331094445f,  -0.499869651f,  0.999998731f};
    float sum = COEFFICIENTS[0];
    EACH(i, 6) sum = sum * e + COEFFICIENTS[i + 1];
    return sum * e;
}

INLINE float softplus(float x) { return fmaxf(x, 0.f) + log_of_one_plus(exp2_fast(-fabsf(x) * LOG2_E)); }

INLINE Vec<4> read_four(const float* from) { return Packed<float, 4>::read(from).widen(); }

struct alignas(16) Staged {
    float b[TILE][STATES], c[TILE][STATES];
    Column dt, x;
};

// A position's B or C, in the order of the thread's registers.
INLINE Vec<HALF> own_half(const float (&row)[STATES]) {
    Vec<HALF> out;
    EACH(part, 2) {
        const Vec<4> four = read_four(row + state_in_block(4 * part));
        EACH(i, 4) out[4 * part + i] = four[i];
    }
    return out;
}

// Shared memory for the first STAGED_RANKS ranks at most. `dynamic_shared_bytes` in gpu.rs.
struct Ranked {
    // Rows of BLOCK: dt_bias, a bias so low that dt is zero, and then dt_proj's.
    float* rows;
    int rank;

    INLINE Ranked(int all_ranks) : rank(min(all_ranks, STAGED_RANKS)) {
        extern __shared__ float4 dynamic[];
        rows = reinterpret_cast<float*>(dynamic);
    }

    INLINE float* bias(bool of_a_position) const { return rows + (of_a_position ? 0 : BLOCK); }
    INLINE float* weights(int r) const { return rows + (2 + r) * BLOCK; }
    // The tile's projection, from which dt is expanded.
    INLINE float* low(int r) const { return weights(rank) + r * TILE; }
    // Backward only: rows in which dt_proj's gradient gathers.
    INLINE float* gathered(int r) const { return low(rank) + r * BLOCK; }
};

struct Walk {
    const Geometry& g;
    const float* dt_proj;
    Ranked ranked;
    int image, segment, direction, first_state, first_channel, begin, end;
    // A · log₂e.
    States rate;

    INLINE Walk(const Geometry& g, const float* dt_proj, const float* dt_bias, const float* a_log)
        : g(g), dt_proj(dt_proj), ranked(g.rank) {
        const int channel_groups = ceil_div(g.channels, BLOCK);
        image = blockIdx.x / g.segments, segment = blockIdx.x % g.segments, direction = blockIdx.y;
        first_state = blockIdx.z / channel_groups * STATES, first_channel = blockIdx.z % channel_groups * BLOCK;
        begin = segment * g.segment_length, end = min(begin + g.segment_length, g.length());
        EACH_STATE(k, i) rate[k][i] = has_state(k, i) ? -__expf(a_log[rate_index(k, i)]) * LOG2_E : 0.f;
        ranked.bias(true)[threadIdx.x] = has_channel() ? dt_bias[weight_index()] : 0.f;
        ranked.bias(false)[threadIdx.x] = -1e30f;
#pragma unroll 4
        for (int r = 0; r < ranked.rank; ++r)
            ranked.weights(r)[threadIdx.x] = has_channel() ? dt_proj[dt_proj_index(r)] : 0.f;
        __syncthreads();
    }

    // A thread past the last channel works on zeros and writes nothing.
    INLINE int channel(int k = 0) const { return first_channel + (threadIdx.x ^ 16 * k); }
    INLINE bool has_channel(int k = 0) const { return channel(k) < g.channels; }
    INLINE bool has_state(int k, int i) const { return has_channel(k) && first_state + state_in_block(i) < g.states; }

    INLINE int weight_index(int k = 0) const { return direction * g.channels + channel(k); }
    INLINE int rate_index(int k, int i) const { return weight_index(k) * g.states + first_state + state_in_block(i); }
    INLINE int dt_proj_index(int r) const { return (direction * g.rank + r) * g.channels + channel(); }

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
        return parts.at(direction) + (long)(first_state / STATES) * g.batch * g.length() * g.channels;
    }

    INLINE T* part_of_projected(T* parts) const {
        return parts + (long)blockIdx.z * g.batch * g.length() * 4 * g.projected_width();
    }

    // The thread's STATES + 1 numbers, BLOCK apart, at the `index`th of `count` places along the sequence.
    INLINE long slot(int index, int count) const {
        return ((((long)blockIdx.z * 4 + direction) * g.batch + image) * count + index) * (STATES + 1) * BLOCK +
               threadIdx.x;
    }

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
    // and the sum of its dt.
    INLINE States carried_in(const float* carries, int step) const {
        States total = {}, own;
#pragma unroll 3
        for (int other = step > 0 ? 0 : g.segments - 1; other != segment; other += step) {
            const Two dt = get(carries + slot(other, g.segments), own);
            EACH_STATE(k, i) total[k][i] = exp2_fast(dt[k] * rate[k][i]) * total[k][i] + own[k][i];
        }
        return total;
    }

    // `da` is the gradient of A.
    INLINE void add_to_a_log(const States& da, float* da_log) const {
        EACH_STATE(k, i)
            if (has_state(k, i)) atomicAdd(da_log + rate_index(k, i), da[k][i] * rate[k][i] * LN_2);
    }
};

template <class Value>
struct Runs {
    Packed<Value, 4> at[RUNS];
};

// The position of a tile that a thread helps to move.
struct Spot {
    const Walk& walk;
    int t, eighth, pixel;
    bool exists;

    INLINE Spot(const Walk& walk, int top)
        : walk(walk),
          t(threadIdx.x / 8),
          eighth(threadIdx.x % 8),
          pixel(walk.pixel(top + t)),
          exists(top + t < walk.end) {}

    INLINE int column(int run) const { return 32 * run + 4 * eighth; }
    INLINE Run lane(int run) const { return Run(walk.g.channels, walk.first_channel + column(run)); }

    // One rank of dt_proj for a run.
    INLINE Vec<4> staged_weights(int r, int run) const { return read_four(walk.ranked.weights(r) + column(run)); }
    INLINE Vec<4> unstaged_weights(int r, int run) const {
        return lane(run).fetch_if(lane(run).active(), walk.dt_proj, walk.direction * walk.g.rank + r).widen();
    }

    // A run's lane, counted from the thread's first run. That way all four share one address.
    INLINE Run after_first(int run) const {
        Run relative = lane(run);
        relative.first = 32 * run;
        return relative;
    }

    template <class Value>
    INLINE Runs<Value> fetch(const Value* from) const {
        const Value* first = lane(0).address(from, pixel);
        Runs<Value> out;
        EACH(run, RUNS) out.at[run] = after_first(run).fetch_if(exists && lane(run).active(), first);
        return out;
    }

    template <class Value>
    INLINE void put(Column& to, const Runs<Value>& runs) const {
        EACH(run, RUNS) Packed<float, 4>::narrow(runs.at[run].widen()).write(&to[t][column(run)]);
    }

    // `first` is where the thread's first run goes.
    template <class Value>
    INLINE void store_from(Value* first, const Column& from) const {
        EACH(run, RUNS)
            if (exists && lane(run).active()) after_first(run).store(first, 0, read_four(&from[t][column(run)]));
    }

    template <class Value>
    INLINE void store(Value* to, const Column& from) const {
        store_from(lane(0).address(to, pixel), from);
    }

    // Stages x, B, C and dt, after whatever `also` stages. Past the end dt is zero, which changes no state.
    // A thread writes only the parts of columns that it stored from last, so no barrier is needed before this.
    template <class Also>
    INLINE void stage(Staged& staged, const T* x, const T* projected, Also also) const {
        static_assert(STATES == 16 && STAGED_RANKS == 16, "eight threads stage two of each");
        const Geometry& g = walk.g;
        const Runs<T> xs = fetch(x);
        const T* row = walk.projected_row(projected, pixel);
        const T *lows = row + unsigned(eighth), *bs = lows + unsigned(g.rank + walk.first_state),
                *cs = bs + unsigned(g.states);
        T b[2], c[2], low[2];
        EACH(i, 2) {
            const bool is_state = walk.first_state + eighth + 8 * i < g.states;
            b[i] = is_state ? bs[8 * i] : T{}, c[i] = is_state ? cs[8 * i] : T{};
            low[i] = eighth + 8 * i < g.rank ? lows[8 * i] : T{};
        }
        also();
        put(staged.x, xs);
        EACH(i, 2) {
            const int n = eighth + 8 * i;
            staged.b[t][n] = float(b[i]), staged.c[t][n] = float(c[i]);
            if (n < g.rank) walk.ranked.low(n)[t] = float(low[i]);
        }
        __syncwarp();

        Vec<4> dt[RUNS];
        EACH(run, RUNS) dt[run] = read_four(walk.ranked.bias(exists) + column(run));
#pragma unroll 2
        for (int r = 0; r < walk.ranked.rank; ++r)
            EACH(run, RUNS) dt[run].add(walk.ranked.low(r)[t], staged_weights(r, run));
#pragma unroll 2
        for (int r = STAGED_RANKS; r < g.rank; ++r)
            EACH(run, RUNS) dt[run].add(float(row[r]), unstaged_weights(r, run));
        EACH(run, RUNS) {
            EACH(i, 4) dt[run][i] = softplus(dt[run][i]);
            Packed<float, 4>::narrow(dt[run]).write(&staged.dt[t][column(run)]);
        }
        __syncthreads();
    }
};

// For a tile, each state's sum over channels, in two parts from each warp.
struct alignas(16) ChannelSums {
    float of[TILE][BLOCK];

    // Each exchange halves the states that a lane is left with, and lanes 2n and 2n + 1 end with state n. For the
    // first, the twist has put the half that a lane keeps into its first registers.
    INLINE void sum_channels(int t, Vec<HALF> v) {
        EACH(i, 4) v[i] += __shfl_xor_sync(WHOLE_WARP, v[i + 4], 8);
        const bool upper = threadIdx.x & 4, odd = threadIdx.x & 2;
        EACH(i, 2) v[i] = (upper ? v[i + 2] : v[i]) + __shfl_xor_sync(WHOLE_WARP, upper ? v[i] : v[i + 2], 4);
        of[t][threadIdx.x] = (odd ? v[1] : v[0]) + __shfl_xor_sync(WHOLE_WARP, odd ? v[0] : v[1], 2);
    }

    // Writes the block's totals to a projection's gradient, whose columns for the states start at `to`.
    INLINE void store(const Spot& spot, T* to) const {
        const int first = spot.walk.first_state + 2 * spot.eighth;
        to = spot.walk.projected_row(to, spot.pixel) + unsigned(first);
        Two total = {};
        EACH(warp, BLOCK / 32) {
            const Vec<4> four = read_four(&of[spot.t][spot.column(warp)]);
            EACH(i, 4) total[i / 2] += four[i];
        }
        EACH(i, 2)
            if (spot.exists && first + i < spot.walk.g.states) to[i] = T(total[i]);
    }
};
