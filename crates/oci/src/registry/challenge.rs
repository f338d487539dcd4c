//! The `WWW-Authenticate` header, in which a registry says how to log in.

use std::collections::BTreeMap;

/// The scheme and the parameters' names are in lower case.
#[derive(Debug, PartialEq, Eq)]
pub struct Challenge {
    pub scheme: String,
    pub parameters: BTreeMap<String, String>,
}

impl Challenge {
    /// The first challenge in `header`, as far as it is well-formed.
    pub fn parse(header: &str) -> Self {
        let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header.trim(), ""));
        let mut parameters = BTreeMap::new();
        while let Some((name, after)) = rest.trim_start_matches([',', ' ']).split_once('=')
            && !name.trim_end().contains(' ')
            && let Some((value, after)) = take_value(after.trim_start())
        {
            parameters.insert(name.trim_end().to_ascii_lowercase(), value);
            rest = after;
        }
        Self { scheme: scheme.to_ascii_lowercase(), parameters }
    }
}

fn take_value(text: &str) -> Option<(String, &str)> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return Some((value.trim_end().into(), rest));
    };
    let (mut characters, mut value) = (quoted.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => value.push(characters.next()?),
            character => value.push(character),
        }
    }
}
