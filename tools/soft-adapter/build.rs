//! Takes the types and constants of libibverbs and librdmacm from the system's headers.

fn main() {
    let headers = "#include <infiniband/verbs.h>\n#include <infiniband/ib.h>\n#include <rdma/rdma_cma.h>\n";
    let bindings = bindgen::builder()
        .header_contents("rdma.h", headers)
        .allowlist_type("_?(ibv|rdma|verbs)_.*|sockaddr_ib|ib_uverbs_query_port_flags")
        .allowlist_var("(IBV|RDMA|RAI)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("cannot read the RDMA headers; install libibverbs-dev, librdmacm-dev and libclang-dev");
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    bindings.write_to_file(out.join("rdma.rs")).expect("cannot write the bindings");
}
