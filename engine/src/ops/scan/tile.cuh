// How a tile of TILE positions goes in and out of shared memory. While it is walked, a thread owns a column of it. To
// move it, eight threads share a position (`Spot`).

// A value for each position of a tile and each channel of the block.
template <class Value>
using Tile = Value[TILE][BLOCK];

// B and C of two neighbouring states, which one load reads.
struct alignas(16) StatePair {
    float b[2], c[2];
};

// What every kernel has in shared memory.
struct alignas(16) Staged {
    union {
        Tile<float> dt;
        // Before the first tile and after the last.
        StateTable table;
    };
    Tile<T> x;
    StatePair pairs[TILE][STATES / 2];
    // dt before softplus is low × weights + bias.
    float low[RANKS][TILE], weights[RANKS][BLOCK], bias[BLOCK];
};

// The block's shared memory, which holds FLOATS numbers in f32 and VALUES of T.
template <class Shared, int FLOATS, int VALUES>
INLINE Shared& shared_memory() {
    static_assert(sizeof(Shared) == FLOATS * sizeof(float) + VALUES * sizeof(T));
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Shared*>(memory);
}

// What a thread needs of one position to take its states through it.
struct Position {
    float x;
    Two dt, dt_x;
    // In the order of the thread's registers.
    Half b, c;

    INLINE Position(const Staged& staged, int t) {
        x = float(staged.x[t][threadIdx.x]);
        dt = with_partner(staged.dt[t][threadIdx.x]);
        dt_x = with_partner(dt[0] * x);
        EACH(j, HALF / 2) {
            const StatePair pair = staged.pairs[t][state_in_block(2 * j) / 2];
            EACH(i, 2) b[2 * j + i] = pair.b[i], c[2 * j + i] = pair.c[i];
        }
    }
};

// Two neighbouring values of a pixel's projection.
struct Couple {
    T at[2];

    Couple() = default;

    // `from` points to number `first` of `count` values. Those past the last are zeros.
    INLINE Couple(const T* from, int first, int count) {
        EACH(i, 2) at[i] = first + i < count ? from[i] : T{};
    }

    INLINE float operator[](int i) const { return float(at[i]); }
};

// The row of a tile that a thread helps to move. The thread takes runs of 16 bytes, 128 bytes apart.
struct Spot {
    const Walk& walk;
    // `t` counts in the tile, and `row` in global memory.
    int t, eighth, row;
    bool exists;

    static INLINE int row_in_tile() { return threadIdx.x / 8; }

    INLINE Spot(const Walk& walk, int row, bool exists)
        : walk(walk), t(row_in_tile()), eighth(threadIdx.x % 8), row(row), exists(exists) {}

    // In the tile that starts at position `top` of the sequence.
    static INLINE Spot in_tile(const Walk& walk, int top) {
        const int position = top + row_in_tile();
        return Spot(walk, walk.pixel(position), position < walk.end);
    }

    INLINE void move_to_tile(int top) {
        const Spot moved = in_tile(walk, top);
        row = moved.row, exists = moved.exists;
    }

    template <class Value>
    using Run = Lane<16 / sizeof(Value), ALIGNED>;

    template <class Value>
    INLINE Run<Value> first_run() const {
        return Run<Value>(walk.g.channels, walk.first_channel + eighth * (16 / sizeof(Value)));
    }

    // Calls `visit(its number, run, its first channel in the block)`. Each run counts from the first, so that all
    // share one address.
    template <class Value, class Visit>
    INLINE void for_each_run(Visit visit) const {
        constexpr int LENGTH = 16 / sizeof(Value), APART = 8 * LENGTH;
        EACH(i, BLOCK / APART) {
            Run<Value> run(walk.g.channels, first_run<Value>().first + i * APART);
            run.first = i * APART;
            visit(i, run, eighth * LENGTH + i * APART);
        }
    }

    // Starts to copy a tile, with zeros past the ends of the sequence and of the channels. `await_copies` finishes it.
    // A thread overwrites only the runs that it stored itself, so no barrier is needed between `store` and this.
    template <class Value>
    INLINE void load(Tile<Value>& to, const Value* from) const {
        const Value* first = first_run<Value>().address(from, row);
        for_each_run<Value>(
            [&](int, auto run, int column) { copy_to_shared(&to[t][column], run, exists && run.active(), first, 0); });
    }

    // `first` is where the thread's first run goes.
    template <class Value>
    INLINE void store_from(Value* first, Tile<Value>& from) const {
        for_each_run<Value>([&](int, auto run, int column) {
            if (!exists || !run.active()) return;
            const auto values = Packed<Value, 16 / sizeof(Value)>::read(&from[t][column]);
            if constexpr (ALIGNED) values.write(run.address(first, 0));
            else run.store(first, 0, values.widen());
        });
    }

    template <class Value>
    INLINE void store(Value* to, Tile<Value>& from) const {
        store_from(first_run<Value>().address(to, row), from);
    }

    // Of STATES or RANKS values in a row of the projection, a thread moves two, from this one on.
    INLINE int first_of_two() const {
        static_assert(STATES == 16 && RANKS == 16);
        return 2 * eighth;
    }

    INLINE Couple fetch_low(const T* projected, int first_rank) const {
        const int first = first_rank + first_of_two();
        return Couple(walk.projected_row(projected, row) + unsigned(first), first, walk.g.rank);
    }

    INLINE void put_low(Staged& staged, Couple low) const {
        EACH(i, 2) staged.low[first_of_two() + i][t] = low[i];
    }
};

// A thread's share of a tile of x, in registers. Nothing waits for the loads until `put`.
struct FetchedX {
    static constexpr int RUN_LENGTH = 16 / sizeof(T);
    Packed<T, RUN_LENGTH> runs[BLOCK / 8 / RUN_LENGTH];

    INLINE FetchedX(const Spot& spot, const T* x) {
        const T* first = spot.first_run<T>().address(x, spot.row);
        spot.for_each_run<T>([&](int i, auto run, int) { runs[i] = run.fetch_if(spot.exists && run.active(), first); });
    }

    INLINE void put(const Spot& spot, Staged& staged) const {
        spot.for_each_run<T>([&](int i, auto, int column) { runs[i].write(&staged.x[spot.t][column]); });
    }
};

// A thread's share of a tile's low, B and C, held in the same way.
// A position past the sequence's end has the last one's projection. Its x and dy are zero, so that changes no result.
struct FetchedProjection {
    Couple low, b, c;

    INLINE FetchedProjection(const Spot& spot, const T* projected) {
        const Geometry& g = spot.walk.g;
        const int first = spot.walk.first_state + spot.first_of_two();
        const T* b_and_c = spot.walk.projected_row(projected, spot.row) + unsigned(g.rank + first);
        b = Couple(b_and_c, first, g.states);
        c = Couple(b_and_c + unsigned(g.states), first, g.states);
        low = spot.fetch_low(projected, 0);
    }

    INLINE void put(const Spot& spot, Staged& staged) const {
        spot.put_low(staged, low);
        staged.pairs[spot.t][spot.eighth] = {{b[0], b[1]}, {c[0], c[1]}};
    }
};

// For a tile, each state's sum over channels, in two parts from each warp.
struct alignas(16) ChannelSums {
    float of[TILE][BLOCK];

    // Each exchange halves the states that a lane is left with, and lanes 2n and 2n + 1 end with state n. For the
    // first two, the twist has put the half that a lane keeps into its first registers.
    INLINE void sum_channels(int t, Half v) {
        EACH(i, 4) v[i] += __shfl_xor_sync(WHOLE_WARP, v[i + 4], 8);
        EACH(i, 2) v[i] += __shfl_xor_sync(WHOLE_WARP, v[i + 2], 4);
        const bool odd = threadIdx.x & 2;
        of[t][threadIdx.x] = (odd ? v[1] : v[0]) + __shfl_xor_sync(WHOLE_WARP, odd ? v[0] : v[1], 2);
    }

    // Writes the block's totals to the projection's gradient, where the first of all states has `column`.
    INLINE void store(const Spot& spot, T* dprojected, int column) const {
        Two total = {};
        EACH(warp, BLOCK / 32) {
            const Vec<4> four = Packed<float, 4>::read(&of[spot.t][32 * warp + 4 * spot.eighth]).widen();
            EACH(i, 4) total[i / 2] += four[i];
        }
        const int first = spot.walk.first_state + spot.first_of_two();
        T* to = spot.walk.projected_row(dprojected, spot.row) + unsigned(column + first);
        EACH(i, 2)
            if (spot.exists && first + i < spot.walk.g.states) to[i] = T(total[i]);
    }
};
