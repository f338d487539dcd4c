//! Images and pools.

use reqwest::Method;
use sandfork_api::{CreateImage, CreatePool, Image, ImageList, Pool, PoolList};

use crate::{Client, Result};

impl Client {
    /// Dropping the call cancels the import. Meanwhile [`Client::images`] shows its progress.
    pub async fn add_image(&self, image: &CreateImage) -> Result<Image> {
        self.fetch(self.request(Method::POST, &["images"]).json(image)).await
    }

    pub async fn images(&self) -> Result<ImageList> {
        self.fetch(self.request(Method::GET, &["images"])).await
    }

    pub async fn delete_image(&self, id: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["images", id])).await
    }

    pub async fn add_pool(&self, pool: &CreatePool) -> Result<Pool> {
        self.fetch(self.request(Method::POST, &["pools"]).json(pool)).await
    }

    pub async fn pools(&self) -> Result<Vec<Pool>> {
        Ok(self.fetch::<PoolList>(self.request(Method::GET, &["pools"])).await?.pools)
    }

    pub async fn delete_pool(&self, id: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["pools", id])).await
    }
}
