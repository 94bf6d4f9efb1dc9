//! Reads a PNG file of any colour type and depth.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use png::{ColorType, Decoder};

use crate::Result;

/// A few bytes of header can claim any size.
const MOST_PIXELS: u64 = 1 << 27;

pub struct Picture {
    /// Height and width.
    pub size: [usize; 2],
    /// 1 or 2 are grey, 3 or 4 are colour, and an even number ends in alpha.
    pub channels: usize,
    /// Pixel by pixel. A palette has been looked up.
    pub values: Vec<u16>,
    /// The largest value that the file's depth holds.
    pub white: u16,
    /// Each pixel's place in the palette, if there is one.
    pub indices: Option<Vec<u16>>,
}

impl Picture {
    pub fn open(path: &Path) -> Result<Self> {
        Self::decode(path).map_err(|cause| format!("{}: cannot be read as a PNG: {cause}", path.display()).into())
    }

    fn decode(path: &Path) -> Result<Self> {
        let mut reader = Decoder::new(BufReader::new(File::open(path)?)).read_info()?;
        let (width, height) = reader.info().size();
        let bytes = reader.output_buffer_size().filter(|_| u64::from(width) * u64::from(height) <= MOST_PIXELS);
        let mut bytes = vec![0; bytes.ok_or_else(|| format!("{height} x {width} is more than 2^27 pixels"))?];
        let frame = reader.next_frame(&mut bytes)?;

        let (size, channels) = ([frame.height as usize, frame.width as usize], frame.color_type.samples());
        let bits = frame.bit_depth as usize;
        let mut values = Vec::with_capacity(size[0] * size[1] * channels);
        for row in bytes[..frame.buffer_size()].chunks(frame.line_size) {
            unpack(row, bits, size[1] * channels, &mut values);
        }
        if frame.color_type != ColorType::Indexed {
            return Ok(Self { size, channels, values, white: u16::MAX >> (16 - bits), indices: None });
        }
        let (palette, _) = reader.info().palette.as_deref().unwrap_or_default().as_chunks::<3>();
        let mut colours = Vec::with_capacity(3 * values.len());
        for &index in &values {
            let colour = palette.get(usize::from(index)).ok_or_else(|| format!("its palette has no colour {index}"))?;
            colours.extend(colour.map(u16::from));
        }
        Ok(Self { size, channels: 3, values: colours, white: 255, indices: Some(values) })
    }

    /// Red, green and blue of each pixel.
    pub fn colours(&self) -> impl Iterator<Item = [u16; 3]> {
        self.values.chunks_exact(self.channels).map(|pixel| pixel.first_chunk().copied().unwrap_or([pixel[0]; 3]))
    }
}

/// Values are packed from the highest bit down, and each row starts on a byte.
fn unpack(row: &[u8], bits: usize, len: usize, values: &mut Vec<u16>) {
    match bits {
        16 => values.extend(row.as_chunks().0.iter().copied().map(u16::from_be_bytes)),
        8 => values.extend(row.iter().copied().map(u16::from)),
        _ => values.extend((0..len).map(|at| u16::from((row[at * bits / 8] << (at * bits % 8)) >> (8 - bits)))),
    }
}
