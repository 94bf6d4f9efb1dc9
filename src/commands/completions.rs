//! `sweep completions`: shell completions and the man page, both from the flag definitions.

use std::io::{self, Write};

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, CommandFactory, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::commands::Cli;
use crate::host::{gpus, output};
use crate::trial::exit::{Exit, Stop};

const EXAMPLES: &str = "\
Examples:
  source <(sweep completions bash)    In ~/.bashrc.
  source <(sweep completions zsh)     In ~/.zshrc, after compinit.
  sweep completions fish | source     In ~/.config/fish/config.fish.
  sweep completions --man | man -l -  Read about every command.";

/// Replaces the generated fish function of the same name, which stops completing at a flag that still lacks its value.
/// This one only looks at the first argument, since a subcommand can come nowhere else.
const FISH_NEEDS_COMMAND: &str = "
function __fish_sweep_needs_command
    set -l words (commandline -opc)
    not set -q words[2]; or not string match -v -- '-*' $words[2]
end
";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// The shell
    #[arg(ignore_case = true, required_unless_present = "man")]
    shell: Option<Shell>,
    /// Print the man page instead
    #[arg(long, conflicts_with = "shell")]
    man: bool,
}

pub(crate) fn run(flags: &Flags) -> Result<Exit, Stop> {
    let mut text = Vec::new();
    match flags.shell {
        Some(shell) => clap_complete::generate(shell, &mut visible_copy(&Cli::command()), "sweep", &mut text),
        None => write_man_page(&mut text).map_err(|error| error.to_string())?,
    }
    if flags.shell == Some(Shell::Fish) {
        text.extend(FISH_NEEDS_COMMAND.bytes());
    }
    output::print(&String::from_utf8_lossy(&text))?;
    Ok(Exit::Success)
}

/// Copies a command without its hidden subcommands and flags, because the generators would offer those too.
fn visible_copy(command: &Command) -> Command {
    let copy = Command::new(&*command.get_name().to_owned().leak())
        .args(command.get_arguments().filter(|arg| !arg.is_hide_set()).cloned().map(with_completions))
        .subcommands(command.get_subcommands().filter(|command| !command.is_hide_set()).map(visible_copy))
        .version(env!("CARGO_PKG_VERSION"));
    copy.about(command.get_about().cloned().unwrap_or_default())
}

/// Adds the values to complete for the flags that have parsers of their own, from which clap cannot learn them.
fn with_completions(arg: Arg) -> Arg {
    let choices = match arg.get_long() {
        Some("gpu") => gpus::all().into_iter().map(|gpu| &*gpu.name.leak()).chain(["all", "slurm"]).collect(),
        Some("device") => vec!["auto", "cpu", "cuda"],
        Some("precision") => vec!["f32", "f16", "bf16"],
        Some("logs") => return arg.value_hint(ValueHint::DirPath),
        _ => return arg,
    };
    arg.value_parser(PossibleValuesParser::new(choices))
}

/// Writes a single man page, with a section for each command.
fn write_man_page(page: &mut Vec<u8>) -> io::Result<()> {
    let sweep = Cli::command();
    let man = Man::new(sweep.clone());
    man.render_title(page)?;
    man.render_name_section(page)?;
    write_man_section("sweep", &sweep, page)?;
    for command in sweep.get_subcommands().filter(|command| !command.is_hide_set()) {
        write_man_section(&format!("sweep {}", command.get_name()), command, page)?;
    }
    Ok(())
}

fn write_man_section(name: &str, command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let mut command = command.clone().bin_name(name);
    let mut introduction = Roff::new();
    introduction.control("SH", [name.to_uppercase().as_str()]);
    introduction.text([roman(command.get_about().map(ToString::to_string).unwrap_or_default())]);
    let usage = command.render_usage();
    let examples = command.get_after_help().cloned();
    for text in [Some(usage), examples].into_iter().flatten() {
        // In roff, PP starts a paragraph, and the lines between nf and fi are kept as they are.
        introduction.control("PP", []).control("nf", []).text([roman(text.to_string())]).control("fi", []);
    }
    introduction.to_writer(page)?;

    // The generator makes each group of options a section (SH). Here they are subsections (SS) of their command.
    let mut options = Vec::new();
    Man::new(command).render_options_section(&mut options)?;
    page.write_all(String::from_utf8_lossy(&options).replace("\n.SH ", "\n.SS ").as_bytes())
}
