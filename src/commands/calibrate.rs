//! `sweep calibrate`: measures the memory and the ops of the GPU here, and saves them for later estimates.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use sweep_engine::write_atomically;

use crate::cli::values;
use crate::host::gpus::calibration::{self, Calibration};
use crate::host::size::show;
use crate::host::{gpus, output};
use crate::script;
use crate::trial::console::say;
use crate::trial::exit::{Exit, Stop};

const EXAMPLES: &str = "\
Examples:
  srun -p gpu --gres=gpu:1 sweep calibrate    Later estimates for that GPU use what this measures.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// The Python that has your PyTorch [default: python, or else python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<String>,
    /// How long to measure. Nothing else may use the GPU meanwhile
    #[arg(long, value_name = "SECONDS", default_value = "150", value_parser = values::seconds)]
    duration: Duration,
}

pub(crate) fn run(Flags { python, duration }: &Flags) -> Result<Exit, Stop> {
    let folder =
        calibration::folder().ok_or("set HOME or XDG_DATA_HOME, under which calibrations are saved".to_owned())?;
    fs::create_dir_all(&folder).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    output::check_writable("calibrate", &folder.join("calibration"))?;
    let scratch = output::private_folder("sweep-calibration-", &env::temp_dir())
        .map_err(|error| format!("cannot create a temporary folder: {error}"))?;

    say(&format!("Measuring single ops on the first GPU for {} s.", duration.as_secs()));
    let measured = measure(python.as_deref().unwrap_or_else(|| script::default_python()), *duration, scratch.path())?;
    let header = Calibration::read(&measured)?.header;
    let name = gpus::name_for_calibration(&header.gpu);
    let path = folder.join(calibration::file_name(&name));
    write_atomically(&path, |temporary| fs::copy(&measured, temporary).map(drop))
        .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    let (total, context) = (show(header.total_bytes), show(header.context_bytes));
    output::print(&format!(
        "{} has {total}, of which the context takes {context}.\nEstimates with --gpu {name} now use {}.\n",
        header.gpu,
        path.display()
    ))?;
    Ok(Exit::Success)
}

/// Returns the file that hook/sweep_hook/calibration/ has written into `scratch`.
fn measure(python: &str, duration: Duration, scratch: &Path) -> Result<PathBuf, String> {
    let search_path = script::install_hook(scratch).map_err(|error| format!("cannot unpack the hook: {error}"))?;
    let file = scratch.join("measured");
    // The search path is set from within, since Python would put the working directory before PYTHONPATH.
    let code = "import sys; sys.path[0] = sys.argv.pop(1); from sweep_hook.calibration import measure; measure.main()";
    let mut command = Command::new(python);
    command.args(["-c", code]).args([&search_path, &file]).arg(duration.as_secs_f64().to_string());
    match command.status() {
        Ok(status) if status.success() => Ok(file),
        Ok(_) => Err(format!("{python} could not calibrate; it needs a GPU and PyTorch 2.4 or later for CUDA")),
        Err(error) => Err(format!("cannot run {python}: {error}; name your Python with --python")),
    }
}
