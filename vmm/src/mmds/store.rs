//! The metadata itself.

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
#[error("the metadata would take {len} bytes; store less, or raise --mmds-size-limit from {limit}")]
pub struct StoreFull {
    len: usize,
    limit: usize,
}

/// A change that is refused changes nothing.
pub struct Store {
    data: Option<Value>,
    /// For its compact JSON.
    limit: usize,
}

impl Store {
    pub fn new(limit: usize) -> Self {
        Self { data: None, limit }
    }

    pub fn data(&self) -> Option<&Value> {
        self.data.as_ref()
    }

    pub fn replace(&mut self, data: Value) -> Result<(), StoreFull> {
        let (len, limit) = (data.to_string().len(), self.limit);
        if len > limit {
            return Err(StoreFull { len, limit });
        }
        self.data = Some(data);
        Ok(())
    }

    /// As in RFC 7396.
    pub fn merge(&mut self, patch: &Value) -> Result<()> {
        let data = self.data.clone();
        let mut data = data.context("the metadata is not initialized; set it with PUT /mmds")?;
        json_patch::merge(&mut data, patch);
        Ok(self.replace(data)?)
    }
}
