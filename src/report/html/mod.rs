//! Renders a document as a single HTML page that needs no network and runs no script.

pub(crate) mod axis;
pub(super) mod batches;
pub(crate) mod chart;
pub(crate) mod element;
pub(super) mod remedies;

pub(crate) use chart::line_chart;
pub(crate) use element::Element;
use element::tag;

use super::{Document, Grid, Part};
use crate::trial::Status;

/// A table cell that is longer than this may be wrapped.
const LONG_CELL: usize = 40;
/// This content security policy stops the browser from fetching or running anything, whatever the page holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

pub(super) fn render(document: &Document) -> String {
    let Document { title, header, warnings, scope, .. } = document;
    let (answers, details) = document.answers_and_details();
    let warnings =
        warnings.iter().map(|warning| tag("p").class("warning").child(tag("b").text("Warning: ")).text(warning));
    let facts = header.iter().flat_map(|(label, value)| [tag("dt").text(label), tag("dd").text(value)]);
    let setup = tag("section").child(tag("h2").text("Setup")).child(tag("dl").children(facts));
    let main = tag("main")
        .child(tag("h1").text(title))
        .children(answers.iter().map(render_part))
        .children(warnings)
        .children(details.chunk_by(|one, next| is_chart(one) && is_chart(next)).map(side_by_side))
        .children((!header.is_empty()).then_some(setup))
        .child(tag("footer").text(scope));
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         {}\n<style>\n{}</style>\n</head>\n<body>\n{main}\n</body>\n</html>\n",
        tag("title").text(title),
        include_str!("style.css"),
    )
}

fn is_chart(part: &Part) -> bool {
    matches!(part, Part::Figure(element) if element.name == "figure")
}

/// Charts that follow each other are put side by side. Any other part stands alone.
fn side_by_side(parts: &[Part]) -> Element {
    match parts {
        [only] => render_part(only),
        charts => tag("div").class("charts").children(charts.iter().map(render_part)),
    }
}

fn render_part(part: &Part) -> Element {
    let paragraphs = |lines: &[String]| tag("div").children(lines.iter().map(|line| tag("p").text(line)));
    match part {
        Part::Heading(text) => tag("h2").text(text),
        Part::Grid(grid) => table(grid),
        Part::Lines(lines) => paragraphs(lines),
        Part::Answer(lines) => paragraphs(lines).class("answer"),
        Part::Log { title, text } => {
            tag("details").class("log").with("open", "").child(tag("summary").text(title)).child(tag("pre").text(text))
        }
        Part::Figure(figure) => figure.clone(),
    }
}

fn table(grid: &Grid) -> Element {
    let is_numeric = grid.numeric_columns();
    let status_column = grid.status_column();
    let cell = |tag_name, column: usize, text: &str| {
        let cell = tag(tag_name).text(text);
        if is_numeric[column] {
            cell.class("number")
        } else if text.len() > LONG_CELL {
            cell.class("long")
        } else if tag_name == "td" && Some(column) == status_column {
            cell.class(if text == Status::Ok.label() { "passed" } else { "failed" })
        } else {
            cell
        }
    };
    let row = |tag_name, texts: &[String]| {
        tag("tr").children(texts.iter().enumerate().map(|(column, text)| cell(tag_name, column, text)))
    };
    let body = tag("tbody").children(grid.rows.iter().map(|cells| row("td", cells)));
    tag("div").class("scroll").child(tag("table").child(tag("thead").child(row("th", &grid.header))).child(body))
}

/// A box that shows one figure in large type, between its label and a note.
pub(crate) fn tile(label: &str, value: &str, note: &str) -> Element {
    tag("div").class("tile").children([tag("span").text(label), tag("b").text(value), tag("small").text(note)])
}
