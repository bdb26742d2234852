//! The files that repeat the C API are current. `UPDATE_DOCS=1` rewrites them.

use std::{env, fs};

fn keep_current(path: &str, wanted: &str) {
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, wanted).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == wanted,
        "{path} is out of date. Run: UPDATE_DOCS=1 cargo test -p btl-verbs --test c_api"
    );
}

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("src/capi/cbindgen.toml").unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src("src/capi/mod.rs").generate().unwrap();
    let mut header = Vec::new();
    bindings.write(&mut header);
    keep_current("include/btl_verbs.h", &String::from_utf8(header).unwrap());
}

#[test]
fn the_manual_shows_the_example_that_is_tested() {
    let page = fs::read_to_string("docs/c-api.md").unwrap();
    let (before, rest) = page.split_once("```c\n").expect("the page has a C block");
    let (_, after) = rest.split_once("```\n").expect("the block ends");
    let example = fs::read_to_string("c-tests/api/example.c").unwrap();
    keep_current("docs/c-api.md", &format!("{before}```c\n{example}```\n{after}"));
}
