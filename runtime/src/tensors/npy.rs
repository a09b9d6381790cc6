//! NumPy's `.npy` format, versions 1 to 3, whose header is a Python dictionary such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
//!
//! `ndarray-npy` parses and writes the dictionary. It trusts a header's length and its nesting, so both are bounded here
//! before it sees them.

use super::StoredFormat;
use super::element::{ElementKind, StoredElementType};
use ndarray_npy::npy::header::{Header, Layout};
use std::io::{self, Read, Write};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The major and the minor version follow the magic string.
const VERSION_BYTES: usize = 2;
/// NumPy itself refuses more than 10,000 bytes by default.
const MAX_DICTIONARY_BYTES: u64 = 1 << 20;
/// Enough for the dictionary, the shape, and the unit of a type such as `<M8[s]`. Only records have more.
const MAX_OPENING_BRACKETS: usize = 3;

const MALFORMED: &str = "its header is malformed";
const RECORDS: &str = "its elements are records, not numbers";

/// NumPy's letter for each kind of element, and the sizes of it that tg reads.
const TYPE_CODES: [(char, ElementKind, &[usize]); 4] = [
    ('f', ElementKind::Float, &[2, 4, 8]),
    ('i', ElementKind::Signed, &[1, 2, 4, 8]),
    ('u', ElementKind::Unsigned, &[1, 2, 4, 8]),
    ('b', ElementKind::Bool, &[1]),
];

pub struct NpyHeader {
    /// The error says why the elements cannot be used, which matters only if the tensor is asked for.
    pub format: Result<StoredFormat, String>,
    /// The offset of the elements.
    pub bytes: usize,
}

/// Reads the header of a file of `file_bytes`, and checks that the file has room for the elements.
pub fn read_header(mut file: impl Read, file_bytes: u64) -> Result<NpyHeader, String> {
    let length_bytes = match read_bytes(&mut file, MAGIC.len() + VERSION_BYTES)?.strip_prefix(MAGIC) {
        Some([1, _]) => size_of::<u16>(),
        Some([2 | 3, _]) => size_of::<u32>(),
        _ => return Err("it is not a .npy file of version 1, 2 or 3".into()),
    };
    let mut length = [0; size_of::<u32>()];
    length[..length_bytes].copy_from_slice(&read_bytes(&mut file, length_bytes)?);
    let length = u64::from(u32::from_le_bytes(length));
    // A length beyond the end of the file is reported below, as a truncation.
    if length > MAX_DICTIONARY_BYTES && length <= file_bytes {
        return Err(format!("its header is too long: it has {length} bytes"));
    }
    let dictionary = read_bytes(&mut file, length as usize)?;
    let header_bytes = MAGIC.len() + VERSION_BYTES + length_bytes + dictionary.len();

    let format = match parse_dictionary(&dictionary)? {
        Some(header) => stored_format(&header),
        None => Err(RECORDS.into()),
    };
    if let Ok(format) = &format {
        let needed = format.bytes().and_then(|data_bytes| data_bytes.checked_add(header_bytes as u64));
        let needed = needed.ok_or("its shape is too large")?;
        if file_bytes < needed {
            return Err(format!("it is truncated: it has {file_bytes} bytes and needs {needed}"));
        }
    }
    Ok(NpyHeader { format, bytes: header_bytes })
}

/// The buffer grows only with what the file really holds.
fn read_bytes(file: &mut impl Read, count: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let limit = MAX_DICTIONARY_BYTES.min(count as u64);
    file.take(limit).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() == count { Ok(bytes) } else { Err("it is truncated inside its header".into()) }
}

/// Returns nothing for an array of records, whose fields are not parsed.
fn parse_dictionary(dictionary: &[u8]) -> Result<Option<Header>, String> {
    // Other writers than NumPy pad and break lines as they like. Python 2 wrote long integers with a suffix.
    let text: String = String::from_utf8_lossy(dictionary).split_whitespace().collect();
    let text = text.replace("L,", ",").replace("L)", ")") + "\n";

    // The parser recurses and backtracks, so deep nesting would overflow the stack or take for ever.
    if text.matches(['{', '[', '(']).count() > MAX_OPENING_BRACKETS {
        return if text.contains(":[(") { Ok(None) } else { Err(MALFORMED.into()) };
    }
    // Version 3 differs from the others only in allowing any length and UTF-8, so it can stand for all.
    let tidied = [MAGIC, &[3, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    Header::from_reader(&mut &tidied[..]).map(Some).map_err(|_| MALFORMED.into())
}

fn stored_format(header: &Header) -> Result<StoredFormat, String> {
    let descr = header.type_descriptor.as_string().ok_or(RECORDS)?;
    let Some(element) = element_type(descr) else {
        return Err(format!("its elements have the NumPy type '{descr}', which tg cannot read"));
    };
    let shape = header.shape.iter().map(|&size| size as u64).collect();
    Ok(StoredFormat { element, shape, column_major: header.layout.is_fortran() })
}

fn element_type(descr: &str) -> Option<StoredElementType> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let (letter, kind, sizes) = TYPE_CODES.into_iter().find(|(letter, ..)| code.starts_with(*letter))?;
    let size = code.strip_prefix(letter)?.parse().ok().filter(|size| sizes.contains(size))?;
    Some(StoredElementType { kind, size, big_endian: descr.starts_with('>') && size > 1 })
}

/// Writes the header for little-endian, row-major elements of a type that NumPy has.
pub fn write_header(file: &mut dyn Write, element: StoredElementType, shape: &[u64]) -> io::Result<()> {
    let type_code = TYPE_CODES.into_iter().find(|(_, kind, _)| *kind == element.kind);
    let (letter, ..) = type_code.expect("bf16 is written as f32");
    let byte_order = if element.size == 1 { '|' } else { '<' };
    let header = Header {
        type_descriptor: format!("'{byte_order}{letter}{}'", element.size).parse().map_err(io::Error::other)?,
        layout: Layout::Standard,
        shape: shape.iter().map(|&size| size as usize).collect(),
    };
    file.write_all(&header.to_bytes().map_err(io::Error::other)?)
}
