//! What start-up has to tell the user.

use std::fmt::{self, Write};

use super::Place;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub text: String,
    pub only_when_verbose: bool,
}

impl Notice {
    pub fn warning(text: String) -> Self {
        Self { text, only_when_verbose: false }
    }

    pub fn remark(text: String) -> Self {
        Self { text, only_when_verbose: true }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{} = {} ({}) is not valid: {problem}.", Printable(.name), Quoted(.text), Printable(.origin))]
    Parameter { name: String, text: String, origin: String, problem: String },
    #[error("{place}: {} is not valid: {problem}.", Quoted(.text))]
    Line { place: Place, text: String, problem: String },
    #[error("the device file {} is larger than 1 MiB. Check btl_verbs_device_param_files.", Quoted(.path))]
    FileTooLarge { path: String },
}

/// Shows the user's text in quotes, cut to a readable length, with nothing that a terminal would obey.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "\"{}\"", Printable(self.0))
    }
}

/// As `Quoted`, without the quotes.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 400;
        let mut characters = self.0.chars();
        for character in characters.by_ref().take(LONGEST) {
            match character {
                '"' | '\'' | '\\' => out.write_char(character)?,
                _ => character.escape_debug().fmt(out)?,
            }
        }
        characters.next().map_or(Ok(()), |_| out.write_str("..."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_harmless_and_short() {
        assert_eq!(Quoted("é %s\u{1b}[2J\0\n").to_string(), r#""é %s\u{1b}[2J\0\n""#);
        assert_eq!(Quoted(&"x".repeat(1 << 20)).to_string().len(), 405);
    }
}
