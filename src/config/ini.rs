//! The lines of openib's INI dialect, without their meaning.

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Line {
    Section,
    Entry { key: String, value: String },
    Malformed { text: String, problem: &'static str },
}

/// Every line that says something, with its number.
pub(super) fn lines(text: &str) -> Vec<(usize, Line)> {
    if text.contains('\0') {
        let problem = "the file holds this byte, so it is binary or UTF-16; save it as UTF-8";
        return vec![(1, Line::Malformed { text: "\0".into(), problem })];
    }
    let text = text.replace("\r\n", "\n");
    let mut open_comment = None;
    let mut found = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // Files that were joined have a byte-order mark at the start of each part.
        let line = without_comments(line.trim_start_matches('\u{feff}'), number, &mut open_comment);
        found.extend(classify(line.trim()).map(|line| (number, line)));
    }
    let unclosed = || Line::Malformed { text: "/*".into(), problem: "the comment has no closing */" };
    found.extend(open_comment.map(|number| (number, unclosed())));
    found
}

/// `open_comment` holds the line on which an unfinished `/*` began.
fn without_comments(mut rest: &str, number: usize, open_comment: &mut Option<usize>) -> String {
    let mut kept = String::new();
    let mut in_brackets = false;
    loop {
        if open_comment.is_some() {
            let Some((_, after)) = rest.split_once("*/") else { return kept };
            (rest, *open_comment) = (after, None);
            kept.push(' ');
        }
        let Some(character) = rest.chars().next() else { return kept };
        match character {
            // A section's name is free text.
            '[' | ']' => in_brackets = character == '[',
            _ if in_brackets => {}
            '#' | ';' => return kept,
            '/' if rest.starts_with("//") => return kept,
            '/' if rest.starts_with("/*") => {
                (rest, *open_comment) = (&rest[2..], Some(number));
                continue;
            }
            _ => {}
        }
        kept.push(character);
        rest = &rest[character.len_utf8()..];
    }
}

fn classify(line: &str) -> Option<Line> {
    let malformed = |problem| Line::Malformed { text: line.into(), problem };
    let is_key =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    Some(match (line.chars().next()?, line.split_once('=')) {
        ('[', _) if line.ends_with(']') => Line::Section,
        ('[', _) => malformed("a section's line must end with ]"),
        (_, Some((key, value))) if is_key(key.trim()) => {
            Line::Entry { key: key.trim().to_ascii_lowercase(), value: value.trim().into() }
        }
        _ => malformed("a line must be [section], key = value, or a comment"),
    })
}
