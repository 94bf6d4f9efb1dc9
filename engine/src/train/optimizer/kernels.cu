// The optimizer and the loss scaler, over flat arrays whose length is a multiple of 4. A thread takes 4 values at a
// time.

using Four = Packed<float, 4>;

struct Scaler {
    float scale, steps_since_change, steps_taken, overflowed;
};

struct Rule {
    float lr, penalty, shrink, forget[2], eps, nesterov, average_forgets, batches;
};

KERNEL(optimizer_find_overflow, THREADS)(const float* gradients, long len, Scaler* scaler) {
    await_inputs();
    bool overflowed = false;
    FOR_FLAT(item, len / 4) {
        const Vec<4> values = Four::read(gradients + 4 * item).widen();
        EACH(i, 4) overflowed |= !isfinite(values[i]);
    }
    if (overflowed) scaler->overflowed = 1.f;
}

// Adam has both moments, SGD with momentum the first alone. `average` and `rounded` may be null too.
KERNEL(optimizer_step, THREADS)
(Rule rule, const Scaler* scaler, long len, const float* gradients, float* weights, float* firsts, float* seconds,
 float* average, T* rounded) {
    await_inputs();
    if (scaler->overflowed != 0.f) return;
    const float unscale = 1.f / (scaler->scale * rule.batches), momentum = 1.f - rule.forget[0];
    float share[2];
    EACH(i, 2) share[i] = -expm1f((scaler->steps_taken + 1.f) * log1pf(-rule.forget[i]));
    FOR_FLAT(item, len / 4) {
        auto load = [&](const float* from) { return from ? Four::read(from + 4 * item).widen() : Vec<4>{}; };
        auto store = [&](auto* to, const Vec<4>& values) {
            if (to) Packed<std::remove_pointer_t<decltype(to)>, 4>::narrow(values).write(to + 4 * item);
        };
        Vec<4> weight = load(weights), gradient = load(gradients), first = load(firsts), second = load(seconds),
               mean = load(average);
        EACH(i, 4) {
            float direction = gradient[i] * unscale + rule.penalty * weight[i];
            if (seconds) {
                first[i] += rule.forget[0] * (direction - first[i]);
                second[i] += rule.forget[1] * (direction * direction - second[i]);
                direction = first[i] / share[0] / (sqrtf(second[i] / share[1]) + rule.eps);
            } else if (firsts) {
                first[i] = momentum * first[i] + direction;
                direction = rule.nesterov != 0.f ? direction + momentum * first[i] : first[i];
            }
            weight[i] -= rule.shrink * weight[i] + rule.lr * direction;
            mean[i] += rule.average_forgets * (weight[i] - mean[i]);
        }
        store(weights, weight), store(firsts, first), store(seconds, second), store(average, mean),
            store(rounded, weight);
    }
}

// One thread.
KERNEL(optimizer_advance, 1)(Scaler* scaler, int scales_the_loss, float growth_interval) {
    await_inputs();
    if (scaler->overflowed != 0.f) {
        scaler->scale /= 2.f, scaler->steps_since_change = 0.f, scaler->overflowed = 0.f;
        return;
    }
    scaler->steps_taken += 1.f, scaler->steps_since_change += 1.f;
    if (scales_the_loss && scaler->steps_since_change >= growth_interval)
        scaler->scale *= 2.f, scaler->steps_since_change = 0.f;
}
