//! `--print-config`: prints each value of the resolved config, and where it comes from.

use serde_json::{Map, Value, json};

use crate::cli::SweepFlags;
use crate::config::module::{ModuleJob, ResolvedModule};
use crate::config::{self, Catalog, Resolved};
use crate::host::output;
use crate::report::{Grid, plain};
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;

pub(crate) fn run(flags: &SweepFlags, catalog: &Catalog) -> Result<Exit, Stop> {
    flags.check_written_files()?;
    // A user's module is not built, so its parameters cannot be counted.
    let (mut rows, settings, warnings, parameters) = if flags.model.module.is_given() {
        let ResolvedModule { job, settings, warnings } = flags.model.module_request(&Default::default()).resolve()?;
        (rows_of_module(job), settings, warnings, None)
    } else {
        let Resolved { config, settings, warnings } = config::resolve(&flags.model.request(), catalog)?;
        (Vec::new(), settings, warnings, Some(catalog.make(&config.spec)?.parameter_count()?))
    };
    rows.extend(settings.into_iter().map(|setting| (setting.key.into(), setting.value, setting.source)));
    let console = Console::new(true, None);
    warnings.into_iter().for_each(|warning| console.warn(Warning::Config(warning)));

    let config = config::nested_by_section(rows.iter().map(|(key, value, _)| (key.as_str(), value)));
    let sources: Map<_, _> = rows.iter().map(|(key, _, source)| (key.clone(), json!(source))).collect();
    let json = json!({"config": config, "sources": sources, "parameters": parameters});
    let cells = rows.into_iter().map(|(key, value, source)| vec![key, plain(&value), source]);
    let parameters_row = parameters.map(|count| vec!["parameters".into(), count.to_string(), "counted".into()]);
    let table = Grid::new(&["key", "value", "source"], cells.chain(parameters_row));
    let text = table.render(flags.report.output.format(), &json);
    output::deliver(&text, flags.report.output.output.as_deref())?;
    Ok(Exit::Success)
}

/// Each key that is offered to a constructor, with its value and its source. Only a trial shows which are taken.
fn rows_of_module(job: ModuleJob) -> Vec<(String, Value, String)> {
    let sections = [
        ("dataset", job.data.into_values().collect()),
        ("model", job.arguments),
        ("optimizer", [job.optimizer_arguments, job.optimizer.into_iter().collect()].concat()),
        ("loss", [job.loss_arguments, job.loss.into_iter().collect()].concat()),
    ];
    let mut rows: Vec<(String, Value, String)> = Vec::new();
    for (section, entries) in sections {
        for entry in entries {
            let key = format!("{section}.{}", entry.name);
            rows.retain(|(earlier, ..)| *earlier != key);
            rows.push((key, entry.value, entry.source));
        }
    }
    rows
}
