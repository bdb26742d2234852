//! How the front ends word the worker's errors and diagnostics, and print them.

mod messages;
mod output;

use std::{mem::discriminant, sync::OnceLock};

pub use messages::{INTERNAL_ERROR, describe_registration_error, get_region_length_remedy};
pub use output::{say, say_once_per_node};

pub use crate::runtime::get_host_name as host_name;
use crate::{
    config::Notice,
    worker::{Diagnostic, Error, Observer},
};

/// Prints warnings and errors, and if `is_verbose` the rest too.
pub struct Printer {
    pub is_verbose: bool,
}

impl Observer for Printer {
    fn notify(&self, diagnostic: Diagnostic) {
        match diagnostic {
            Diagnostic::Error(error) => print_error(error),
            Diagnostic::Notice(Notice { text, only_when_verbose: false }) => say_once_per_node(text, text),
            Diagnostic::DeviceDropped(error) => say_once_per_node(error.to_string(), &diagnostic.to_string()),
            _ if self.is_verbose => say(&diagnostic.to_string()),
            _ => {}
        }
    }

    fn is_verbose(&self) -> bool {
        self.is_verbose
    }
}

/// One rank of each node prints each kind of error.
pub fn print_error(error: &Error) {
    let (kind, text) = (discriminant(error), error.to_string());
    match error {
        Error::DescriptorLost => _ = report_descriptor_loss(),
        Error::ConnectTimedOut(failure) => say_once_per_node((kind, discriminant(&failure.cause)), &text),
        Error::AddPeer(cause) => say_once_per_node((kind, discriminant(cause)), &text),
        _ => say_once_per_node(kind, &text),
    }
}

/// Returns the message, and prints it the first time.
#[cold]
pub fn report_descriptor_loss() -> &'static str {
    static MESSAGE: OnceLock<String> = OnceLock::new();
    MESSAGE.get_or_init(|| {
        let message = Error::DescriptorLost.to_string();
        // Not once per node: that opens a socket, while the application is closing and reusing numbers.
        say(&message);
        message
    })
}
