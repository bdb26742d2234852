//! The rate or MTU that a new group gets from a selector.

use btl_verbs::config::{Ladder, Mtu, Rate, Selector};

use crate::mad::sa::Term;

pub trait Coded: Ladder {
    fn code(self) -> u8;
}

impl Coded for Rate {
    fn code(self) -> u8 {
        self.code()
    }
}

impl Coded for Mtu {
    fn code(self) -> u8 {
        self.code()
    }
}

/// For a group that a port requests. `None` if the subnet administrator must refuse.
pub fn with_port<T: Ladder>(selector: Option<Selector<T>>, port: T) -> Option<T> {
    selector.unwrap_or(Selector::Largest).choose(port)
}

/// For a group that the subnet manager makes by itself. The default guides the choice, but limits nothing.
pub fn without_port<T: Ladder>(selector: Option<Selector<T>>, default: T) -> Option<T> {
    with_port(selector, default).or_else(|| match selector? {
        Selector::Exactly(value) => Some(value),
        Selector::GreaterThan(value) => T::steps().nth(value.rank().checked_add(1)?),
        _ => None,
    })
}

/// How `selector` is sent for a port that can do `port`.
pub fn term<T: Coded>(selector: Option<Selector<T>>, port: T) -> Term {
    let (selector, value) = match selector {
        None => return Term::default(),
        Some(Selector::GreaterThan(value)) => (0, value),
        Some(Selector::LessThan(value)) => (1, value),
        Some(Selector::Exactly(value)) => (2, value),
        // The administrator has no such selector.
        Some(Selector::AtMost(value)) => (2, value.lesser(port)),
        Some(Selector::Largest) => (3, port),
    };
    Term { selector, code: value.code(), selector_bit: true, value_bit: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_guides_a_group_without_a_port() {
        let chosen = |text: &str| {
            let selector = (!text.is_empty()).then(|| text.parse().unwrap());
            without_port(selector, Rate::from_megabits(20_000).unwrap()).and_then(Rate::gigabits)
        };
        let cases = [
            ("", 20.0),
            ("max", 20.0),
            ("100", 100.0),
            (">10", 20.0),
            (">20", 30.0),
            ("<10", 5.0),
            ("<100", 20.0),
        ];
        for (text, gigabits) in cases {
            assert_eq!(chosen(text), Some(gigabits), "{text}");
        }
        assert_eq!([chosen("<2.5"), chosen(">1600")], [None, None]);
    }
}
