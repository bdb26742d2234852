//! Everything that the library prints goes through here, to standard error.

use std::{
    hash::{BuildHasher, Hash},
    io::{ErrorKind, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use crate::runtime::get_host_name;

pub fn say(text: &str) {
    // One write, so that the lines of different ranks do not mix. There is nowhere to report its failure.
    let _ = std::io::stderr().write_all(format!("btl_verbs: {}\n", printable(text)).as_bytes());
}

/// Says `text` unless a living process of this job on this node has spoken on the same `topic`.
pub fn say_once_per_node(topic: impl Hash, text: &str) {
    /// The kernel gives an abstract socket name to one holder, and frees it when that holder exits.
    static CLAIMS: Mutex<Vec<UnixDatagram>> = Mutex::new(Vec::new());

    let job = std::env::var_os("PMIX_NAMESPACE").unwrap_or_else(|| std::process::id().to_string().into());
    let name = format!("btl-verbs/{:x}", FxBuildHasher.hash_one((job, get_host_name(), topic)));
    match SocketAddr::from_abstract_name(name).and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {}
        claim => {
            say(text);
            CLAIMS.lock().extend(claim);
        }
    }
}

/// Text from files and peers must not steer a terminal.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_replaced() {
        assert_eq!(super::printable("a\x1b[2J\r\nb"), "a\u{fffd}[2J\u{fffd}\nb");
    }
}
