//! The local users that may call a daemon without a token.

use std::ffi::CString;

use nix::unistd::{Group, Uid, User, getgrouplist};
use sandfork_api::{Code, Result};

const GROUP: &str = "sandfork";

pub struct TrustedUsers {
    own: u32,
    sudo_caller: Option<u32>,
}

impl TrustedUsers {
    pub fn of_this_process() -> Self {
        let sudo_caller = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
        Self { own: Uid::effective().as_raw(), sudo_caller }
    }

    pub async fn admit(&self, uid: u32) -> Result<()> {
        if uid == 0 || uid == self.own || Some(uid) == self.sudo_caller {
            return Ok(());
        }
        // Looked up afresh, so that joining the group needs no restart. The user database may be remote.
        if let Ok(Some(true)) = tokio::task::spawn_blocking(move || is_member(uid)).await {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "user {uid} may not use this daemon: add them to the group `{GROUP}` \
             (sudo groupadd -f {GROUP}; sudo usermod -aG {GROUP} USER), or start it with --token"
        )))
    }
}

fn is_member(uid: u32) -> Option<bool> {
    let group = Group::from_name(GROUP).ok()??;
    let user = User::from_uid(uid.into()).ok()??;
    Some(getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?.contains(&group.gid))
}
