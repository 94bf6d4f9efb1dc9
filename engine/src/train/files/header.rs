//! Holds a safetensors file against its own header, to say which tensor is damaged. The library only says that one is.

use std::fs::File;
use std::io::{BufReader, Read};

use serde::Deserialize;
use serde_json::{Map, Value};

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: u64 = 8;
/// Enough for 50,000 tensors. Parsing takes many times as much memory.
const LONGEST_HEADER: u64 = 8 << 20;

const FROM_PYTORCH: &str =
    "a PyTorch checkpoint or another pickle, which is never loaded; write it with safetensors.torch.save_file";
/// How the files begin that are given by mistake.
const OTHER_FORMATS: [(&[u8], &str); 7] = [
    (b"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write; write it with safetensors.torch.save_file"),
    (b"\x80\x02", FROM_PYTORCH),
    (b"\x80\x03", FROM_PYTORCH),
    (b"\x80\x04", FROM_PYTORCH),
    (b"\x80\x05", FROM_PYTORCH),
    (b"\x93NUMPY", "a NumPy array; write it with safetensors.numpy.save_file"),
    (b"version h", "a Git LFS pointer; fetch the file with `git lfs pull`"),
];

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

impl Entry {
    /// `None` for a type that is not read here.
    fn bytes_of_one(&self) -> Option<u64> {
        Some(match self.dtype.as_str() {
            "BOOL" | "U8" | "I8" | "F8_E4M3" | "F8_E5M2" => 1,
            "U16" | "I16" | "F16" | "BF16" => 2,
            "U32" | "I32" | "F32" => 4,
            "U64" | "I64" | "F64" => 8,
            _ => return None,
        })
    }
}

pub(super) fn check(file: &File) -> Result<(), String> {
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    let mut start = Vec::new();
    file.take(LENGTH_BYTES + 1).read_to_end(&mut start).map_err(|error| error.to_string())?;
    let header_bytes = header_length(&start, size)?;
    let text = start[LENGTH_BYTES as usize..].chain(BufReader::new(file)).take(header_bytes);
    let header: Map<String, Value> = serde_json::from_reader(text)
        .map_err(|error| format!("not a safetensors file: its header is broken ({error})"))?;

    let mut entries = Vec::new();
    for (name, entry) in header.iter().filter(|(name, _)| *name != "__metadata__") {
        let entry =
            Entry::deserialize(entry).map_err(|error| format!("tensor {name} has a broken header ({error})"))?;
        entries.push((name, entry));
    }
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let (data_bytes, mut position) = (size - LENGTH_BYTES - header_bytes, 0);
    for (name, entry) in entries {
        position = check_place(&entry, position, data_bytes).map_err(|problem| format!("tensor {name} {problem}"))?;
    }
    match data_bytes - position {
        0 => Ok(()),
        extra => Err(format!("{extra} bytes follow the last tensor; write or copy the file again")),
    }
}

/// From the first bytes of a file of this size.
fn header_length(start: &[u8], size: u64) -> Result<u64, String> {
    let other = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic));
    // A header's length can look like any of them, but then the header's brace follows.
    if let Some((_, what)) = other.filter(|_| start.get(LENGTH_BYTES as usize) != Some(&b'{')) {
        return Err(format!("not a safetensors file, but {what}"));
    }
    match start.first_chunk().copied().map(u64::from_le_bytes) {
        None if size == 0 => Err("the file is empty".into()),
        None => Err(format!("not a safetensors file: it has only {size} bytes")),
        Some(length) if length > LONGEST_HEADER => {
            Err(format!("not a safetensors file that can be read: its header would have {length} bytes, over 8 MiB"))
        }
        Some(length) if length + LENGTH_BYTES > size => {
            Err(format!("the file is cut short inside its header of {length} bytes; write or copy it again"))
        }
        Some(length) => Ok(length),
    }
}

/// Gives where the next tensor must begin.
fn check_place(entry: &Entry, position: u64, data_bytes: u64) -> Result<u64, String> {
    let Entry { dtype, shape, data_offsets: (begin, end) } = entry;
    if *begin != position || end < begin {
        return Err(format!("lies at bytes {begin} to {end} of the data, but must begin at {position}"));
    }
    let bytes = end - begin;
    let one = entry.bytes_of_one().ok_or_else(|| format!("has type {dtype}, which cannot be read; save it as F32"))?;
    if shape.iter().try_fold(one, |product, &side| product.checked_mul(side)) != Some(bytes) {
        return Err(format!("has {bytes} bytes, which does not match its shape {shape:?} in {dtype}"));
    }
    if *end > data_bytes {
        let held = data_bytes - begin;
        return Err(format!("is cut short: the file ends after {held} of its {bytes} bytes; write or copy it again"));
    }
    Ok(*end)
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use rand::{Rng, SeedableRng};

    use super::*;

    /// Out of order, so that the first name is not the first tensor.
    const HEADER: &str = r#"{"late":{"dtype":"F16","shape":[4],"data_offsets":[24,32]},"__metadata__":{"a":"b"},
        "early":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}"#;

    fn file(header: &str) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 32]].concat()
    }

    fn verdict(bytes: &[u8]) -> Result<(), String> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        check(&file)
    }

    #[track_caller]
    fn assert_refused(bytes: &[u8], words: &str) {
        let problem = verdict(bytes).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }

    #[test]
    fn a_file_cut_anywhere_says_where() {
        let whole = file(HEADER);
        assert_eq!(verdict(&whole), Ok(()));
        let data = whole.len() - 32;
        for length in 0..whole.len() {
            let words = match length {
                0 => "empty".into(),
                1..8 => format!("only {length} bytes"),
                _ if length < data => "inside its header".into(),
                _ if length < data + 24 => {
                    format!("early is cut short: the file ends after {} of its 24", length - data)
                }
                _ => "tensor late is cut short".into(),
            };
            assert_refused(&whole[..length], &words);
        }
        assert_refused(&[&whole[..], b"\n\n"].concat(), "2 bytes follow");
    }

    #[test]
    fn a_header_that_does_not_match_its_data_names_the_tensor() {
        for (old, new, words) in [
            ("F32", "F16", "tensor early has 24 bytes"),
            ("F16", "C64", "tensor late has type C64"),
            // The product wraps to the right size.
            ("[2,3]", "[4611686018427387910]", "tensor early has 24 bytes"),
            ("[2,3]", "[-2,3]", "tensor early has a broken header"),
            ("[24,32]", "[20,28]", "tensor late lies at bytes 20 to 28"),
            ("[24,32]", "[24,0]", "tensor late lies at"),
            ("}}", "}", "its header is broken"),
        ] {
            assert_refused(&file(&HEADER.replace(old, new)), words);
        }
    }

    #[test]
    fn other_formats_are_named_unless_they_are_a_headers_length() {
        assert_refused(b"PK\x03\x04\0\0\0\0\0\0archive/data.pkl", "torch.save");
        assert_refused(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9", "pickle");
        assert_refused(b"version https://git-lfs", "git lfs pull");
        assert_refused(&[0xff; 16], "18446744073709551615 bytes");
        assert_eq!(verdict(&file(&format!("{HEADER:<0$}", 0x280))), Ok(()));
    }

    #[test]
    fn no_damage_panics_and_the_library_reads_nothing_that_is_refused() {
        let mut random = rand_pcg::Pcg64::seed_from_u64(1);
        for _ in 0..2000 {
            let mut bytes = file(HEADER);
            for _ in 0..random.random_range(1..4) {
                let index = random.random_range(0..bytes.len());
                bytes[index] = if random.random() { random.random_range(b'0'..=b'9') } else { random.random() };
            }
            if let Err(problem) = verdict(&bytes) {
                assert!(candle_core::safetensors::SliceSafetensors::new(&bytes).is_err(), "{problem}");
            }
        }
    }
}
