//! Host names, and lists of them.

use std::collections::HashSet;

use sandfork_api::{Code, Result};

pub const MAX_ENTRIES: usize = 1000;

/// The one spelling of a name. Anything that two programs might read differently has none.
pub fn canonical(name: &str) -> Option<String> {
    let name = name.trim_suffix(".");
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_plain);
    (name.len() <= 253 && name.split('.').all(is_label)).then(|| name.to_ascii_lowercase())
}

/// Whether no program would take it for an address, as many take `127.1` or `0x7f000001`.
pub fn is_wordy(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| !last.starts_with(|first: char| first.is_ascii_digit()))
}

#[derive(Debug, Default)]
pub struct Domains {
    exact: HashSet<String>,
    /// Every name below these, at any depth.
    parents: HashSet<String>,
}

impl Domains {
    pub fn parse(field: &str, entries: &[String]) -> Result<Self> {
        if entries.len() > MAX_ENTRIES {
            return Err(Code::InvalidRequest.because(format!("{field} has more than {MAX_ENTRIES} entries")));
        }
        let mut domains = Self::default();
        for entry in entries {
            let (set, name) = match entry.strip_prefix("*.") {
                Some(parent) => (&mut domains.parents, parent),
                None => (&mut domains.exact, entry.as_str()),
            };
            set.insert(canonical(name).filter(|name| is_wordy(name)).ok_or_else(|| {
                Code::InvalidRequest.because(format!(
                    "{field}: {entry:.300?} is not an ASCII name like example.com or *.example.com"
                ))
            })?);
        }
        Ok(domains)
    }

    /// `name` is canonical.
    pub fn contains(&self, name: &str) -> bool {
        self.exact.contains(name)
            || name.match_indices('.').any(|(dot, _)| self.parents.contains(&name[dot + 1..]))
    }

    pub fn exact(&self) -> impl Iterator<Item = &String> {
        self.exact.iter()
    }

    pub fn has_wildcard(&self) -> bool {
        !self.parents.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty() && self.parents.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_parent() {
        let domains = Domains::parse("list", &["*.Example.com.".into(), "one.test".into()]).unwrap();
        let matches = |name| canonical(name).is_some_and(|name| domains.contains(&name));
        for name in ["a.example.com", "a.b.EXAMPLE.com.", "one.test"] {
            assert!(matches(name), "{name}");
        }
        for name in ["example.com", "badexample.com", "a.example.com.evil", "a\\.example.com", "a.one.test"] {
            assert!(!matches(name), "{name}");
        }
    }

    #[test]
    fn a_bad_entry_is_quoted() {
        for entry in ["", "*", "a.*.com", "https://a.com", "a.com:443", "a..com", "10.0.0.1", "bücher.de"] {
            let error = Domains::parse("list", &[entry.into()]).unwrap_err();
            assert!(error.message.contains(&format!("{entry:?}")), "{error}");
        }
    }
}
