//! Generates the bindings from the system's headers, and sets how the library is linked.

use std::{env, path::PathBuf};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));

    bindings("#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n#include <infiniband/ib.h>")
        .allowlist_function("_?ibv_.*|rdma_.*")
        .allowlist_type("ibv_.*|rdma_.*|sockaddr_ib")
        .allowlist_var("IBV_.*|RDMA_.*")
        .blocklist_type("sockaddr|sockaddr_in6?|sockaddr_storage|in6?_addr.*")
        .raw_line("use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};")
        .generate()
        .expect("the headers of libibverbs and librdmacm are missing: `make setup` installs them")
        .write_to_file(out.join("verbs.rs"))
        .expect("OUT_DIR is writable");

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
    // Open MPI unloads components in MPI_Finalize, but thread-local destructors may still point here.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}

fn bindings(includes: &str) -> bindgen::Builder {
    bindgen::builder()
        .header_contents("wrapper.h", includes)
        // C enums stay integers: a newer library may hand us values that these headers lack.
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
}
