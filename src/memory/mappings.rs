//! The process's memory mappings, as the kernel lists them.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
};

#[derive(Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<usize>,
    /// The rest of the line, if the mapping is shared.
    pub shared_file: Option<String>,
    /// Only then does the kernel report every way in which its pages can be replaced.
    pub private_anonymous: bool,
    permissions: [u8; 4],
}

impl Mapping {
    /// Whether `next` continues this mapping with the same kind of memory, and the kernel has not merged them.
    pub fn is_split_from(&self, next: &Self) -> bool {
        let both_anonymous = self.private_anonymous && next.private_anonymous;
        both_anonymous && self.range.end == next.range.start && self.permissions == next.permissions
    }
}

/// By rising address. Empty without `/proc`.
pub fn mappings() -> impl Iterator<Item = Mapping> {
    let lines = File::open("/proc/self/maps").into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    lines.map_while(|line| parse(&String::from_utf8_lossy(&line.ok()?)))
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, inode) = (fields.next()?, fields.nth(2)?);
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mapping {
        range: address(start)?..address(end)?,
        shared_file: rights.ends_with('s').then(|| fields.collect()),
        private_anonymous: rights.ends_with('p') && inode == "0",
        permissions: rights.as_bytes().try_into().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_mappings_without_a_file_count() {
        let kind = |line| parse(line).map(|mapping| (mapping.range, mapping.private_anonymous));
        assert_eq!(kind("1000-3000 rw-p 00000000 00:00 0     [heap]"), Some((0x1000..0x3000, true)));
        assert_eq!(kind("1000-3000 rw-p 00000000 fe:00 77    /a b"), Some((0x1000..0x3000, false)));
        assert_eq!(
            kind("1000-3000 rw-s 00000000 00:01 0     /SYSV0 (deleted)"),
            Some((0x1000..0x3000, false))
        );
    }

    #[test]
    fn a_gap_a_guard_page_or_a_file_is_no_split() {
        let first = parse("1000-3000 rw-p 00000000 00:00 0").unwrap();
        let is_split = |line| first.is_split_from(&parse(line).unwrap());
        assert!(is_split("3000-4000 rw-p 00000000 00:00 0"));
        assert!(!is_split("4000-5000 rw-p 00000000 00:00 0"));
        assert!(!is_split("3000-4000 ---p 00000000 00:00 0"));
        assert!(!is_split("3000-4000 rw-p 00000000 fe:00 77"));
    }
}
