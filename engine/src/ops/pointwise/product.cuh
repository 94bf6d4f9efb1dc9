// Products of matrices in shared memory, on tensor cores, in half precision with sums in f32.

constexpr int WARPS = THREADS / 32;

// Rows are padded against bank conflicts.
template <int ROWS, int COLUMNS>
struct alignas(16) Matrix {
    T at[ROWS][COLUMNS + 8];
};

// An operand whose rows run along the depth of the product.
template <int ROWS, int COLUMNS>
INLINE auto along_rows(const Matrix<ROWS, COLUMNS>& matrix) {
    return [&](Side side, int outer, int depth) {
        return load_fragment<false>(side, [&](int i, int k) { return &matrix.at[outer + i][depth + k]; });
    };
}

// An operand whose columns do.
template <int ROWS, int COLUMNS>
INLINE auto down_columns(const Matrix<ROWS, COLUMNS>& matrix) {
    return [&](Side side, int outer, int depth) {
        return load_fragment<true>(side, [&](int i, int k) { return &matrix.at[depth + k][outer + i]; });
    };
}

// A product of ROWS × COLUMNS sums, of which each warp keeps up to 2 × 2 patches of 16 × 16. If there are fewer patches
// than warps, several warps keep the same one, and each sums over a part of the depth.
template <int ROWS, int COLUMNS>
struct Product {
    static constexpr int PATCHES = ROWS / 16 * (COLUMNS / 16);
    static constexpr int DOWN = PATCHES >= 4 * WARPS ? 2 : 1, ACROSS = PATCHES >= 2 * WARPS ? 2 : 1;
    static constexpr int DEPTH_PARTS = WARPS * DOWN * ACROSS / PATCHES, WARPS_ACROSS = COLUMNS / (16 * ACROSS);
    static_assert(PATCHES <= 4 * WARPS);

    Vec<4> sums[DOWN][2 * ACROSS] = {};

    static INLINE int place() { return threadIdx.x / 32 / DEPTH_PARTS; }
    static INLINE int top() { return place() / WARPS_ACROSS * 16 * DOWN; }
    static INLINE int first_column() { return place() % WARPS_ACROSS * 16 * ACROSS; }

    template <int DEPTH, class Left, class Right>
    INLINE void add(Left left, Right right) {
        constexpr int STEPS = DEPTH / 16 / DEPTH_PARTS;
        EACH(step, STEPS) {
            const int depth = 16 * (threadIdx.x / 32 % DEPTH_PARTS * STEPS + step);
            Fragment lefts[DOWN], rights[ACROSS];
            EACH(i, DOWN) lefts[i] = left(LEFT, top() + 16 * i, depth);
            EACH(j, ACROSS) rights[j] = right(RIGHT, first_column() + 16 * j, depth);
            EACH(i, DOWN)
                EACH(j, 2 * ACROSS) multiply_add<T>(sums[i][j], lefts[i], rights[j / 2], j % 2);
        }
    }

    // Calls `visit(row, column, pair)` for each two neighbours of a row that the thread keeps.
    template <class Visit>
    INLINE void for_each_sum(Visit visit) const {
        EACH(i, DOWN)
            EACH(j, 2 * ACROSS)
                for_each_pair(sums[i][j], [&](int row, int column, Vec<2> pair) {
                    visit(top() + 16 * i + row, first_column() + 8 * j + column, pair);
                });
    }

    INLINE void write(Matrix<ROWS, COLUMNS>& to) const {
        static_assert(DEPTH_PARTS == 1);
        for_each_sum([&](int row, int column, Vec<2> pair) { Packed<T, 2>::narrow(pair).write(&to.at[row][column]); });
    }
};
