//! Egress policies.

use reqwest::Method;
use sandfork_api::{Egress, EgressLog, Verdict};

use crate::{Client, Result};

impl Client {
    pub async fn egress(&self, key: &str) -> Result<Egress> {
        self.fetch(self.request(Method::GET, &["sandboxes", key, "egress"])).await
    }

    pub async fn set_egress(&self, key: &str, egress: &Egress) -> Result<()> {
        self.perform(self.request(Method::PUT, &["sandboxes", key, "egress"]).json(egress)).await
    }

    pub async fn egress_log(&self, key: &str) -> Result<Vec<Verdict>> {
        Ok(self
            .fetch::<EgressLog>(self.request(Method::GET, &["sandboxes", key, "egress", "log"]))
            .await?
            .verdicts)
    }
}
