// Tiles of a batch of images, which the convolutions copy to shared memory.

// Starts to copy a lane's 16 bytes of a row to shared memory, or zeros if they are not `wanted`. From Ampere on, whole
// lanes go there without passing through registers.
template <class T, int V, bool Whole>
INLINE void copy_to_shared(T* to, const Lane<V, Whole>& lane, bool wanted, const T* rows, int row) {
    static_assert(V * sizeof(T) == 16);
#if __CUDA_ARCH__ >= 800
    // A copy of no bytes does not touch its source.
    if constexpr (Whole) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(lane.address(rows, row)), "r"(wanted ? 16 : 0)
                     : "memory");
        return;
    }
#endif
    lane.fetch_if(wanted, rows, row).write(to);
}

// Waits until the copies of the whole block are in shared memory.
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// Tile number `index` of a batch, whose images are cut into tiles of ROWS × COLUMNS pixels.
template <int ROWS, int COLUMNS>
struct ImageTile {
    int height, width, top, left, first_pixel;

    static INLINE int count(int batch, int height, int width) {
        return batch * ceil_div(height, ROWS) * ceil_div(width, COLUMNS);
    }

    INLINE ImageTile(int height, int width, unsigned index) : height(height), width(width) {
        const unsigned across = ceil_div(width, COLUMNS), down = ceil_div(height, ROWS);
        const unsigned strip = index / across, image = strip / down;
        top = (strip - image * down) * ROWS;
        left = (index - strip * across) * COLUMNS;
        first_pixel = (image * height + top) * width + left;
    }

    INLINE int pixel(int row, int column) const { return first_pixel + row * width + column; }
    INLINE bool has(int row, int column) const {
        return unsigned(top + row) < unsigned(height) && unsigned(left + column) < unsigned(width);
    }

    // Starts to copy 64 bytes of each pixel of the tile and of HALO pixels around it, with zeros outside the image.
    // Four of the block's BLOCK threads share a pixel, each with its own `lane`. `place(row, column)` is where that
    // lane goes, counted from the halo's corner.
    template <int HALO, int BLOCK, class Channels, class T, class Place>
    INLINE void copy(const Channels& lane, const T* from, Place place) const {
        constexpr int WIDE = COLUMNS + 2 * HALO, PIXELS = (ROWS + 2 * HALO) * WIDE, AT_ONCE = BLOCK / 4;
        EACH(pass, (PIXELS + AT_ONCE - 1) / AT_ONCE) {
            const unsigned at = pass * AT_ONCE + thread_in_block() / 4;
            const int row = at / WIDE, column = at % WIDE;
            const bool wanted = lane.active() && has(row - HALO, column - HALO);
            if ((pass + 1) * AT_ONCE <= PIXELS || at < PIXELS)
                copy_to_shared(place(row, column), lane, wanted, from, pixel(row - HALO, column - HALO));
        }
    }
};
