//! Hosts whose cards, ports or limits differ, on the soft adapter.

use super::one_sided::EVERY_MODE;
use crate::case::Case;
use crate::target::Target;

/// A card of one port, with the address 198.18.`subnet`.`host`.
pub fn card(name: &str, keys: &str, subnet: u8, host: u8) -> String {
    format!(
        "[[host.card]]\nname = '{name}'\n{keys}\n\
         [[host.card.port]]\nsubnet = {subnet}\naddresses = ['198.18.{subnet}.{host}/24']\n"
    )
}

pub fn on_two_hosts(case: Case, first: &[String], second: &[String]) -> Case {
    on_two_hosts_with(case, "", [first, second])
}

/// Even ranks run on the first host, and odd ones on the second.
pub fn on_two_hosts_with(case: Case, fabric_keys: &str, hosts: [&[String]; 2]) -> Case {
    let [first, second] = hosts.map(<[String]>::concat);
    let fabric = format!("{fabric_keys}[[host]]\nname = 'a'\n{first}[[host]]\nname = 'b'\n{second}");
    let case = case.file("fabric.toml", &fabric).fabric("fabric.toml");
    (0..case.ranks).fold(case, |case, rank| case.env(Some(rank), "BTL_VERBS_SOFT_HOST", ["a", "b"][rank % 2]))
}

pub fn cases(target: &Target) -> Vec<Case> {
    if !target.is_default_fabric() {
        return Vec::new();
    }
    let unlike = |case, first, second| {
        on_two_hosts(case, &[card("soft0", first, 0, 1)], &[card("soft0", second, 0, 2)])
    };
    let one_sided = |name| Case::checks(name, EVERY_MODE).ranks(3);
    let messages = |name| Case::checks(name, "messages alignments strided flood zero-copy");
    let small = "limits = { max_msg_sz = 131072, max_qp_wr = 64, max_sge = 1, max_inline_data = 0 }";
    vec![
        unlike(one_sided("cards/atomics-on-first"), "", "atomics = false"),
        unlike(one_sided("cards/atomics-on-second"), "atomics = false", ""),
        unlike(messages("cards/shared-queues-on-one"), "", "srq = false")
            .mca("btl_verbs_receive_queues", "S,4096,16"),
        unlike(messages("cards/small-limits"), small, ""),
        unlike(one_sided("cards/small-limits-one-sided"), small, small),
        on_two_hosts(
            Case::checks("cards/rails-in-other-order", "messages alignments striping"),
            &[card("soft0", "", 0, 1), card("soft1", "", 1, 1)],
            &[card("soft0", "", 1, 2), card("soft1", "", 0, 2)],
        ),
        // The address that the two share has another place in each GID table.
        on_two_hosts(
            messages("cards/gids-in-other-order"),
            &[card("soft0", "transport = 'roce'", 0, 1)
                .replace("addresses = [", "addresses = ['198.18.9.1/24', ")],
            &[card("soft0", "transport = 'roce'", 0, 2)],
        ),
        // With three ranks, the first messages between two go one way only.
        Case::checks("cards/iwarp-flood-from-cold", "messages flood")
            .fabric("iwarp")
            .rounds(2, |case, round| case.ranks(1 + round as usize)),
        on_two_hosts(
            messages("cards/stray-rails").may_warn(),
            &[card("soft0", "transport = 'roce'", 5, 1), card("soft1", "", 1, 1)],
            &[card("soft0", "", 6, 2), card("soft1", "", 1, 2)],
        ),
    ]
}
