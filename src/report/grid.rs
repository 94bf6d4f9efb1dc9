//! A table of text cells, which each output format lays out in its own way.

use serde_json::Value;

use super::{Document, Part};
use crate::cli::Format;

/// This is shown for a figure that could not be obtained.
const ABSENT: &str = "-";

#[derive(Clone)]
pub(crate) struct Grid {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    pub fn new(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Self {
        Self { header: header.iter().map(|&name| name.into()).collect(), rows: rows.collect() }
    }

    /// Makes a table from rows that all have the same headings, each beside its cell. A `None` is shown as absent.
    pub(super) fn of_labelled_cells(rows: impl Iterator<Item = Vec<(String, Option<String>)>>) -> Self {
        let rows: Vec<_> = rows.collect();
        let header = rows.iter().take(1).flatten().map(|(heading, _)| heading.clone()).collect();
        let cells = |row: Vec<_>| row.into_iter().map(|(_, cell)| or_absent(cell)).collect();
        Self { header, rows: rows.into_iter().map(cells).collect() }
    }

    /// Makes a table for CSV from JSON values. A `null` becomes an empty cell.
    pub fn of_values(header: &[&str], rows: impl Iterator<Item = Vec<Value>>) -> Self {
        let cell = |value: Value| if value.is_null() { String::new() } else { plain(&value) };
        Self::new(header, rows.map(|row| row.into_iter().map(cell).collect()))
    }

    /// Renders this table as a whole document, or renders `json` if the format is JSON.
    pub fn render(&self, format: Format, json: &Value) -> String {
        let document = Document { parts: vec![Part::Grid(self.clone())], ..Document::new("sweep", Vec::new()) };
        document.render(format, false, json, self)
    }

    /// This table without the columns in which no row has a value. `None` if no column is left.
    pub(super) fn without_empty_columns(&self) -> Option<Self> {
        // A column without a heading holds signs, among which a dash is a value.
        let is_kept = |&column: &usize| self.header[column].is_empty() || self.values_in(column).next().is_some();
        let columns: Vec<_> = (0..self.header.len()).filter(is_kept).collect();
        let select = |row: &Vec<String>| columns.iter().map(|&column| row[column].clone()).collect();
        (!columns.is_empty())
            .then(|| Self { header: select(&self.header), rows: self.rows.iter().map(select).collect() })
    }

    fn values_in(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row[column].as_str()).filter(|cell| ![ABSENT, ""].contains(cell))
    }

    /// For each column, whether it holds figures, and so is aligned to the right.
    pub(super) fn numeric_columns(&self) -> Vec<bool> {
        (0..self.header.len()).map(|column| self.is_numeric(column)).collect()
    }

    /// A status in capitals, such as `OOM`, may stand in for a figure, but a column of statuses alone is not numeric.
    fn is_numeric(&self, column: usize) -> bool {
        let is_status = |cell: &str| cell.chars().all(|c| c.is_ascii_uppercase() || " -".contains(c));
        let (figures, words): (Vec<_>, Vec<_>) = self.values_in(column).partition(|cell| is_figure(cell));
        words.is_empty() || (!figures.is_empty() && words.into_iter().all(is_status))
    }

    pub(super) fn status_column(&self) -> Option<usize> {
        self.header.iter().position(|name| name == "status")
    }
}

/// Whether this is a number, perhaps with a sign, a unit or a spread: `+0.06`, `1.5x`, `12%`, `3 MiB`, `1.2 ± 0.1`.
fn is_figure(cell: &str) -> bool {
    let is_number = |word: &str| {
        let bare = word.trim_matches(['(', ')', '±']).trim_end_matches(['x', '×', '%']);
        bare.parse::<f64>().is_ok_and(f64::is_finite)
    };
    let mut words = cell.trim_start_matches('~').split_whitespace();
    words.next().is_some_and(is_number)
        && words.all(|word| is_number(word) || ["±", "bytes", "KiB", "MiB", "µs", "ms", "s"].contains(&word))
}

/// Writes a value as JSON, except that a string has no quotes.
pub(crate) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub(crate) fn or_absent(cell: Option<impl ToString>) -> String {
    cell.map_or_else(|| ABSENT.into(), |cell| cell.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_of_figures_are_told_from_columns_of_words() {
        let is_numeric = |cells: &[&str]| {
            Grid::new(&["a"], cells.iter().map(|cell| vec![cell.to_string()])).numeric_columns() == [true]
        };
        assert!(is_numeric(&["+0.06", "1.5x", "12%", "3 MiB", "1.2 ± 0.1", "-", "", "OOM"]));
        for words in [&["OOM"][..], &["1", "ok"], &["3 steps"], &["64x64"], &["inf"]] {
            assert!(!is_numeric(words), "{words:?}");
        }
    }
}
