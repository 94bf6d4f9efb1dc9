//! `sweep init`: writes a config file in which comments explain each key.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::config::{self, Catalog};
use crate::host::output;
use crate::trial::console::say;
use crate::trial::exit::{Exit, Stop};

const EXAMPLES: &str = "\
Examples:
  sweep init               Write train.yaml.
  sweep init small.yaml    Write another file.
  sweep init -             Print the config.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// The file to write, or - for stdout
    #[arg(default_value = "train.yaml")]
    file: PathBuf,
    /// Replace the file if it exists
    #[arg(long, short)]
    force: bool,
}

pub(crate) fn run(Flags { file, force }: &Flags, catalog: &Catalog) -> Result<Exit, Stop> {
    let text = &config::starter_config(catalog)?;
    if file == Path::new("-") {
        output::print(text)?;
        return Ok(Exit::Success);
    }
    output::check_writable("init", file)?;
    let name = file.to_string_lossy();
    let may_exist = *force || output::is_stream(file);
    let written = if may_exist { output::replace(file, text) } else { create_new(file, text) };
    written.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => format!("{name} exists; name another file, or pass --force to replace it"),
        _ => format!("cannot write {name}: {error}"),
    })?;
    let quoted_name = shlex::try_quote(&name).unwrap_or_default();
    say(&format!("Wrote {name}. Edit it, then run: sweep --config {quoted_name}"));
    Ok(Exit::Success)
}

/// Fails if the file exists. If the text cannot be written in full, the partial file is removed.
fn create_new(path: &Path, text: &str) -> io::Result<()> {
    let written = File::create_new(path)?.write_all(text.as_bytes());
    if written.is_err() {
        // The error to report is that of the write.
        let _ = fs::remove_file(path);
    }
    written
}
