//! Holds the manual to the real program: docs/reference.md has every flag and JSON field, and no link is broken.
//!
//! `UPDATE_REFERENCE=1 cargo test --test reference` rewrites the page's flags from `--help`.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use support::scripts::{Scratch, case, case_path, cuda_python};
use support::{Run, TINY, command};

const PAGE: &str = "docs/reference.md";
const FLAGS_START: &str =
    "<!-- The flags are generated from --help: UPDATE_REFERENCE=1 cargo test --test reference -->\n";
const FLAGS_END: &str = "<!-- End of the generated flags. -->\n";

/// The keys inside these fields are those of the user's config.
const USER_KEYED_FIELDS: [&str; 4] = ["variant", "reference", "config", "sources"];

fn sweep(arguments: &str) -> Run {
    Run::of(command(arguments).env("CUDA_VISIBLE_DEVICES", ""))
}

/// A flag, an argument or a subcommand, as the help lists it.
#[derive(Clone, PartialEq)]
struct Entry {
    usage: String,
    meaning: String,
}

impl Entry {
    fn row(&self) -> String {
        let meaning = self.meaning.replace('_', r"\_");
        format!("| `{}` | {} |\n", self.usage.replace('|', r"\|"), meaning.replace('|', r"\|"))
    }

    /// `--output` for `-o, --output <FILE>`.
    fn name(&self) -> &str {
        self.usage.split(' ').find(|word| word.starts_with("--")).unwrap_or(&self.usage)
    }
}

/// The entries under each heading of a command's help. The short help has one line for each, and the same text.
fn help_sections(subcommand: &str) -> Vec<(String, Vec<Entry>)> {
    let help = sweep(&format!("{subcommand} -h")).exits(0).stdout;
    let paragraphs = help.split("\n\n").filter_map(|paragraph| paragraph.split_once(":\n"));
    let entry = |line: &str| {
        let (usage, meaning) = line.trim().split_once("  ").unwrap_or_else(|| panic!("{line:?} has no help"));
        Entry { usage: usage.into(), meaning: meaning.trim().into() }
    };
    let is_claps_own = |entry: &Entry| ["help", "--help", "--version"].contains(&entry.name());
    paragraphs
        .filter(|(heading, _)| !["Examples", "Exit status"].contains(heading))
        .map(|(heading, lines)| (heading.into(), lines.lines().map(entry).filter(|it| !is_claps_own(it)).collect()))
        .collect()
}

fn table(heading: &str, entries: &[Entry]) -> String {
    let rows: String = entries.iter().map(Entry::row).collect();
    if entries.is_empty() { String::new() } else { format!("\n| {heading} | meaning |\n|---|---|\n{rows}") }
}

/// A subcommand only names the flags that it has in common with a command above it.
fn flag_tables() -> String {
    let mut sections = help_sections("");
    let (_, subcommands) = sections.remove(sections.iter().position(|(heading, _)| heading == "Commands").unwrap());
    let mut text = String::from("\n### `sweep`\n");
    text.extend(sections.iter().map(|(heading, entries)| table(heading, entries)));

    let mut listed: Vec<Entry> = sections.into_iter().flat_map(|(_, entries)| entries).collect();
    for Entry { usage: subcommand, meaning } in subcommands {
        let entries = help_sections(&subcommand).into_iter().flat_map(|(_, entries)| entries);
        let (shared, own): (Vec<_>, Vec<_>) = entries.partition(|entry| listed.contains(entry));
        text += &format!("\n### `sweep {subcommand}`\n\n{meaning}.\n{}", table("flag", &own));
        if !shared.is_empty() {
            let names: Vec<_> = shared.iter().map(|entry| format!("`{}`", entry.name())).collect();
            text += &format!("\nAs above: {}.\n", names.join(", "));
        }
        listed.extend(own);
    }
    text
}

#[test]
fn the_flags_are_those_of_the_help() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(FLAGS_START).unwrap();
    let (_, after) = rest.split_once(FLAGS_END).unwrap();
    let fresh = format!("{before}{FLAGS_START}{}\n{FLAGS_END}{after}", flag_tables());
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        // The other tests read the page meanwhile.
        return sweep::engine::write_atomically(Path::new(PAGE), |path| fs::write(path, fresh)).unwrap();
    }
    assert!(page == fresh, "{PAGE} is stale; run `UPDATE_REFERENCE=1 cargo test --test reference`");
}

fn fields(value: &Value) -> BTreeSet<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(fields).collect(),
        Value::Object(object) => {
            let inner = object.iter().filter(|(key, _)| !USER_KEYED_FIELDS.contains(&key.as_str()));
            inner.flat_map(|(_, value)| fields(value)).chain(object.keys().map(String::as_str)).collect()
        }
        _ => BTreeSet::new(),
    }
}

#[track_caller]
fn assert_fields_are_named(run: Run) {
    let page = fs::read_to_string(PAGE).unwrap();
    let (_, json_section) = page.split_once("\n## JSON\n").unwrap();
    let report = run.json();
    let missing: Vec<_> =
        fields(&report).into_iter().filter(|field| !json_section.contains(&format!("`{field}`"))).collect();
    assert!(missing.is_empty(), "{PAGE} does not name {missing:?}");
}

#[test]
fn every_field_of_a_report_is_named() {
    let folder = Scratch::new();
    let baseline = folder.path("baseline.json").display().to_string();
    sweep(&format!("--gpu t4 --batch-sizes 2 --output '{baseline}'")).exits(0);
    for arguments in [
        "gpus",
        "--print-config",
        "--gpu t4 --batch-sizes 512",
        "--gpu t4 --gpus 2 --effective-batch 64 --set train.batch_size=8",
        "--gpu t4,l4 --batch-sizes 2 --vary train.precision=f32,f16",
        "--gpu t4 --batch-sizes 2 --maximize dataset.image_size=32..64",
        &format!("--gpu t4 --batch-sizes 2 --baseline '{baseline}'"),
        &format!("{TINY} --device cpu --batch-sizes 2 --vary train.ema=false,true"),
        &format!("profile {TINY} --device cpu --threshold 0"),
        &format!("leak {TINY} --device cpu --steps 4 --stage forward"),
        &format!("compare {TINY} --device cpu --batch-sizes 2 --repeats 1 --vary train.checkpointing=false,true"),
    ] {
        assert_fields_are_named(sweep(&format!("{arguments} --format json")));
    }
    assert_fields_are_named(folder.exec("--batch-sizes 2", "true"));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn every_field_of_a_report_on_pytorch_is_named() {
    let folder = Scratch::new().with("net.py", "import torch\ndef net():\n    return torch.nn.Linear(4, 4)\n");
    assert_fields_are_named(folder.emulate("exec", "--memory 256MiB --batch-sizes 8 512", &case("plain")).exits(0));
    assert_fields_are_named(
        folder.emulate("profile", "--memory 256MiB --batch-size 512 --lines", &case("plain")).exits(1),
    );
    assert_fields_are_named(folder.emulate("leak", "", &case_path("leaky")).exits(1));
    let module = format!("--model net.py:net --python '{}' --input 4 --gpu t4 --estimate", cuda_python());
    let mut module = command(&format!("{module} --batch-sizes 2 --logs logs --format json"));
    assert_fields_are_named(Run::of(module.current_dir(folder.path(""))).exits(0));
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let others = ["README.md", "ARCHITECTURE.md", "CHANGELOG.md", "bench/README.md", "engine/README.md"];
    let manual = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    for page in manual.filter(|path| path.extension() == Some("md".as_ref())).chain(others.map(PathBuf::from)) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            let exists =
                if heading.is_empty() { target.exists() } else { fs::read_to_string(target).is_ok_and(has_heading) };
            assert!(exists, "{}: {link} leads nowhere", page.display());
        }
    }
}
