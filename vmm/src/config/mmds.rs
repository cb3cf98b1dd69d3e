//! The `mmds-config` key.

use std::net::Ipv4Addr;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::error::ConfigError;
use super::json::null_as_default;
use super::vm::VmConfig;

/// How the guest reaches its metadata.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MmdsConfig {
    /// The `iface_id` of each interface that answers.
    pub network_interfaces: Vec<String>,
    /// Whether a read needs a token.
    #[serde(default, deserialize_with = "null_as_default")]
    pub version: MmdsVersion,
    /// A link-local address. The default is 169.254.169.254.
    pub ipv4_address: Option<Ipv4Addr>,
    /// Answers in plain text even if JSON is asked for, as EC2 does.
    #[serde(default, deserialize_with = "null_as_default")]
    pub imds_compat: bool,
}

/// The protocol of the metadata service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MmdsVersion {
    /// Tokens are given out, but not demanded.
    #[default]
    V1,
    /// Each read needs a token.
    V2,
}

impl MmdsConfig {
    pub(crate) fn address(&self) -> Ipv4Addr {
        (self.ipv4_address).unwrap_or(Ipv4Addr::new(169, 254, 169, 254))
    }

    /// With the defaults, as `GET /vm/config` shows it.
    pub(crate) fn spelled_out(mut self) -> Value {
        self.ipv4_address = Some(self.address());
        json!(self)
    }
}

/// Reads the key as its type, so that a mistake gets its line.
pub(super) fn checked<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Value>, D::Error> {
    Ok(Option::<MmdsConfig>::deserialize(source)?.map(MmdsConfig::spelled_out))
}

impl VmConfig {
    /// The `mmds-config` key, if there is one.
    pub fn mmds(&self) -> Result<Option<MmdsConfig>, ConfigError> {
        let parsed = self.mmds_config.as_ref().map(MmdsConfig::deserialize);
        (parsed.transpose()).map_err(|error| ConfigError::Syntax(format!("mmds-config: {error}")))
    }

    pub(super) fn validate_mmds(&self) -> Result<(), ConfigError> {
        let Some(mmds) = self.mmds()? else {
            return Ok(());
        };
        require!(
            !mmds.network_interfaces.is_empty(),
            "MMDS has no network_interfaces; list the iface_id of at least one"
        );
        for id in &mmds.network_interfaces {
            require!(
                self.network_interfaces.iter().any(|it| it.iface_id == *id),
                "MMDS names the interface `{id}`, which the VM lacks; add that first"
            );
        }
        let address = mmds.address();
        require!(
            matches!(address.octets(), [169, 254, 1..=254, _]),
            "MMDS cannot have the address {address}; use one from 169.254.1.0 to 169.254.254.255"
        );
        Ok(())
    }
}
