//! Fills `Settings` from what the user set, under our names and under openib's.

use std::{collections::BTreeMap, env};

use super::{
    Bandwidths, DeviceParams, Error, Notice, PARAMETERS, Parameter, Quoted, Settings, old_names,
    openib::{GPU_DIRECT, WITHOUT_EFFECT, translate},
    syntax::{Problem, truth, unquoted},
};

const NEW: &str = "btl_verbs_";
const OLD: &str = "btl_openib_";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Given {
    pub text: String,
    /// Such as "environment", or a file's name.
    pub source: String,
}

/// A parameter that the user set.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// Its name in `PARAMETERS`.
    pub parameter: &'static str,
    /// The full name under which it was set.
    pub name: String,
    pub given: Given,
}

impl Change {
    fn invalid(&self, problem: String) -> Error {
        let Given { text, source } = self.given.clone();
        Error::Parameter { name: self.name.clone(), text, origin: source, problem }
    }
}

impl Settings {
    /// `lookup` takes a full name, and answers only if the user set it. What it does not know is looked
    /// for in the environment.
    pub fn read(lookup: impl Fn(&str) -> Option<Given>) -> Result<Self, Error> {
        Self::read_from(lookup, &Self::given_in_environment())
    }

    pub fn from_environment() -> Result<Self, Error> {
        Self::read(|_| None)
    }

    /// Every `OMPI_MCA_` variable, without that prefix.
    pub fn given_in_environment() -> BTreeMap<String, Given> {
        let given = env::vars_os().filter_map(|(name, text)| {
            let given = Given { text: text.to_string_lossy().into(), source: "environment".into() };
            Some((name.to_str()?.strip_prefix("OMPI_MCA_")?.to_owned(), given))
        });
        given.collect()
    }

    /// `listed` comes after `lookup`. Only there can mistyped names, and names that hold a device's, be seen.
    pub fn read_from(
        lookup: impl Fn(&str) -> Option<Given>,
        listed: &BTreeMap<String, Given>,
    ) -> Result<Self, Error> {
        let find = |prefix: &str, name: &str| {
            let name = format!("{prefix}{name}");
            lookup(&name).or_else(|| listed.get(&name).cloned()).map(|given| (name, given))
        };
        let mut settings = Self::default();
        for parameter in PARAMETERS {
            let renamed =
                parameter.old_names.iter().filter(|&&old| old != parameter.name).map(|&old| (NEW, old));
            let old = renamed.chain(parameter.old_names.iter().map(|&old| (OLD, old)));
            let mut spellings = [(NEW, parameter.name)].into_iter().chain(old);
            let found = spellings.find_map(|spelling| Some((spelling, find(spelling.0, spelling.1)?)));
            if let Some((spelling, (name, given))) = found {
                let text = unquoted(&given.text);
                let text =
                    if spelling == (NEW, parameter.name) { text.into() } else { translate(spelling.1, text) };
                settings.apply(parameter, &text, Change { parameter: parameter.name, name, given })?;
            }
        }
        for (reason, names) in WITHOUT_EFFECT {
            for &old in *names {
                let Some((name, given)) = find(NEW, old).or_else(|| find(OLD, old)) else { continue };
                let wants_gpu = old == GPU_DIRECT && truth(unquoted(&given.text)) != Some(false);
                let text = format!("{name} has no effect: {}.", reason.replace('`', ""));
                settings.notices.push(Notice { text, only_when_verbose: !wants_gpu });
            }
        }
        // Ours come last, and so win.
        for prefix in [OLD, NEW] {
            for (name, given) in listed {
                name.strip_prefix(prefix)
                    .map_or(Ok(()), |short| settings.apply_unlisted(prefix, short, given))?;
            }
        }
        settings.device_params = DeviceParams::load(&settings.device_param_files, &mut settings.notices)?;
        Ok(settings)
    }

    /// How the user set this entry of `PARAMETERS`, if at all.
    pub fn change(&self, parameter: &str) -> Option<&Change> {
        self.changes.iter().find(|change| change.parameter == parameter)
    }

    /// The full name by which to speak of this parameter to the user.
    pub fn name_of(&self, parameter: &str) -> String {
        self.change(parameter).map_or_else(|| format!("{NEW}{parameter}"), |change| change.name.clone())
    }

    fn apply(&mut self, parameter: &Parameter, text: &str, change: Change) -> Result<(), Error> {
        if text.is_empty() {
            return Ok(());
        }
        match (parameter.set)(self, text) {
            Ok(()) => self.changes.push(change),
            Err(Problem::Above(most)) => {
                let warning = format!("{} = {} is too large: {most} is used.", change.name, Quoted(text));
                self.notices.push(Notice::warning(warning));
                return self.apply(parameter, &most.to_string(), change);
            }
            Err(problem) => return Err(change.invalid(problem.explain(&parameter.allowed()))),
        }
        Ok(())
    }

    /// Deals with a name that no table holds.
    fn apply_unlisted(&mut self, prefix: &str, short: &str, given: &Given) -> Result<(), Error> {
        let own_names = || PARAMETERS.iter().map(|parameter| parameter.name);
        if old_names().any(|name| name == short) || prefix == NEW && own_names().any(|name| name == short) {
            return Ok(());
        }
        let name = format!("{prefix}{short}");
        if let Some(port) = short.strip_prefix("bandwidth_") {
            let change = Change { parameter: "bandwidth", name, given: given.clone() };
            let weights = Bandwidths::syntax().read(&format!("{port}={}", unquoted(&given.text)));
            self.bandwidth
                .0
                .extend(weights.map_err(|_| change.invalid("it must be a number of Mb/s".into()))?.0);
            self.changes.push(change);
        } else if short.starts_with("latency_") {
            let text = format!("{} has no effect: all ports share one latency.", Quoted(&name));
            self.notices.push(Notice::remark(text));
        } else {
            let start = short.chars().take(64).collect::<String>().to_lowercase();
            let nearest =
                own_names().chain(old_names()).min_by_key(|real| strsim::osa_distance(real, &start));
            let nearest = nearest.unwrap_or_default();
            let text = format!(
                "{} is not a parameter, and is ignored. The nearest is {NEW}{nearest}.",
                Quoted(&name)
            );
            // A name of openib's that we do not know may be right for openib.
            self.notices.push(Notice { text, only_when_verbose: prefix == OLD && nearest != short });
        }
        Ok(())
    }
}
