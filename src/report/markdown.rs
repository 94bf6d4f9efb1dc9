//! Markdown, for a pull request or a lab notebook.

use super::{Document, Grid, Part};
use crate::trial::console::printable;

pub(super) fn render(document: &Document) -> String {
    let (answers, details) = document.answers_and_details();
    let mut blocks: Vec<_> = answers.iter().map(render_part).collect();
    blocks.extend(document.warnings.iter().map(|warning| format!("**Warning:** {}\n", escape(&warning.to_string()))));
    blocks.extend(details.iter().map(render_part));
    blocks.push(document.header.iter().map(|(label, value)| format!("- **{label}:** {}\n", escape(value))).collect());
    blocks.push(paragraph(document.scope));
    blocks.retain(|block| !block.trim().is_empty());
    blocks.join("\n")
}

fn render_part(part: &Part) -> String {
    match part {
        Part::Heading(text) => format!("### {}\n", escape(text)),
        Part::Grid(grid) => table(grid),
        Part::Lines(lines) | Part::Answer(lines) => Vec::from_iter(lines.iter().map(|line| paragraph(line))).join("\n"),
        // The log is indented instead of fenced, because it could contain a closing fence.
        Part::Log { title, text } => format!("{}\n    {}\n", paragraph(title), printable(text).replace('\n', "\n    ")),
        Part::Figure(_) => String::new(),
    }
}

/// Escapes the text, and also any start that Markdown would read as a list, a rule or a link definition.
fn paragraph(text: &str) -> String {
    let escaped = escape(text);
    let text = escaped.trim_start();
    let digit_count = text.chars().take_while(char::is_ascii_digit).count();
    let (number, rest) = text.split_at(digit_count);
    let opens_block = match number {
        "" => rest.starts_with(['-', '+', '[']),
        _ => matches!(rest.split(' ').next(), Some("." | ")")),
    };
    let backslash = if opens_block { "\\" } else { "" };
    format!("{number}{backslash}{rest}\n")
}

fn table(grid: &Grid) -> String {
    let alignments = grid.numeric_columns().into_iter().map(|is_numeric| if is_numeric { "--:" } else { "---" });
    let mut text = table_row(grid.header.iter().map(|name| escape(name)));
    text += &table_row(alignments.map(String::from));
    for row in &grid.rows {
        text += &table_row(row.iter().map(|cell| escape(cell)));
    }
    text
}

fn table_row(cells: impl Iterator<Item = String>) -> String {
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

/// Puts the text on one line, and escapes whatever Markdown would interpret. Square brackets make no link unless a
/// parenthesis follows, so only that parenthesis is escaped and a shape such as `[1, 2]` stays readable.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in printable(text).chars() {
        match c {
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            '\n' => escaped.push(' '),
            '(' if escaped.ends_with(']') => escaped += "\\(",
            '\\' | '`' | '*' | '_' | '|' | '~' | '#' | '$' => escaped.extend(['\\', c]),
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(escape("<script>|*a*\n[b](c) [1, 2]"), r"&lt;script&gt;\|\*a\* [b]\(c) [1, 2]");
    }

    #[test]
    fn a_paragraph_opens_no_other_block() {
        let lines = ["    a", "- a", "12. a", "[a]: b", "1.5 MiB"].map(paragraph).concat();
        assert_eq!(lines, "a\n\\- a\n12\\. a\n\\[a]: b\n1.5 MiB\n");
    }
}
