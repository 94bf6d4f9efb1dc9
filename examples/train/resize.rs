//! Brings one plane of values to another height and width, as PyTorch's `interpolate` does.

/// `mode="bilinear", antialias=True`.
pub fn smooth(plane: Vec<f32>, from: [usize; 2], to: [usize; 2]) -> Vec<f32> {
    if from == to {
        return plane;
    }
    resized_and_transposed(&resized_and_transposed(&plane, from[1], to[1]), from[0], to[0])
}

/// `mode="nearest-exact"`, which makes up no label.
pub fn nearest(plane: Vec<f32>, from: [usize; 2], to: [usize; 2]) -> Vec<f32> {
    if from == to {
        return plane;
    }
    let source = |side: usize, at: usize| (2 * at + 1) * from[side] / (2 * to[side]);
    (0..to[0] * to[1]).map(|at| plane[source(0, at / to[1]) * from[1] + source(1, at % to[1])]).collect()
}

/// Gives each row of `from` values `to` of them, and makes it a column.
fn resized_and_transposed(plane: &[f32], from: usize, to: usize) -> Vec<f32> {
    let scale = from as f64 / to as f64;
    let reach = scale.max(1.0);
    let mut out = Vec::with_capacity(plane.len() / from * to);
    for at in 0..to {
        let centre = (at as f64 + 0.5) * scale;
        let taps = (centre - reach) as usize..((centre + reach).ceil() as usize).min(from);
        let weight = |tap: usize| (1.0 - (tap as f64 + 0.5 - centre).abs() / reach).max(0.0) as f32;
        let weights: Vec<f32> = taps.clone().map(weight).collect();
        let total: f32 = weights.iter().sum();
        let mean = |row: &[f32]| row[taps.clone()].iter().zip(&weights).map(|(x, w)| x * w).sum::<f32>() / total;
        out.extend(plane.chunks_exact(from).map(mean));
    }
    out
}
