//! Users and groups, read straight from the image's files: a static binary cannot use its NSS modules.

use std::path::{Path, PathBuf};

use sandfork_protocol::{FailureKind, Reply};

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

/// `wanted` is `user` or `user:group`, each a name or a number, as Docker takes it.
pub fn resolve(wanted: Option<&str>, needs_shell: bool) -> Reply<Account> {
    if wanted.is_none() && !needs_shell {
        let (name, home) = ("root".into(), "/root".into());
        return Ok(Account { name, uid: 0, gid: 0, groups: Vec::new(), home, shell: String::new() });
    }
    let Names { passwd, groups } = Names::read();
    find(wanted.unwrap_or("0"), &passwd, &groups)
}

impl Account {
    /// Unless one is wanted, the one named `user`, or root in an image that has none.
    pub fn at_home(wanted: Option<&str>) -> Reply<Self> {
        let Names { passwd, groups } = Names::read();
        let find = |wanted| find(wanted, &passwd, &groups);
        wanted.map_or_else(|| find("user").or_else(|_| find("0")), find)
    }

    /// Relative paths and `~` start at the home directory.
    pub fn locate(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path)).components().collect()
    }
}

pub struct Names {
    passwd: String,
    groups: String,
}

impl Names {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy_owned(std::fs::read(path).unwrap_or_default());
        Self { passwd: read("/etc/passwd"), groups: read("/etc/group") }
    }

    pub fn user(&self, uid: u32) -> String {
        name_or_number(&self.passwd, uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_or_number(&self.groups, gid)
    }
}

fn name_or_number(file: &str, id: u32) -> String {
    records(file).find(|record| record.1 == id).map_or_else(|| id.to_string(), |record| record.0.into())
}

/// Each line's name, id and remaining fields.
fn records(file: &str) -> impl Iterator<Item = (&str, u32, Vec<&str>)> {
    file.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, fields.nth(1)?.parse().ok()?, fields.collect()))
    })
}

fn find(wanted: &str, passwd: &str, groups: &str) -> Reply<Account> {
    let missing =
        |kind, name| FailureKind::Other.because(format!("the sandbox has no {kind} named {name:?}"));
    // The kernel reads the highest id as "leave unchanged", which would mean root.
    let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    let (user, group) = wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
    let listed = records(passwd).find(|&(name, uid, _)| name == user || number(user) == Some(uid));
    let (name, uid, fields) =
        listed.or_else(|| Some((user, number(user)?, Vec::new()))).ok_or_else(|| missing("user", user))?;
    let field = |index: usize, default: &str| {
        fields.get(index).filter(|text| !text.is_empty()).unwrap_or(&default).to_string()
    };
    let gid = match group {
        None => number(&field(0, "")).unwrap_or(uid),
        Some(group) => (records(groups).find(|record| record.0 == group).map(|record| record.1))
            .or_else(|| number(group))
            .ok_or_else(|| missing("group", group))?,
    };
    let joined = records(groups).filter(|(.., members)| {
        members.first().is_some_and(|list| list.split(',').any(|member| member == name))
    });
    let groups =
        std::iter::once(gid).chain(joined.filter(|_| group.is_none()).map(|record| record.1)).collect();
    Ok(Account { name: name.into(), uid, gid, groups, home: field(2, "/"), shell: field(3, "/bin/sh") })
}

#[cfg(test)]
mod tests {
    use super::find;

    const PASSWD: &str = "root:x:0:0:root:/root:/bin/bash\r\n# note\nbroken\nann:x:1000:100::/home/ann:\n";
    const GROUPS: &str = "users:x:100:\nsudo:x:27:bob,ann\n";

    #[test]
    fn names_and_numbers_resolve_as_in_docker() {
        let ids = |wanted| {
            find(wanted, PASSWD, GROUPS).map(|account| (account.uid, account.groups, account.home)).ok()
        };
        assert_eq!(ids("ann"), Some((1000, vec![100, 27], "/home/ann".into())));
        assert_eq!(ids("1000:sudo"), Some((1000, vec![27], "/home/ann".into())));
        assert_eq!(ids("5:6"), Some((5, vec![6], "/".into())));
        for unknown in ["bob", "ann:wheel", "", "4294967295"] {
            assert_eq!(ids(unknown), None, "{unknown}");
        }
        assert_eq!(find("root", PASSWD, GROUPS).unwrap().shell, "/bin/bash");
    }

    #[test]
    fn paths_start_at_home() {
        let ann = find("ann", PASSWD, GROUPS).unwrap();
        let cases =
            [("", "/home/ann"), ("~", "/home/ann"), ("~/a/", "/home/ann/a"), ("./~a", "/home/ann/~a")];
        for (path, located) in cases.into_iter().chain([("/b//c/.", "/b/c")]) {
            assert_eq!(ann.locate(path).to_str(), Some(located));
        }
    }
}
