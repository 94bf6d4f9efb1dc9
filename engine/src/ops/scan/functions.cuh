// The scan's exponential and softplus, each as exact as the precision T needs.

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;

INLINE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// The coefficients start with that of the highest power.
template <int COUNT>
INLINE float polynomial(float x, const float (&coefficients)[COUNT]) {
    float sum = coefficients[0];
    EACH(i, COUNT - 1) sum = sum * x + coefficients[i + 1];
    return sum;
}

// log(1 + e) for e from 0 to 1. The fast logarithm is too coarse next to 1. The relative error is 1.3e-6 in f32, and
// otherwise 4e-4, which is less than one rounding to f16.
INLINE float log_of_one_plus(float e) {
    if constexpr (std::is_same_v<T, float>) {
        return e * polynomial(e, {0.0141409421f, -0.0664015481f, 0.149223578f, -0.235038437f, 0.331094445f,
                                  -0.499869651f, 0.999998731f});
    } else {
        return e * polynomial(e, {-0.0743430951f, 0.25402504f, -0.48641418f, 0.999607032f});
    }
}

INLINE float softplus(float x) { return fmaxf(x, 0.f) + log_of_one_plus(exp2_fast(-fabsf(x) * LOG2_E)); }

// The slope of softplus where its value is `dt`: 1 - exp(-dt). For a small dt the subtraction loses too many digits,
// so the start of the series stands in.
INLINE float softplus_slope(float dt) {
    const float direct = 1.f - exp2_fast(-dt * LOG2_E);
    if constexpr (std::is_same_v<T, float>) {
        return dt < 0.03f ? dt * polynomial(dt, {1.f / 6.f, -0.5f, 1.f}) : direct;
    } else {
        return dt < 0.0007f ? dt : direct;
    }
}
