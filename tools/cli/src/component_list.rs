//! The value of a framework's parameter, such as `btl`: `a,b` includes components, and `^a,b` excludes them.

use std::fmt::{self, Display};

use crate::open_mpi::Parameters;

#[derive(Clone, PartialEq)]
pub struct ComponentList {
    pub is_exclusion: bool,
    pub names: Vec<String>,
}

impl ComponentList {
    /// As in Open MPI, white space is part of a name, and an empty list excludes nothing.
    pub fn parse(text: &str) -> Self {
        let names = text.trim_start_matches('^').split(',').filter(|name| !name.is_empty());
        let names: Vec<_> = names.map(str::to_owned).collect();
        Self { is_exclusion: text.starts_with('^') || names.is_empty(), names }
    }

    pub fn of_framework(framework: &str, parameters: &Parameters) -> Self {
        Self::parse(parameters.get(framework).map_or("", |given| &given.text))
    }

    pub fn contains(&self, component: &str) -> bool {
        self.names.iter().any(|name| name == component)
    }

    pub fn selects(&self, component: &str) -> bool {
        self.contains(component) != self.is_exclusion
    }

    pub fn set_selected(&mut self, component: &str, selected: bool) {
        if selected == self.is_exclusion {
            self.names.retain(|name| name != component);
        } else if !self.contains(component) {
            self.names.push(component.to_owned());
        }
    }
}

impl Display for ComponentList {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let prefix = if self.is_exclusion && !self.names.is_empty() { "^" } else { "" };
        write!(out, "{prefix}{}", self.names.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_includes_or_excludes() {
        let lists = ["", "verbs,self", "^openib", "tcp", "^tcp,verbs", "self, verbs"];
        let outcomes = lists.map(|list| ComponentList::parse(list).selects("verbs"));
        assert_eq!(outcomes, [true, true, true, false, false, false]);
    }
}
