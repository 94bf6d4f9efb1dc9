//! How many values of the matrix's type each of cuSOLVER's algorithms takes as its workspace.
//!
//! The real library tells these sizes only with a GPU. The rules are the leading terms of what cuSOLVER 12.0 told on an
//! H100, where the type of the values made no difference to their number.

/// The width of the panels in which Householder reflections are applied.
const PANEL: usize = 256;
/// Most algorithms keep one square of a panel's width.
const PANEL_SQUARE: usize = PANEL * PANEL;

/// LU and Cholesky factorizations work in place, and keep a flag for each tile.
pub fn factorization(rows: usize, columns: usize) -> usize {
    rows.div_ceil(32) * columns.div_ceil(32) + 32
}

pub fn symmetric_factorization(order: usize) -> usize {
    if order < 4096 { 64 * order } else { 128 * order }
}

pub fn qr(columns: usize) -> usize {
    4 * PANEL * columns.max(PANEL) + 8 * PANEL_SQUARE
}

/// Forms Q from its reflections.
pub fn forming_q(rows: usize, columns: usize, reflections: usize) -> usize {
    (rows + 2 * columns) * reflections.min(PANEL / 2) + PANEL_SQUARE / 4
}

/// Multiplies a matrix by the Q that reflections stand for.
pub fn applying_q(is_from_left: bool, rows: usize, columns: usize, reflections: usize) -> usize {
    let panels = PANEL * rows + if is_from_left { 2 * PANEL * columns } else { 0 };
    (rows.max(columns) + reflections) * reflections + panels + PANEL_SQUARE
}

pub fn eigenvalues(order: usize) -> usize {
    order * (order + 4) + PANEL_SQUARE / 2
}

/// By divide and conquer. A batch takes this for each matrix, however small they are.
pub fn symmetric_eigenvalues(order: usize) -> usize {
    (3 * order * (order + PANEL) + PANEL_SQUARE).max(order * (4 * order + PANEL / 2) + PANEL_SQUARE / 2)
}

pub fn jacobi_eigenvalues(order: usize) -> usize {
    order * (order + 2) + 32 * order.next_multiple_of(32)
}

/// A matrix that is not square is first reduced by QR.
pub fn singular_values(rows: usize, columns: usize) -> usize {
    let panels = PANEL * rows + PANEL_SQUARE;
    if rows == columns { 3 * rows * rows + panels } else { 3 * (rows + columns) * columns + panels.max(qr(0)) }
}

/// A wide matrix is first transposed, and one that is not square is reduced by QR.
pub fn jacobi_singular_values(is_economical: bool, rows: usize, columns: usize) -> usize {
    if rows == columns {
        return rows * (2 * rows + 80);
    }
    let (short, long) = (rows.min(columns), rows.max(columns));
    let transposed = if rows < columns { rows * columns } else { 0 };
    let panels = 2 * PANEL * if is_economical { short } else { long };
    transposed + (applying_q(false, long, short, short) + panels).max(qr(0))
}

/// This algorithm finds the eigenvalues of AᵀA, and does so in double precision whatever the type of A.
pub fn approximate_singular_values(is_single_precision: bool, rows: usize, columns: usize) -> usize {
    let panels = if columns <= 32 { 0 } else { (3 * PANEL * columns + PANEL_SQUARE).min(3 * PANEL_SQUARE) };
    let doubles = (rows + 5 * columns) * columns + panels;
    if is_single_precision { (2 * doubles).max(2 * columns * (2 * rows + columns)) } else { doubles }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workspaces_are_within_3_percent_of_an_h100s() {
        let rules_and_measurements = [
            (symmetric_factorization(8192), 1_048_640),
            (qr(3000), 3_596_288),
            (forming_q(96, 96, 96), 44_288),
            (forming_q(4096, 1024, 1024), 803_072),
            (applying_q(true, 1024, 32_768, 128), 21_348_608),
            (applying_q(false, 4096, 256, 256), 2_232_576),
            (eigenvalues(3000), 9_012_032),
            (symmetric_eigenvalues(24), 85_715),
            (symmetric_eigenvalues(6000), 144_794_979),
            (jacobi_eigenvalues(384), 161_740),
            (singular_values(3000, 3000), 27_845_824),
            (singular_values(11_627, 1812), 76_113_888),
            (jacobi_singular_values(true, 1536, 1536), 4_828_736),
            (jacobi_singular_values(true, 1024, 4096), 11_077_888),
            (jacobi_singular_values(false, 8026, 1366), 19_068_640),
            (approximate_singular_values(true, 32_768, 256), 33_687_040),
            (approximate_singular_values(false, 2097, 816), 5_179_491),
        ];
        for (rule, measured) in rules_and_measurements {
            assert!(rule.abs_diff(measured) * 100 <= 3 * measured, "{rule} for {measured}");
        }
    }
}
