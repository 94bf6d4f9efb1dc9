//! Aligned text, for a terminal or a log.

use comfy_table::{Cell, CellAlignment, Color, ColumnConstraint, Table, TableComponent, Width, presets};

use super::{Document, Grid, Part};
use crate::trial::Status;
use crate::trial::console::printable;

/// On a terminal a longer message is wrapped within its column. In a log it stays on the line of its row.
const MESSAGE_WIDTH: u16 = 36;

pub(super) fn render(document: &Document, is_terminal: bool) -> String {
    let (answers, details) = document.answers_and_details();
    // Each block ends with a blank line, except that a heading sits directly on the block under it.
    let blocks = answers.iter().chain(&details).map(|part| match part {
        Part::Heading(heading) => printable(heading) + "\n",
        Part::Grid(grid) => table(grid, is_terminal) + "\n\n",
        Part::Lines(lines) | Part::Answer(lines) => printable(&lines.join("\n")) + "\n\n",
        Part::Log { title, text } => printable(&format!("{title}\n    {}\n\n", text.replace('\n', "\n    "))),
        Part::Figure(_) => String::new(),
    });
    let label_width = document.header.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let header = document.header.iter().map(|(label, value)| printable(&format!("{label:label_width$}  {value}\n")));
    let text = blocks.chain(header).collect::<String>() + "\n" + document.scope;
    text.trim_end().to_owned() + "\n"
}

fn table(grid: &Grid, is_terminal: bool) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).force_no_tty();
    table.set_style(TableComponent::HeaderLines, if is_terminal { '─' } else { '-' });
    table.remove_style(TableComponent::VerticalLines).remove_style(TableComponent::MiddleHeaderIntersections);
    table.remove_style(TableComponent::LeftBorder).remove_style(TableComponent::LeftHeaderIntersection);
    let allows_color = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if is_terminal && allows_color {
        table.enforce_styling();
    }
    table.set_header(grid.header.iter().map(|name| printable(name)));
    let status_column = grid.status_column();
    for row in &grid.rows {
        let cells = row.iter().enumerate().map(|(column, text)| {
            let cell = Cell::new(printable(text));
            if Some(column) == status_column { cell.fg(status_color(text)) } else { cell }
        });
        table.add_row(cells);
    }

    let is_numeric = grid.numeric_columns();
    let last = grid.header.len() - 1;
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, if index == last { 0 } else { 2 }));
        if is_terminal && index == last && status_column.is_some() {
            column.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(MESSAGE_WIDTH)));
        }
        if is_numeric[index] {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

fn status_color(label: &str) -> Color {
    if label == Status::Ok.label() { Color::Green } else { Color::Red }
}
