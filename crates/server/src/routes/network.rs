//! A sandbox's egress policy, and its verdicts.

use axum::extract::State;
use sandfork_api::{Egress, EgressLog};
use sandfork_core::Core;

use crate::reply::{Reply, json};
use crate::request::{Json, Key, NoQuery};

pub async fn policy(State(core): State<Core>, Key(key): Key, _: NoQuery) -> Reply {
    json(core.egress(&key)?)
}

pub async fn set_policy(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(egress): Json<Egress>,
) -> Reply {
    core.set_egress(&key, egress.clone()).await?;
    json(egress)
}

pub async fn log(State(core): State<Core>, Key(key): Key, _: NoQuery) -> Reply {
    json(EgressLog { verdicts: core.egress_log(&key)? })
}
