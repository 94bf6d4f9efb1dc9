//! The optimizer, with PyTorch's defaults and rules.

use sweep_engine::Optimizer;

use super::error::Result;
use super::reader::Reader;
use super::tree::Node;
use super::values::{self, boolean, fraction, non_negative};

const NAMES: &[&[&str]] = &[&["adamw", "adamw_torch", "adamw_torch_fused"], &["adam"], &["sgd"]];
const ADAM_KEYS: &[&str] =
    &["optimizer.betas", "optimizer.beta1", "optimizer.beta2", "optimizer.eps", "optimizer.amsgrad"];
const SGD_KEYS: &[&str] = &["optimizer.momentum", "optimizer.nesterov"];

pub(super) fn read(reader: &mut Reader) -> Result<Optimizer> {
    let name = reader.get_or_default("optimizer.name", "adamw", |node| {
        values::choice(&values::class_name(node), node, NAMES).map_err(|problem| {
            format!("{problem}. Optimizers differ in memory: choose the nearest with --set optimizer.name=NAME")
        })
    })?;
    warn_of_other_optimizers_keys(reader, name);
    let lr = reader.get_or_default("optimizer.lr", 1e-3, non_negative)?;
    let default_decay = if name == "adamw" { 0.01 } else { 0.0 };
    let weight_decay = reader.get_or_default("optimizer.weight_decay", default_decay, non_negative)?;
    if name == "sgd" {
        let momentum = reader.get_or_default("optimizer.momentum", 0.0, non_negative)?;
        let nesterov = reader.get_or_default("optimizer.nesterov", false, boolean)?;
        if nesterov && momentum == 0.0 {
            return Err(reader.error_about("optimizer.nesterov", "needs optimizer.momentum above 0"));
        }
        return Ok(Optimizer::Sgd { lr, momentum, nesterov, weight_decay });
    }
    if let Some(amsgrad) = reader.get("optimizer.amsgrad", boolean)?.filter(|amsgrad| amsgrad.value) {
        return Err(amsgrad.occurrence.error(
            "keeps 4 more bytes for each parameter, and sweep does not have it; \
             pass --set optimizer.amsgrad=false for the figures without it",
        ));
    }
    let betas = betas(reader)?;
    let eps = reader.get_or_default("optimizer.eps", 1e-8, non_negative)?;
    Ok(match name {
        "adam" => Optimizer::Adam { lr, betas, eps, weight_decay },
        _ => Optimizer::AdamW { lr, betas, eps, weight_decay },
    })
}

/// A file that names its optimizer often keeps the keys of other optimizers too, so those get no warning. On the
/// command line, or where no optimizer is named, such a key is probably a mistake.
fn warn_of_other_optimizers_keys(reader: &mut Reader, name: &str) {
    let is_named = reader.is_set("optimizer.name");
    for occurrence in reader.occurrences_of(if name == "sgd" { ADAM_KEYS } else { SGD_KEYS }) {
        if occurrence.node.origin.is_command_line() || (!is_named && !values::is_off(&occurrence.node)) {
            reader.warn(occurrence.warning(&format!("is ignored, because the optimizer is {name}")));
        }
    }
}

/// Reads the pair `betas`, and then `beta1` and `beta2`, each of which replaces its half unless its rank is lower.
fn betas(reader: &mut Reader) -> Result<[f64; 2]> {
    let pair = reader.get("optimizer.betas", beta_pair)?;
    let mut betas = pair.as_ref().map_or([0.9, 0.999], |pair| pair.value);
    let mut source = pair.as_ref().map(|pair| pair.occurrence.clone());
    for (beta, key) in betas.iter_mut().zip(["optimizer.beta1", "optimizer.beta2"]) {
        let Some(single) = reader.get(key, fraction)? else { continue };
        match &pair {
            Some(pair) if pair.occurrence.rank > single.occurrence.rank => {}
            Some(pair) if pair.occurrence.rank == single.occurrence.rank && *beta != single.value => {
                return Err(single.occurrence.conflict(&pair.occurrence, "--set optimizer.betas=VALUE"));
            }
            _ => {
                *beta = single.value;
                source = Some(single.occurrence);
            }
        }
    }
    reader.record("optimizer.betas", &betas, source.as_ref());
    Ok(betas)
}

fn beta_pair(node: &Node) -> Result<[f64; 2], String> {
    let beta = |node| fraction(node).map_err(|problem| format!("has an entry that {problem}"));
    match values::list(node)?.as_slice() {
        [first, second] => Ok([beta(first)?, beta(second)?]),
        _ => Err(format!("must be two numbers such as [0.9, 0.999], not {node}")),
    }
}
