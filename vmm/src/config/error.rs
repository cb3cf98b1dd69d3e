//! A configuration's mistakes.

/// Why a configuration was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The text is not JSON of the right shape.
    #[error("{0}")]
    Syntax(String),
    /// A value is out of range, or contradicts another.
    #[error("{0}")]
    Invalid(String),
    /// A Firecracker feature that this VMM lacks.
    #[error("{0} is not supported by nestvm-vmm; remove it")]
    Unsupported(&'static str),
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(ConfigError::Invalid(format!($($message)+)));
        }
    };
}
