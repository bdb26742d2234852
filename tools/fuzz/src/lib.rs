//! What must hold for any bytes that a user or a peer gives the library.

mod settings;
mod wire;

use std::sync::LazyLock;

/// `FUZZ_PART` is `settings` or `wire`. Run together, the slow settings would take all the time.
pub fn check(bytes: &[u8]) {
    static PART: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("FUZZ_PART").as_deref() {
        Ok("settings") => settings::check,
        Ok("wire") => wire::check,
        _ => panic!("set FUZZ_PART to `settings` or `wire`"),
    });
    PART(bytes);
}
