//! Replaces what identifies a site in a text that is meant to be published.

use std::env;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;

use regex::{Captures, Regex};

pub struct Redactor {
    /// Directories and names, each with its placeholder.
    names: Vec<(String, String)>,
}

impl Redactor {
    pub fn new(checkout: &Path, hosts: &[String]) -> Self {
        let mut redactor = Self { names: vec![(checkout.display().to_string(), "CHECKOUT".to_owned())] };
        for (index, host) in hosts.iter().enumerate() {
            redactor.add_host(host, index + 1);
        }
        redactor.add_host(std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim(), 0);
        for variable in ["HOME", "USER"] {
            let value = env::var(variable).ok().filter(|value| !["", "/", "root"].contains(&value.as_str()));
            redactor.names.extend(value.map(|value| (value, variable.to_owned())));
        }
        redactor
    }

    /// Also covers the name without its domain. Of two numbers for one name the first stays.
    pub fn add_host(&mut self, name: &str, number: usize) {
        let short_name = name.split('.').next().filter(|_| name.parse::<Ipv4Addr>().is_err());
        let names = [name].into_iter().chain(short_name).filter(|name| !name.is_empty());
        self.names.extend(names.map(|name| (name.to_owned(), format!("HOST{number}"))));
    }

    pub fn redact(&self, text: &str) -> String {
        let mut names: Vec<_> = self.names.iter().collect();
        names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        let text = names.into_iter().fold(text.to_owned(), |text, (name, placeholder)| {
            let pattern = format!(r"\b{{start-half}}{}\b{{end-half}}", regex::escape(name));
            Regex::new(&pattern).expect("the name is escaped").replace_all(&text, placeholder).into_owned()
        });
        redact_addresses(&text)
    }
}

/// Equal addresses get equal numbers, so a reader can still follow a connection.
fn redact_addresses(text: &str) -> String {
    // A firmware or library version, which may look like an address; a GUID, MAC address, GID or IPv6 address; an IPv4 address.
    let pattern = r"fw_ver:.*|\.so\.[\d.]+|\b{start-half}[[:xdigit:]]*(?::[[:xdigit:]]*){2,}(?:\.\d+){0,3}|\b\d+(?:\.\d+){3}\b";
    let mut addresses = Vec::new();
    let replace = |captures: &Captures| {
        // A colon may end the clause.
        let address =
            captures[0].strip_suffix(':').filter(|rest| !rest.ends_with(':')).unwrap_or(&captures[0]);
        let is_address = !address.starts_with("fw_ver")
            && (address.parse::<Ipv4Addr>().is_ok()
                || address.parse::<Ipv6Addr>().is_ok() && address != "::"
                || address.matches(':').count() >= 3);
        if !is_address {
            return captures[0].to_owned();
        }
        let index = addresses.iter().position(|known| known == address).unwrap_or(addresses.len());
        addresses.extend((index == addresses.len()).then(|| address.to_owned()));
        format!("ADDRESS{}{}", index + 1, &captures[0][address.len()..])
    };
    Regex::new(pattern).expect("the pattern is valid").replace_all(text, replace).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_addresses_are_replaced_and_versions_stay() {
        let redactor = Redactor::new(Path::new("/srv/work/btl"), &["n1.example.org".into(), "n10".into()]);
        for (text, expected) in [
            ("[n1:77] n1.example.org to n10, n100", "[HOST1:77] HOST1 to HOST2, n100"),
            ("see /srv/work/btl/target/hosts-n1-n10", "see CHECKOUT/target/hosts-HOST1-HOST2"),
            ("(10.1.2.3:400 to 10.1.2.4): 10.1.2.3.", "(ADDRESS1:400 to ADDRESS2): ADDRESS1."),
            ("node_guid:\t0c42:a103:0001:02fe, fd00::7: lost", "node_guid:\tADDRESS1, ADDRESS2: lost"),
            ("GID[0]: ::ffff:10.1.2.3, [fe80::1]:5", "GID[0]: ADDRESS1, [ADDRESS2]:5"),
        ] {
            assert_eq!(redactor.redact(text), expected);
        }
        let kept = "fw_ver:\t226.0.145.1\nLinux 6.12.124 at 12:30:01 on mlx5_0:1 in std::fs of libibverbs.so.1.14.44.0";
        assert_eq!(redactor.redact(kept), kept);
    }
}
