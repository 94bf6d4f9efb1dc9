// A warp's product of 16 × 16 values in half precision from shared memory, with sums in f32.

// Four 8 × 8 matrices. Each lane gives the address of one of their rows.
template <bool TRANSPOSED>
INLINE void read_matrices(unsigned (&words)[4], unsigned address) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
    }
}

// 16 × 8 sums += 16 × 16 values times 16 × 8.
template <class Half>
INLINE void multiply_add(float* sums, const unsigned* left, const unsigned* right) {
#if __CUDA_ARCH__ >= 800
#define MULTIPLY_ADD(type)                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (std::is_same_v<Half, __half>) {
        MULTIPLY_ADD("f16");
    } else {
        MULTIPLY_ADD("bf16");
    }
#undef MULTIPLY_ADD
#else
    // Turing takes half the depth at a time, and a trial in bf16 is refused on it.
    if (!std::is_same_v<Half, __half>) __trap();
    EACH(i, 2) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(left[2 * i]), "r"(left[2 * i + 1]), "r"(right[i]));
    }
#endif
}

// A warp's registers for 16 × 16 values of an operand: four squares of 8 × 8.
struct Fragment {
    unsigned square[4];
};

// The two sides of a product want their squares in different orders.
enum Side { LEFT, RIGHT };

// `address(outer, depth)` gives where eight values start. If they run along the outer side instead of along the depth,
// the operand is TRANSPOSED.
template <bool TRANSPOSED, class Address>
INLINE Fragment load_fragment(Side side, Address address) {
    const int square = threadIdx.x % 32 / 8, line = threadIdx.x % 8;
    const int outer = 8 * (side == LEFT ? square % 2 : square / 2),
              depth = 8 * (side == LEFT ? square / 2 : square % 2);
    Fragment out;
    const auto* row = TRANSPOSED ? address(outer, depth + line) : address(outer + line, depth);
    read_matrices<TRANSPOSED>(out.square, shared_address(row));
    return out;
}

// Adds `left` times one half of `right` to 16 × 8 sums.
template <class Value>
INLINE void multiply_add(Vec<4>& sums, const Fragment& left, const Fragment& right, int half) {
    multiply_add<Value>(sums.at, left.square, right.square + 2 * half);
}

// Calls `visit(row, column, pair)` for each two neighbours of a row that the thread has of 16 × 8 sums.
template <class Visit>
INLINE void for_each_pair(const Vec<4>& sums, Visit visit) {
    EACH(lower, 2)
        visit(threadIdx.x % 32 / 4 + 8 * lower, threadIdx.x % 4 * 2, Vec<2>{{sums[2 * lower], sums[2 * lower + 1]}});
}
