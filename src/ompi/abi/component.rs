//! What the structures that Open MPI looks for in a plugin have in common.

use std::{cell::UnsafeCell, ffi::c_int};

use super::layout::{Component, padded};

#[repr(transparent)]
pub struct Exported<T>(UnsafeCell<T>);

// SAFETY: we never change it. It is a cell only so that Open MPI may.
unsafe impl<T> Sync for Exported<T> {}

impl<T> Exported<T> {
    pub const fn new(component: T) -> Self {
        Self(UnsafeCell::new(component))
    }

    pub fn as_ptr(&self) -> *const T {
        self.0.get()
    }
}

/// The component `verbs` of a framework, without its functions.
pub const fn describe_component<Init>(
    project: &str,
    framework: &str,
    framework_version: [c_int; 3],
) -> Component<Init> {
    Component {
        mca_version: [2, 1, 0],
        project: padded(project),
        project_version: [4, 1, 0],
        framework: padded(framework),
        framework_version,
        name: padded("verbs"),
        version: [
            parse_number(env!("CARGO_PKG_VERSION_MAJOR")),
            parse_number(env!("CARGO_PKG_VERSION_MINOR")),
            parse_number(env!("CARGO_PKG_VERSION_PATCH")),
        ],
        open: None,
        close: None,
        query: 0,
        register: None,
        flags_and_metadata: [0; 18],
        init: None,
        progress: None,
    }
}

const fn parse_number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}
