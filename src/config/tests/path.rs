use crate::{
    config::{Ladder, Mtu, Rate, Selector},
    verbs::sys,
};

fn rate(gigabits: f64) -> Rate {
    Rate::from_megabits((gigabits * 1000.0) as u32).unwrap()
}

fn chosen_rate(text: &str, port: Rate) -> Option<Rate> {
    Rate::syntax().read(text).unwrap().choose(port)
}

#[test]
fn codes_agree_with_libibverbs() {
    // It gives signalling rates, which for FDR and later are up to 7% above the nominal ones.
    for rate in Rate::steps().filter(|rate| rate.code() <= 22) {
        // SAFETY: it takes any number.
        let signalling = unsafe { sys::ibv_rate_to_mbps(rate.code().into()) };
        let ratio = f64::from(signalling) / f64::from(rate.megabits().unwrap());
        assert!((1.0..1.07).contains(&ratio), "{rate}: {signalling}");
    }
    assert_eq!(Rate::from_code(0), Some(Rate::CURRENT));
    assert_eq!(Rate::from_code(1), None);
}

#[test]
fn a_link_has_a_rate_unless_its_codes_are_unknown() {
    assert_eq!(Rate::of_link(2, 32), rate(100.0));
    assert_eq!(Rate::of_link(16, 128), rate(200.0));
    assert_eq!(Rate::of_link(8, 1), rate(30.0));
    for width in [1, 2, 4, 8, 16] {
        assert!((0..8).all(|bit| Rate::of_link(width, 1 << bit) != Rate::CURRENT), "width {width}");
    }
    assert_eq!(Rate::of_link(2, 0), Rate::CURRENT);
    assert_eq!(Rate::of_link(3, 32), Rate::CURRENT);
}

#[test]
fn rates_are_stepped_as_opensm_does_and_not_by_code() {
    for (limit, below) in
        [(5.0, 2.5), (10.0, 5.0), (20.0, 14.0), (25.0, 30.0), (40.0, 28.0), (50.0, 60.0), (100.0, 120.0)]
    {
        assert_eq!(chosen_rate(&format!("<{limit}"), rate(400.0)), Some(rate(below)));
    }
    assert_eq!(chosen_rate("<2.5", rate(400.0)), None);
    assert_eq!(chosen_rate("<40", rate(10.0)), Some(rate(10.0)));
    assert_eq!(chosen_rate(">10", rate(5.0)), None);
    assert_eq!(chosen_rate(">10", rate(10.0)), None);
    assert_eq!(chosen_rate(">10", rate(56.0)), Some(rate(56.0)));
    assert_eq!(chosen_rate("25", rate(30.0)), None);
    assert_eq!(chosen_rate("= 40 Gb/s", rate(40.0)), Some(rate(40.0)));
    assert_eq!(chosen_rate("MAX", rate(56.0)), Some(rate(56.0)));
    assert_eq!(chosen_rate("0", rate(56.0)), Some(Rate::CURRENT));
    assert_eq!(chosen_rate("40", Rate::CURRENT), Some(rate(40.0)));
    for text in ["41", "<0", "=>40", "fast", "<"] {
        assert!(Rate::syntax().read(text).is_err(), "{text}");
    }
}

#[test]
fn every_choice_is_the_best_step_that_the_selector_and_the_port_allow() {
    for (port, x) in Rate::steps().flat_map(|port| Rate::steps().map(move |x| (port, x))) {
        let best = |fits: fn(&usize, &usize) -> bool| {
            Rate::steps().rfind(|step| step.rank() <= port.rank() && fits(&step.rank(), &x.rank()))
        };
        assert_eq!(Selector::Exactly(x).choose(port), best(usize::eq));
        assert_eq!(Selector::LessThan(x).choose(port), best(usize::lt));
        assert_eq!(Selector::AtMost(x).choose(port), best(usize::le));
        assert_eq!(Selector::GreaterThan(x).choose(port), best(usize::gt));
    }
}

#[test]
fn the_delay_holds_a_port_to_the_rate() {
    for (wanted, port, delay) in
        [(2.5, 10.0, 3), (10.0, 30.0, 2), (20.0, 30.0, 1), (40.0, 40.0, 0), (40.0, 10.0, 0)]
    {
        assert_eq!(rate(wanted).inter_packet_delay(rate(port)), delay);
    }
    assert_eq!(Rate::CURRENT.inter_packet_delay(rate(40.0)), 0);
}

#[test]
fn an_mtu_has_bytes_and_openibs_spellings() {
    let read = |text| Mtu::syntax(Selector::Exactly).read(text);
    for (text, bytes) in
        [("256B", 256), ("512b", 512), ("1k", 1024), ("4", 2048), ("4096", 4096), ("=4K", 4096)]
    {
        assert_eq!(read(text).unwrap().choose(Mtu::from_code(5).unwrap()).unwrap().bytes(), bytes);
    }
    for text in ["0", "6", "1500", "8k", "b"] {
        assert!(read(text).is_err(), "{text}");
    }
}
