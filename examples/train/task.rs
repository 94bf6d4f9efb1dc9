//! What the config's model takes and gives: files become its samples, and its logits become labels.

use std::collections::BTreeSet;

use sweep::Config;

use crate::dataset::Pair;
use crate::decode::Picture;
use crate::{Result, resize};

/// The image, channels first and from 0 to 1, and the label of each pixel.
pub type Sample = [Vec<f32>; 2];

/// The shares of red, green and blue in grey.
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

pub struct Task {
    /// Height and width.
    pub size: [usize; 2],
    channels: usize,
    classes: usize,
}

impl Task {
    pub fn of(config: &Config) -> Result<Self> {
        let (size, classes) = (config.get("dataset.image_size"), config.get("dataset.num_classes"));
        match (size, config.get("dataset.in_channels"), classes) {
            (Some(size), Some(channels @ (1 | 3 | 4)), Some(classes)) => Ok(Self { size, channels, classes }),
            (_, Some(channels), Some(_)) => {
                Err(format!("dataset.in_channels is {channels}, but a PNG is read as 1, 3 or 4 channels").into())
            }
            _ => Err("this example trains xnet2d, and the config names another model".into()),
        }
    }

    /// How many labels a mask can hold, the background's 0 among them.
    pub fn labels(&self) -> usize {
        self.classes.max(2)
    }

    /// Each pixel's likeliest label.
    pub fn labels_of(&self, logits: &[f32]) -> Vec<usize> {
        if self.classes == 1 {
            return logits.iter().map(|&logit| usize::from(logit > 0.0)).collect();
        }
        let pixels = logits.len() / self.classes;
        let likeliest = |pixel: usize| {
            let logit = |class: usize| logits[class * pixels + pixel];
            (1..self.classes).fold(0, |best, class| if logit(class) > logit(best) { class } else { best })
        };
        (0..pixels).map(likeliest).collect()
    }

    pub fn read(&self, pair: &Pair) -> Result<Sample> {
        let (image, mask) = (Picture::open(&pair.image)?, Picture::open(&pair.mask)?);
        let (image_name, mask_name) = (pair.image.display(), pair.mask.display());
        if image.size != mask.size {
            let ([height, width], [mask_height, mask_width]) = (image.size, mask.size);
            let problem =
                format!("{mask_name} is {mask_height} x {mask_width}, but {image_name} is {height} x {width}");
            return Err(problem.into());
        }
        let planes = self.planes(&image).map_err(|problem| format!("{image_name}: {problem}"))?;
        let planes: Vec<_> = planes.into_iter().map(|plane| resize::smooth(plane, image.size, self.size)).collect();
        let labels = self.mask_labels(&mask).map_err(|problem| format!("{mask_name}: {problem}"))?;
        Ok([planes.concat(), resize::nearest(labels, mask.size, self.size)])
    }

    fn planes(&self, image: &Picture) -> Result<Vec<Vec<f32>>> {
        let share = |value: u16| f32::from(value) / f32::from(image.white);
        let plane = |channel| image.values.iter().skip(channel).step_by(image.channels).copied().map(share).collect();
        let grey = |colour: [u16; 3]| colour.into_iter().zip(LUMA).map(|(value, luma)| share(value) * luma).sum();
        Ok(match (self.channels, image.channels) {
            (4, ..4) => return Err("dataset.in_channels is 4, but this file is not RGBA".into()),
            (channels, 1 | 2) => vec![plane(0); channels],
            (1, _) => vec![image.colours().map(grey).collect()],
            (channels, _) => (0..channels).map(plane).collect(),
        })
    }

    /// A palette's indices are the labels, unless its colours are distinct labels themselves: tools that shrink a grey
    /// file give it a palette in any order.
    fn mask_labels(&self, mask: &Picture) -> Result<Vec<f32>> {
        let label = |value: u16| match usize::from(value) {
            label if label < self.labels() => Ok(value),
            _ if self.labels() == 2 && value == mask.white => Ok(1),
            _ if self.labels() == 2 => {
                Err(format!("holds {value}, but a binary mask holds 0 and 1, or 0 and {}", mask.white))
            }
            _ => Err(format!("holds {value}, but the config's classes run from 0 to {}", self.classes - 1)),
        };
        let of_colour = |colour @ [red, green, blue]: [u16; 3]| match red == green && red == blue {
            true => label(red),
            false => Err(format!("holds the colour {colour:?}; save masks in grey, or with a palette")),
        };
        let by_colour: std::result::Result<Vec<u16>, String> = mask.colours().map(of_colour).collect();
        let labels = match &mask.indices {
            Some(indices) if !by_colour.as_ref().is_ok_and(|labels| distinct(labels) == distinct(indices)) => {
                indices.iter().copied().map(label).collect()
            }
            _ => by_colour,
        };
        Ok(labels?.into_iter().map(f32::from).collect())
    }
}

fn distinct(values: &[u16]) -> usize {
    values.iter().collect::<BTreeSet<_>>().len()
}
