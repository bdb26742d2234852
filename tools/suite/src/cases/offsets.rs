//! The C compiler checks the plugin's idea of Open MPI's structures against the host's real headers.

// These files need nothing else of the library, so the suite need not be linked with it.
#[path = "../../../../src/ompi/abi/facts.rs"]
mod facts;
#[allow(dead_code, reason = "only the layouts are used")]
#[path = "../../../../src/ompi/abi/layout.rs"]
mod layout;
#[allow(dead_code, reason = "only the layouts are used")]
#[path = "../../../../src/ompi/abi/pml_layout.rs"]
mod pml_layout;

use btl_verbs_lab::apt::Release;

use self::facts::{FACTS, Holds};
use crate::case::Case;
use crate::target::{Host, Target};

const HEADERS: [&str; 16] = [
    "ompi_config.h",
    "ompi/communicator/communicator.h",
    "ompi/mca/bml/bml.h",
    "ompi/mca/pml/pml.h",
    "ompi/message/message.h",
    "ompi/request/request.h",
    "ompi/runtime/mpiruntime.h",
    "opal/class/opal_bitmap.h",
    "opal/mca/btl/base/base.h",
    "opal/constants.h",
    "opal/datatype/opal_convertor.h",
    "opal/mca/base/mca_base_pvar.h",
    "opal/mca/btl/btl.h",
    "opal/memoryhooks/memory.h",
    "opal/memoryhooks/memory_internal.h",
    "opal/util/proc.h",
];

pub fn cases(target: &Target) -> Vec<Case> {
    let (family, family_headers) = match target.host {
        Host::V4 => (Holds::On4, vec!["opal/mca/pmix/pmix.h"]),
        Host::V5 => (Holds::On5, vec!["pmix.h", "ompi/mca/pml/ob1/pml_ob1_hdr.h"]),
        // It ships no internal headers.
        Host::Conda | Host::OldestConda4 | Host::OldestConda5 => return Vec::new(),
    };
    let includes = HEADERS.into_iter().chain(family_headers).map(|header| format!("#include <{header}>\n"));
    let facts = FACTS.iter().filter(|(holds, ..)| [Holds::Always, family].contains(holds));
    let assertions =
        facts.map(|(_, c, value)| format!("_Static_assert(({c}) == {value}, \"{c} is not {value}\");\n"));
    let source: String = includes.chain(assertions).collect();
    let case = Case::tool(
        "loading/offsets",
        "mpicc -fsyntax-only -I/usr/lib/x86_64-linux-gnu/pmix2/include -idirafter source offsets.c",
    );
    // Debian 13 installs only some of the headers. Those that it has, the configured ones among them, come first.
    let case = if target.host == Host::V5 { case.source(Release::Trixie, "openmpi") } else { case };
    vec![case.file("offsets.c", &source).when(target.is_default_fabric()).quick()]
}
