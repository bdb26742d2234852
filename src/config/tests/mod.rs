mod device_params;
mod path;
mod queues;
mod reference;
mod settings;

use super::{Error, Given, Settings};

/// `pairs` holds words such as `verbs_mtu=2048`.
pub(crate) fn read(pairs: &str) -> Result<Settings, Error> {
    let pairs = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let given = |text: &str| Given { text: text.into(), source: "environment".into() };
    Settings::read_from(|_| None, &pairs.map(|(name, text)| (format!("btl_{name}"), given(text))).collect())
}
