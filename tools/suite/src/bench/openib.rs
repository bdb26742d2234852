//! Open MPI 4.1's own openib, as a yardstick. Debian builds it without rdmacm, which rxe and siw need.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use btl_verbs_lab::apt::{self, Release};
use btl_verbs_lab::cache;
use btl_verbs_lab::command::output_of;

use crate::target::Installation;

/// Read before each source file. The installed configuration is guarded against a second reading.
const CONFIGURATION: &str = "#include \"opal_config.h\"
#undef OPAL_HAVE_RDMACM
#define OPAL_HAVE_RDMACM 1
#undef BTL_OPENIB_RDMACM_IB_ADDR
#define BTL_OPENIB_RDMACM_IB_ADDR 0
";

/// The directory that holds `mca_btl_openib.so`.
pub fn build(installation: &Installation) -> Result<PathBuf> {
    let tree = apt::source(Release::Bookworm, "openmpi")?;
    cache::entry("openib", CONFIGURATION, |entry| {
        let component = tree.join("opal/mca/btl/openib");
        let mut sources = Vec::new();
        for file in fs::read_dir(&component)?.chain(fs::read_dir(component.join("connect"))?) {
            let file = file?;
            let name = file.file_name().to_string_lossy().into_owned();
            if name.ends_with(".c") && !name.ends_with("xrc.c") && !name.ends_with("_sl.c") {
                sources.push(file.path());
            }
        }
        fs::write(entry.join("rdmacm.h"), CONFIGURATION)?;
        output_of(
            installation
                .command(&[installation.program("mpicc")])
                .args(["-shared", "-fPIC", "-O3", "-DNDEBUG", "-w", "-include", "rdmacm.h"])
                .args(["-o", "mca_btl_openib.so", "-I"])
                .arg(&component)
                .arg("-idirafter")
                .arg(&tree)
                .args(sources)
                .args(["-lmca_common_verbs", "-lopen-pal", "-libverbs", "-lrdmacm"])
                .current_dir(entry),
        )?;
        Ok(())
    })
}
