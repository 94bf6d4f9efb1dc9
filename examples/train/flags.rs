//! The command line. Its doc comments are the text of `--help`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Parser;

/// Trains XNet2d on PNG images and masks, at the batch that sweep recommends
#[derive(Debug, Parser)]
#[command(name = "train")]
pub struct Flags {
    /// The training config, as sweep reads it
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Override config keys; values are YAML
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    pub set: Vec<String>,
    /// A folder with images/NAME.png and masks/NAME.png
    #[arg(long, value_name = "FOLDER")]
    pub data: PathBuf,
    /// A new or empty folder for checkpoints and predictions
    #[arg(long, value_name = "FOLDER")]
    pub output: PathBuf,
    /// Passes over the training images
    #[arg(long, value_name = "N", default_value = "10")]
    pub epochs: NonZeroUsize,
    /// The share of the images that is kept for validation
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = clap::value_parser!(u8).range(1..100))]
    pub validation: u8,
    /// The same seed gives the same first weights, split and order
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Start from this state dict (safetensors), with a fresh optimizer
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,

    /// auto is CUDA where there is a GPU
    #[arg(long, value_name = "auto|cpu|cuda|cuda:N", default_value = "auto", help_heading = "Batch")]
    pub device: String,
    /// A real cap on the allocator, such as 24GiB, for the sweep and for the run
    #[arg(long, value_name = "SIZE", help_heading = "Batch")]
    pub memory: Option<String>,
    /// Let sweep find the batch and the accumulation that make this many images a step
    #[arg(long, value_name = "N", help_heading = "Batch")]
    pub effective_batch: Option<NonZeroUsize>,
    /// Train at this batch instead of the recommended one
    #[arg(long, value_name = "N", help_heading = "Batch")]
    pub batch: Option<NonZeroUsize>,
    /// Batches to a step [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "effective_batch", help_heading = "Batch")]
    pub accumulate: Option<NonZeroUsize>,
}
