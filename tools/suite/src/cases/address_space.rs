//! The mappings that the registration cache adds to a process, and its reads of `/proc/self/maps`.

use crate::case::{Case, Tier};
use crate::target::Target;

pub fn cases(target: &Target) -> Vec<Case> {
    let create_case = |name: &str, checks: &str| {
        Case::checks(&format!("address-space/{name}"), &format!("address_space {checks}"))
            .limit(600)
            .soak_when(target.is_lab() || target.is_secondary())
    };
    vec![
        create_case("mremap", "adjacent-areas"),
        create_case("many-mappings", "holes many-mappings refilled-holes"),
        // These send tens of thousands of large messages, which takes many minutes in the lab.
        create_case("sent-once", "sent-once same-address rotating-buffers").when(!target.is_lab()),
        create_case("reused-and-kept", "sent-twice sent-five-times").when(!target.is_lab()),
        create_case("100000-buffers", "sent-once sent-twice")
            .env(None, "BUFFER_COUNT", "100000")
            .when(target.is_default_fabric() && !target.is_secondary())
            .tier(Tier::Soak),
    ]
}
