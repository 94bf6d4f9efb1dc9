//! Draws a data set for the `train` example: discs, boxes and triangles on a shaded ground, under noise.

#[path = "train/encode.rs"]
mod encode;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, value_parser};
use png::{BitDepth, ColorType};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::prelude::*;

const NOISE: f32 = 0.2;

/// Draws images/ and masks/ of random shapes, for the train example
#[derive(Parser)]
#[command(name = "shapes")]
struct Flags {
    /// Where images/ and masks/ are made
    folder: PathBuf,
    /// How many images
    #[arg(long, value_name = "N", default_value = "200", value_parser = value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// Their height and width
    #[arg(long, value_name = "N", default_value = "64", value_parser = value_parser!(u16).range(8..=4096))]
    size: u16,
    /// Label discs 1, boxes 2 and triangles 3, for num_classes: 4. Without it every shape is 255
    #[arg(long)]
    by_kind: bool,
    /// The same seed gives the same files
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
}

#[derive(Clone, Copy)]
enum Kind {
    Disc = 1,
    Box,
    Triangle,
}

/// Lengths are shares of the image's side.
struct Shape {
    kind: Kind,
    centre: [f32; 2],
    radius: f32,
    /// The sine and cosine of its angle.
    turn: (f32, f32),
    colour: [f32; 3],
}

impl Shape {
    fn random(rng: &mut impl Rng) -> Self {
        Self {
            kind: [Kind::Disc, Kind::Box, Kind::Triangle][rng.random_range(0..3)],
            centre: std::array::from_fn(|_| rng.random_range(0.15..0.85)),
            radius: rng.random_range(0.12..0.25),
            turn: rng.random_range(0.0..std::f32::consts::TAU).sin_cos(),
            colour: std::array::from_fn(|_| rng.random_range(0.35..0.9)),
        }
    }

    fn covers(&self, x: f32, y: f32) -> bool {
        let ((sin, cos), x, y) = (self.turn, (x - self.centre[0]) / self.radius, (y - self.centre[1]) / self.radius);
        let (x, y) = (cos * x + sin * y, cos * y - sin * x);
        match self.kind {
            Kind::Disc => x * x + y * y < 1.0,
            Kind::Box => x.abs() < 0.9 && y.abs() < 0.7,
            Kind::Triangle => y > -0.6 && y + 1.7 * x.abs() < 1.2,
        }
    }
}

/// An RGB image and its mask.
fn draw(flags: &Flags, rng: &mut impl Rng) -> (Vec<u8>, Vec<u8>) {
    let shapes: Vec<_> = (0..rng.random_range(1..=3)).map(|_| Shape::random(rng)).collect();
    let [left, right]: [[f32; 3]; 2] = std::array::from_fn(|_| std::array::from_fn(|_| rng.random_range(0.05..0.45)));
    let places = || (0..flags.size).map(|at| (f32::from(at) + 0.5) / f32::from(flags.size));
    let (mut image, mut mask) = (Vec::new(), Vec::new());
    for (x, y) in places().flat_map(|y| places().map(move |x| (x, y))) {
        let top = shapes.iter().find(|shape| shape.covers(x, y));
        let ground = std::array::from_fn(|channel| left[channel] + x * (right[channel] - left[channel]));
        let colour = top.map_or(ground, |shape| shape.colour);
        image.extend(colour.map(|value| (255.0 * (value + NOISE * (2.0 * rng.random::<f32>() - 1.0))) as u8));
        mask.push(top.map_or(0, |shape| if flags.by_kind { shape.kind as u8 } else { u8::MAX }));
    }
    (image, mask)
}

fn write_all(flags: &Flags) -> Result<(), String> {
    let [images, masks] = ["images", "masks"].map(|name| flags.folder.join(name));
    if let Some(taken) = [&images, &masks].into_iter().find(|folder| folder.exists()) {
        return Err(format!("{} exists already; name another folder, or remove it", taken.display()));
    }
    for folder in [&images, &masks] {
        fs::create_dir_all(folder).map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
    }
    let mut seeds = Pcg64Mcg::seed_from_u64(flags.seed);
    let seeds: Vec<u64> = (0..flags.count).map(|_| seeds.random()).collect();
    seeds.into_par_iter().enumerate().try_for_each(|(index, seed)| {
        let (image, mask) = draw(flags, &mut Pcg64Mcg::seed_from_u64(seed));
        let write = |folder: &Path, colour, bytes: &[u8]| {
            let path = folder.join(format!("{index:06}.png"));
            encode::write(&path, [flags.size.into(); 2], colour, BitDepth::Eight, bytes)
        };
        write(&images, ColorType::Rgb, &image)?;
        write(&masks, ColorType::Grayscale, &mask)
    })
}

fn main() -> ExitCode {
    match write_all(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
