//! Disks that outlive sandboxes.

use reqwest::Method;
use sandfork_api::{CreateDrive, Drive, DriveList};

use crate::{Client, Result};

impl Client {
    pub async fn create_drive(&self, size_mib: u32) -> Result<Drive> {
        self.fetch(self.request(Method::POST, &["drives"]).json(&CreateDrive { size_mib })).await
    }

    pub async fn drives(&self) -> Result<Vec<Drive>> {
        Ok(self.fetch::<DriveList>(self.request(Method::GET, &["drives"])).await?.drives)
    }

    pub async fn delete_drive(&self, id: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["drives", id])).await
    }
}
