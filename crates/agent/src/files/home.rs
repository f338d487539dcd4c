//! File calls on behalf of a user.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown, fchown};
use std::path::{Path, PathBuf};

use sandfork_protocol::{Call, CallError, Details, Failure, FailureKind, HomeCall, Reply};
use serde::Serialize;

use super::content::{self, open_regular};
use super::details::{describe, replace_labels};
use super::{DETAILS_PER_MESSAGE, Host, Watchers, tree};
use crate::process::{Account, Names};

pub async fn answer_at_home(
    watchers: &Watchers,
    call: Call,
    user: Option<String>,
    request: HomeCall,
) -> Result<(), CallError> {
    match request {
        HomeCall::Describe { path } => answer(call, user, path, |_, _, path| details(path)).await,
        HomeCall::Walk { path, depth } => {
            answer(call, user, path, move |host, _, path| walk(host, path, depth)).await
        }
        HomeCall::MakeDir { path } => answer(call, user, path, |_, user, path| make_dir(user, path)).await,
        HomeCall::Move { from, to } => {
            answer(call, user, from, move |_, user, from| rename(user, from, &user.locate(&to))).await
        }
        HomeCall::Remove { path } => answer(call, user, path, |_, _, path| remove(path)).await,
        HomeCall::Read { path, range } => {
            super::answer(call, move |host| match user {
                // Reading the list of users would take as long as a small file does.
                None if path.starts_with('/') => super::read(host, &path, range),
                _ => super::read(
                    host,
                    &Account::at_home(user.as_deref())?.locate(&path).to_string_lossy(),
                    range,
                ),
            })
            .await
        }
        HomeCall::Write { path, labels } => {
            answer(call, user, path, move |host, user, path| {
                write(host, user, path, &labels).map_err(failed(path))
            })
            .await
        }
        HomeCall::Watch { path, recursive, with_details, id } => {
            let root = move || Ok(Account::at_home(user.as_deref())?.locate(&path));
            watchers.watch(call, root, recursive, with_details, id).await
        }
    }
}

async fn answer<T: Serialize>(
    call: Call,
    user: Option<String>,
    path: String,
    work: impl FnOnce(&mut Host, &Account, &Path) -> Reply<T> + Send + 'static,
) -> Result<(), CallError> {
    super::answer(call, move |host| {
        let user = Account::at_home(user.as_deref())?;
        work(host, &user, &user.locate(&path))
    })
    .await
}

pub fn failed(path: &Path) -> impl Fn(io::Error) -> Failure {
    |error| Failure::os(&path.to_string_lossy(), error)
}

fn details(path: &Path) -> Reply<Details> {
    describe(path, &Names::read()).map_err(failed(path))
}

fn walk(host: &Host, root: &Path, depth: u32) -> Reply<Vec<Details>> {
    // In reverse, since they are taken from the end.
    let children = |directory: &Path, level: u32| {
        let found = fs::read_dir(directory)?.map(|entry| Ok((entry?.path(), level)));
        let mut found = found.collect::<io::Result<Vec<(PathBuf, _)>>>()?;
        found.sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
        Ok(found)
    };
    let (mut pending, names) = (children(root, 1).map_err(failed(root))?, Names::read());
    let mut batch = Vec::new();
    while let Some((path, level)) = pending.pop() {
        let listed = describe(&path, &names).and_then(|details| {
            if level < depth && details.entry.mode & libc::S_IFMT == libc::S_IFDIR {
                pending.extend(children(&path, level + 1)?);
            }
            Ok(details)
        });
        match listed {
            // It was removed meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            listed => batch.push(listed.map_err(failed(&path))?),
        }
        if !batch.is_empty() && (batch.len() == DETAILS_PER_MESSAGE || pending.is_empty()) {
            host.reply(&Ok(std::mem::take(&mut batch))).map_err(failed(root))?;
        }
    }
    Ok(batch)
}

fn make_dirs(user: &Account, path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    missing.into_iter().rev().try_for_each(|directory| match fs::create_dir(directory) {
        // Another call made it meanwhile.
        Err(error) if error.kind() == ErrorKind::AlreadyExists && directory.is_dir() => Ok(()),
        made => made.and_then(|()| chown(directory, Some(user.uid), Some(user.gid))),
    })
}

fn make_parents(user: &Account, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_dirs(user, parent))
}

fn make_dir(user: &Account, path: &Path) -> Reply<Details> {
    match fs::metadata(path) {
        Ok(old) if old.is_dir() => Err(FailureKind::Conflict.because(format!("{} exists", path.display()))),
        Ok(_) => Err(failed(path)(rustix::io::Errno::NOTDIR.into())),
        Err(_) => make_dirs(user, path).map_err(failed(path)).and_then(|()| details(path)),
    }
}

fn rename(user: &Account, from: &Path, to: &Path) -> Reply<Details> {
    fs::symlink_metadata(from).map_err(failed(from))?;
    make_parents(user, to).and_then(|()| fs::rename(from, to)).map_err(failed(to))?;
    details(to)
}

fn remove(path: &Path) -> Reply<()> {
    match tree::remove(&path.to_string_lossy(), true) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(failed(path)),
    }
}

fn write(host: &mut Host, user: &Account, path: &Path, labels: &[(String, String)]) -> io::Result<String> {
    make_parents(user, path)?;
    let path = path.to_string_lossy();
    let (file, old) = open_regular(File::options().write(true).create(true).truncate(false), &path)?;
    if (old.uid(), old.gid()) != (user.uid, user.gid) {
        fchown(&file, Some(user.uid), Some(user.gid))?;
    }
    replace_labels(&file, labels)?;
    content::refill(host, file, &old).map(|()| path.into())
}
