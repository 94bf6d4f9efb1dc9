//! The content of a report, independent of the format in which it is written.

use std::io::{IsTerminal, stdout};

use serde_json::Value;

use super::html::Element;
use super::{Grid, csv, html, markdown, table};
use crate::cli::{Format, OutputFlags};
use crate::host::output;
use crate::trial::console::say;
use crate::trial::warning::Warning;

/// All text is stored unescaped, including text that came from the user. Each format escapes it when it is written.
pub(crate) struct Document {
    /// Only HTML shows the title.
    pub title: String,
    /// The lines that describe the run, each as a label and a value. They are written after the parts.
    pub header: Vec<(&'static str, String)>,
    pub parts: Vec<Part>,
    /// The table format leaves the warnings out, because they have been printed to stderr already.
    pub warnings: Vec<Warning>,
    /// A closing sentence that says what the figures do and do not apply to.
    pub scope: &'static str,
}

#[derive(Clone)]
pub(crate) enum Part {
    Heading(String),
    Grid(Grid),
    Lines(Vec<String>),
    /// The conclusion. Every format writes it first, wherever it stands among the parts.
    Answer(Vec<String>),
    /// Text whose line breaks and spaces are kept.
    Log {
        title: String,
        text: String,
    },
    /// A chart or other markup, which only HTML shows.
    Figure(Element),
}

/// A sweep's report in each of the three forms from which the formats are written.
pub(crate) struct Publication {
    pub document: Document,
    pub json: Value,
    pub csv: Grid,
    /// The lines of `--format sbatch`, if those were asked for and a size is recommended.
    pub sbatch: Option<String>,
}

impl Publication {
    pub fn deliver(&self, flags: &OutputFlags) -> Result<(), String> {
        match &self.sbatch {
            Some(header) => output::deliver(header, flags.output.as_deref()),
            // A job script is no place for a report that says why there is no job.
            None if flags.format() == Format::Sbatch => {
                say(&table::render(&self.document, false));
                flags.output.iter().for_each(|path| say(&format!("{} was not written.\n", path.display())));
                Ok(())
            }
            None => self.document.deliver(flags, &self.json, &self.csv),
        }
    }
}

impl Document {
    pub fn new(title: &str, header: Vec<(&'static str, String)>) -> Self {
        Self { title: title.into(), header, parts: Vec::new(), warnings: Vec::new(), scope: "" }
    }

    /// Writes this document, `json` or `csv`, whichever the format calls for, to stdout or to the `--output` file.
    pub fn deliver(&self, flags: &OutputFlags, json: &Value, csv: &Grid) -> Result<(), String> {
        output::deliver(&self.render(flags.format(), is_terminal(flags), json, csv), flags.output.as_deref())
    }

    /// The answers, and then the other parts, as people read them: without empty parts and empty columns.
    pub(super) fn answers_and_details(&self) -> (Vec<Part>, Vec<Part>) {
        let shown = self.parts.iter().filter_map(|part| match part {
            Part::Grid(grid) => grid.without_empty_columns().map(Part::Grid),
            Part::Lines(lines) | Part::Answer(lines) if lines.is_empty() => None,
            _ => Some(part.clone()),
        });
        shown.partition(|part| matches!(part, Part::Answer(_)))
    }

    pub(super) fn render(&self, format: Format, is_terminal: bool, json: &Value, csv: &Grid) -> String {
        match format {
            Format::Table | Format::Sbatch => table::render(self, is_terminal),
            Format::Json => format!("{json:#}\n"),
            Format::Csv => csv::render(csv),
            Format::Markdown => markdown::render(self),
            Format::Html => html::render(self),
        }
    }
}

/// Whether the output goes to a terminal, where colour and block characters are allowed.
pub(super) fn is_terminal(flags: &OutputFlags) -> bool {
    flags.output.is_none() && stdout().is_terminal()
}
