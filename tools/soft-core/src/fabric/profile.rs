//! Device profiles: the keys of a `[[card]]` that describe one real adapter and its driver.

use anyhow::{Context, Result};
use toml::{Table, Value};

macro_rules! include_profiles {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*] };
}

const PROFILES: [(&str, &str); 11] = include_profiles!(
    "mlx5",
    "mlx4",
    "e810-iwarp",
    "e810-roce",
    "x722",
    "cxgb4",
    "bnxt_re",
    "qedr",
    "hfi1",
    "erdma",
    "mana"
);

pub fn list_profiles() -> [&'static str; PROFILES.len()] {
    PROFILES.map(|(name, _)| name)
}

/// The text of the built-in fabric that has one device of this profile.
pub(super) fn format_fabric(name: &str) -> Option<String> {
    let card = format!("profile = \"{name}\"");
    list_profiles().contains(&name).then(|| super::INFINIBAND.replace("name = \"soft0\"", &card))
}

/// Fills in, for each card of `fabric` or of its hosts, the keys that it leaves to its profile.
pub(super) fn expand_cards(fabric: &mut Table) -> Result<()> {
    list_tables(fabric, "card").try_for_each(expand_card)?;
    list_tables(fabric, "host").try_for_each(expand_cards)
}

fn list_tables<'a>(table: &'a mut Table, key: &str) -> impl Iterator<Item = &'a mut Table> {
    table.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_table_mut)
}

fn expand_card(card: &mut Table) -> Result<()> {
    // A profile may name another as its own base.
    while let Some(name) = card.remove("profile") {
        let (_, text) =
            PROFILES.iter().find(|(known, _)| Some(*known) == name.as_str()).with_context(|| {
                format!(
                    "the profile {name} is unknown; `profile` takes one of: {}",
                    list_profiles().join(", ")
                )
            })?;
        let mut profile: Table = text.parse()?;
        if let Some(Value::Table(port_defaults)) = profile.remove("port") {
            list_tables(card, "port").for_each(|port| merge_defaults(port, port_defaults.clone()));
        }
        merge_defaults(card, profile);
    }
    Ok(())
}

fn merge_defaults(table: &mut Table, defaults: Table) {
    for (key, default) in defaults {
        match (table.get_mut(&key), default) {
            (Some(Value::Table(nested)), Value::Table(default)) => merge_defaults(nested, default),
            (Some(_), _) => {}
            (None, default) => _ = table.insert(key, default),
        }
    }
}
