//! Generates the bindings to libibumad from the system's header.

use std::{env, path::Path};

fn main() {
    bindgen::builder()
        .header_contents("wrapper.h", "#include <infiniband/umad.h>")
        .allowlist_function("umad_((get|release|open|close)_port|register|send|recv|set_addr|size|status)")
        .allowlist_type("ib_user_mad")
        .derive_default(true)
        .generate_comments(false)
        .generate()
        .expect("the header of libibumad is missing: `make setup` installs it")
        .write_to_file(Path::new(&env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("umad.rs"))
        .expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-lib=ibumad");
}
