//! `docs/troubleshooting.md` is looked up by the text of a message, so the two must agree.
//!
//! Every phrase in the library's source counts as a message, unless it is one of the kinds that are passed over here.

use std::fs;

use proc_macro2::{TokenStream, TokenTree};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Parts of paths whose phrases are not printed, or only after the `is not valid:` of another message.
const PASSED_OVER: [&str; 13] = [
    "/tests",
    "/simulation/",
    "src/capi/",
    "src/counters.rs",
    "src/ompi/abi/facts.rs",
    "src/config/ini.rs",
    "src/config/openib.rs",
    "src/config/parameters.rs",
    "src/config/path.rs",
    "src/config/ports.rs",
    "src/config/protocols.rs",
    "src/config/queues.rs",
    "src/config/syntax.rs",
];
/// Likewise, but in other files.
const PARTS_OF_MESSAGES: [&str; 4] =
    ["numbers of 32 bits", "`*` or numbers", "it must ", "the command line or the environment"];
/// What follows these words is for a programmer.
const NOT_FOR_USERS: [&str; 8] =
    ["doc", "allow", "expect", "assert", "assert_eq", "debug_assert", "panic", "unreachable"];

fn strings_in(tokens: TokenStream, found: &mut Vec<String>) {
    let mut is_for_users = true;
    for token in tokens {
        match token {
            TokenTree::Ident(word) => is_for_users = !NOT_FOR_USERS.iter().any(|other| word == other),
            TokenTree::Punct(_) => {}
            _ if !std::mem::replace(&mut is_for_users, true) => {}
            TokenTree::Group(group) => strings_in(group.stream(), found),
            TokenTree::Literal(literal) => {
                if let syn::Lit::Str(text) = syn::Lit::new(literal) {
                    found.push(text.value());
                }
            }
        }
    }
}

/// Each string of the library, with its file.
fn strings() -> Vec<(String, String)> {
    let mut all = Vec::new();
    for path in glob::glob(&format!("{}/src/**/*.rs", glob::Pattern::escape(ROOT))).unwrap() {
        let path = path.unwrap();
        let (source, mut found) = (fs::read_to_string(&path).unwrap(), Vec::new());
        strings_in(source.split("#[cfg(test)]\nmod tests {").next().unwrap().parse().unwrap(), &mut found);
        let name = path.strip_prefix(ROOT).unwrap().display().to_string();
        all.extend(found.into_iter().map(|text| (name.clone(), text)));
    }
    all
}

/// A cure is a sentence of its own, and begins with a capital. It is printed only after a message.
fn is_message(text: &str) -> bool {
    let words = text.split_whitespace().filter(|word| word.starts_with(|first: char| first.is_lowercase()));
    let is_cure = text.trim_start().chars().take(2).map(char::is_uppercase).eq([true, false]);
    words.filter(|word| !word.contains('=')).count() >= 3
        && !is_cure
        && !PARTS_OF_MESSAGES.iter().any(|part| text.starts_with(part))
}

/// The quotations in the first column of the page's tables of messages.
fn quotations() -> Vec<String> {
    let page = fs::read_to_string(format!("{ROOT}/docs/troubleshooting.md")).unwrap();
    let tables = page.split("\n\n").filter(|block| block.starts_with("| Message |"));
    let cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

/// In a quotation, `...` stands for what varies.
fn quotes(quotation: &str, text: &str) -> bool {
    quotation.split("...").try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[test]
fn every_message_is_on_the_page() {
    let quotations = quotations();
    let mut messages = strings();
    messages.retain(|(file, text)| is_message(text) && !PASSED_OVER.iter().any(|part| file.contains(part)));
    assert!(messages.iter().any(|(_, text)| text.starts_with("lost the connection")), "the search is broken");
    messages.retain(|(_, text)| !quotations.iter().any(|quotation| quotes(quotation, text)));
    assert!(messages.is_empty(), "docs/troubleshooting.md lacks these: {messages:#?}");
}

#[test]
fn the_page_quotes_only_what_the_library_says() {
    let (strings, mut quotations) = (strings(), quotations());
    quotations.retain(|quotation| !strings.iter().any(|(_, text)| quotes(quotation, text)));
    assert!(quotations.is_empty(), "the library no longer says these: {quotations:#?}");
}
