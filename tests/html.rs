//! Users' text stays text in HTML, markdown and CSV, by whichever way it reaches a report.
//!
//! The tests that need PyTorch are ignored; `make test` runs them. tests/browser looks at the pages themselves.
#![cfg(target_os = "linux")]

mod support;

use support::scripts::{Scratch, python};
use support::{Run, TINY, assert_has, command};

/// A formula, a tag, a link and the end of a table's cell. It is also a file's name, a module's, and plain YAML.
const PLANTED: &str = "=1+1<script>|[a](b)";
const IN_HTML: &str = "=1+1&lt;script&gt;|[a](b)";
const IN_MARKDOWN: &str = r"=1+1&lt;script&gt;\|[a]\(b)";

/// One report in each of the formats, which have been checked.
struct Reports {
    html: String,
    markdown: String,
    csv: Vec<Vec<String>>,
}

impl Reports {
    #[track_caller]
    fn of(scratch: &Scratch, flags: &str, words: &str, status: i32) -> Self {
        let [html, markdown, csv] = ["html", "markdown", "csv"].map(|format| {
            let mut command = command(&format!("{flags} --format {format} {words}"));
            command.current_dir(scratch.path("")).env("CUDA_VISIBLE_DEVICES", "");
            command.env("VERSION", env!("CARGO_PKG_VERSION")).env("GPU_NAME", PLANTED);
            Run::of(command.env("LAST_WORDS", format!("```\r{PLANTED}\n\u{1b}[2J</pre>"))).exits(status).stdout
        });
        for text in [&html, &markdown, &csv] {
            assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        }
        assert!(!html.contains("<script") && html.matches("<pre>").count() == html.matches("</pre>").count(), "{html}");
        check_markdown(&markdown);
        let csv = cells(&csv);
        for row in &csv {
            assert_eq!(row.len(), csv[0].len(), "{row:?}");
            let is_formula =
                |cell: &&String| cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
            assert_eq!(row.iter().find(is_formula), None);
        }
        Self { html, markdown, csv }
    }

    /// The planted text is there to read, where `context` has `{}`.
    #[track_caller]
    fn show(&self, context: &str) -> &Self {
        assert_has(&self.html, &[&context.replace("{}", IN_HTML)]);
        assert_has(&self.markdown, &[&context.replace("{}", IN_MARKDOWN)]);
        self
    }

    /// `escape_code` is what is left of the terminal code in the log. A script's log loses all of it.
    #[track_caller]
    fn show_log(&self, escape_code: &str) -> &Self {
        assert_has(&self.html, &["<pre>```", &format!("{IN_HTML}\n{escape_code}&lt;/pre&gt;")]);
        assert_has(&self.markdown, &["\n\n    ```", &format!(" {PLANTED}\n    {escape_code}</pre>\n")]);
        self
    }

    /// Some cell of the column begins with the planted text, behind the mark that keeps it text.
    #[track_caller]
    fn hold(&self, column: &str) -> &Self {
        let column = self.csv[0].iter().position(|name| name == column).unwrap();
        assert!(self.csv.iter().any(|row| row[column].starts_with(&format!("'{PLANTED}"))), "{:?}", self.csv);
        self
    }
}

#[track_caller]
fn check_markdown(text: &str) {
    for block in text.split("\n\n").filter(|block| !block.lines().all(|line| line.starts_with("    "))) {
        assert!(!block.contains('<') && !block.contains("]("), "{block}");
        let bars = |line: &str| line.replace(r"\|", "").matches('|').count();
        assert!(block.lines().all(|line| Some(bars(line)) == block.lines().next().map(bars)), "{block}");
    }
}

/// Reads CSV as RFC 4180 has it.
fn cells(text: &str) -> Vec<Vec<String>> {
    fn split(text: &str, separator: char) -> Vec<&str> {
        let mut is_quoted = false;
        let is_separator = |c| {
            is_quoted ^= c == '"';
            c == separator && !is_quoted
        };
        text.split(is_separator).collect()
    }
    let unquoted =
        |cell: &str| cell.strip_prefix('"').map_or(cell.into(), |it| it[..it.len() - 1].replace("\"\"", "\""));
    let rows = split(text.strip_suffix('\n').unwrap(), '\n');
    rows.into_iter().map(|row| split(row, ',').into_iter().map(unquoted).collect()).collect()
}

#[test]
fn a_varied_key_and_its_values_stay_text() {
    // Punctuation in a key does not count, and of a class's path only the end does.
    let vary = format!("{TINY} --gpu t4 --batch-sizes 2 4 --vary '+optimizer.<name>={PLANTED}.SGD,adam'");
    for name in ["", "compare"] {
        let reports = Reports::of(&Scratch::new(), &format!("{name} {vary}"), "", 0);
        reports.show("+optimizer.&lt;name&gt;").show("{}.SGD").hold("'+optimizer.<name>");
    }
}

#[test]
fn a_warning_that_names_a_variant_stays_text() {
    let flags = format!("{TINY} --gpu t4 --batch-sizes 2 --reserve 14200MiB --vary 'optimizer.name={PLANTED}.SGD'");
    Reports::of(&Scratch::new(), &flags, "", 0).show("optimizer.name={}.SGD: batch 2 fits, but");
}

#[test]
fn the_name_of_a_config_stays_text() {
    let scratch = Scratch::new().with(PLANTED, "dataset:\n  num_classes: 2\n");
    Reports::of(&scratch, &format!("--print-config --config '{PLANTED}'"), "", 0).show("{}:2").hold("source");
}

#[test]
fn the_name_of_a_card_and_a_workers_last_words_stay_text_in_every_command() {
    let scratch = Scratch::new().with("worker.sh", include_str!("browser/worker.sh"));
    for name in ["", "profile", "leak --stage forward", "compare --vary train.ema=false,true"] {
        let flags = format!("{name} {TINY} --device cuda --launcher 'sh worker.sh' --batch-sizes 77");
        let reports = Reports::of(&scratch, &flags, "", 3);
        reports.show("CUDA: {}").show_log(" [2J");
        if matches!(name, "" | "profile") {
            reports.hold("device");
        }
    }
}

#[test]
fn a_scripts_command_error_and_log_stay_text() {
    let script = format!("printf '%s\\n' \"$LAST_WORDS\" 'ValueError: {PLANTED}' >&2; exit 1");
    let scratch = Scratch::new().with("train.sh", &script);
    let (flags, words) =
        (format!("--device cpu --logs '{PLANTED}' --batch-sizes 2"), format!("-- sh train.sh '{PLANTED}' {{batch}}"));
    for name in ["exec", "profile", "leak"] {
        let reports = Reports::of(&scratch, &format!("{name} {flags}"), &words, 3);
        reports.show("sh train.sh '{}'").show("ValueError: {}").show_log("");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_scripts_modules_and_files_stay_text() {
    let file = format!("{PLANTED}.py");
    let scratch = Scratch::new().with(&file, include_str!("browser/planted.py"));
    let words = format!("-- '{}' '{file}' '{PLANTED}-layer'", python());
    let profile = Reports::of(&scratch, "profile --device cpu --logs logs --lines --threshold 1KiB", &words, 0);
    profile.show("{}-layer").show("{}.py:16").hold("module").hold("line");
    Reports::of(&scratch, "leak --device cpu --logs logs", &words, 1).show("{}.py:16");
}
