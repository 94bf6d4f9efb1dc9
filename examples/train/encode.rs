//! Writes a PNG file.

use std::fs;
use std::path::Path;

use png::{BitDepth, ColorType, Compression, Encoder, EncodingError};

/// `bytes` are the rows as PNG holds them.
pub fn write(path: &Path, size: [usize; 2], colour: ColorType, depth: BitDepth, bytes: &[u8]) -> Result<(), String> {
    let write = || -> Result<(), EncodingError> {
        let mut file = Vec::new();
        let [height, width] = size.map(|side| u32::try_from(side).unwrap_or(0));
        let mut encoder = Encoder::new(&mut file, width, height);
        encoder.set_color(colour);
        encoder.set_depth(depth);
        encoder.set_compression(Compression::Fast);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(bytes)?;
        writer.finish()?;
        Ok(fs::write(path, file)?)
    };
    write().map_err(|cause| format!("cannot write {}: {cause}", path.display()))
}
