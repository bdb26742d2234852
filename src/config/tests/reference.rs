//! Writes the tables in the docs, and fails if they are out of date.

use std::{env, fs, path::Path};

use crate::config::{PARAMETERS, openib::WITHOUT_EFFECT};

const MARK: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p btl-verbs reference -->\n";

fn check(page: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (written, found) = text.split_once(MARK).expect("the page has the mark");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, format!("{written}{MARK}{generated}")).unwrap();
    } else {
        assert!(found == generated, "docs/{page} is out of date. {MARK}");
    }
}

fn code_list(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_parameter_reference_is_current() {
    let mut table = "\n| Name | Default | Meaning | Values |\n|---|---|---|---|\n".to_owned();
    for parameter in PARAMETERS {
        let default =
            if parameter.default.is_empty() { "none".into() } else { code_list(&[parameter.default]) };
        table += &format!(
            "| `{}` | {default} | {} | {} |\n",
            parameter.name,
            parameter.purpose(),
            parameter.allowed()
        );
    }
    check("parameters.md", &table);
}

#[test]
fn the_list_of_openibs_names_is_current() {
    let pairs =
        PARAMETERS.iter().flat_map(|parameter| parameter.old_names.iter().map(|&old| (old, parameter.name)));
    let (same, renamed): (Vec<_>, Vec<_>) = pairs.partition(|(old, new)| old == new);
    let same: Vec<_> = same.into_iter().map(|(old, _)| old).collect();
    let mut text = format!("\n## Applied under the same name\n\n{}.\n", code_list(&same));
    text += "\n## Applied under another name\n\n| openib | verbs |\n|---|---|\n";
    text.extend(renamed.iter().map(|(old, new)| format!("| `{old}` | `{new}` |\n")));
    text += "\n## Accepted without effect\n\n| Names | Why |\n|---|---|\n";
    text.extend(
        WITHOUT_EFFECT.iter().map(|(reason, names)| format!("| {} | {reason} |\n", code_list(names))),
    );
    check("from-openib.md", &text);
}
