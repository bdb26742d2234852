//! Reads what users type and save.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};

/// Decimal, or hexadecimal after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let number = number.ok().and_then(|number| T::try_from(number).ok());
    number.ok_or_else(|| format!("it must be a {}-bit number, decimal or with 0x", 8 * size_of::<T>()))
}

pub fn service_level() -> impl clap::builder::TypedValueParser<Value = u8> {
    clap::value_parser!(u8).range(0..=15)
}

/// The text of a file of at most `mebibytes`, without a byte order mark.
pub fn read(path: &Path, mebibytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take((mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= mebibytes << 20, "it is larger than the limit of {mebibytes} MiB");
    ensure!(!bytes.contains(&0), "it is binary or UTF-16; save it as UTF-8");
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', ""))
}
