//! The `cpu-config` key, and the one static template: changes to what the guest's processors are.

use serde::{Deserialize, Deserializer, de};

use super::error::ConfigError;
use super::vm::VmConfig;

/// KVM's bits for a vCPU's features.
pub mod feature {
    pub const POWER_OFF: u32 = 0;
    pub const AARCH32: u32 = 1;
    pub const PSCI: u32 = 2;
    pub const PMU: u32 = 3;
    pub const SVE: u32 = 4;
    pub const ADDRESS_AUTH: u32 = 5;
    pub const GENERIC_AUTH: u32 = 6;
    pub const EL2: u32 = 7;
    pub const E2H0: u32 = 8;
}

/// Makes a Neoverse V1 look like an N1: KVM's ID of a register, the bits to set, and their values.
const V1_AS_N1: [(u64, u128, u128); 4] = [
    // ID_AA64PFR0_EL1: no DIT or SVE.
    (0x6030_0000_0013_c020, 0x000f_000f_0000_0000, 0),
    // ID_AA64ISAR0_EL1: SHA-256 alone, and no RNDR, TS, FHM, SM4, SM3 or SHA3.
    (0x6030_0000_0013_c030, 0xf0ff_0fff_0000_f000, 0x1000),
    // ID_AA64ISAR1_EL1: the first DPB and LRCPC, and no I8MM, DGH, BF16, FCMA or JSCVT.
    (0x6030_0000_0013_c031, 0x00ff_f000_00ff_f00f, 0x10_0001),
    // ID_AA64MMFR2_EL1: no unaligned atomics.
    (0x6030_0000_0013_c03a, 0x0000_000f_0000_0000, 0),
];

/// A custom CPU template.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CpuTemplate {
    kvm_capabilities: Vec<Capability>,
    vcpu_features: Vec<Features>,
    pub reg_modifiers: Vec<RegisterModifier>,
}

/// A number, which must be one of KVM's unless a `!` precedes it.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct Capability(Option<u32>);

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let waived = text.strip_prefix('!');
        let number = (waived.unwrap_or(&text).parse())
            .map_err(|_| format!("the capability `{text}` must be a number, or `!` and one"))?;
        Ok(Self(waived.is_none().then_some(number)))
    }
}

#[derive(Debug, Deserialize)]
struct Features {
    index: u32,
    bitmap: Bitmap,
}

#[derive(Debug, Deserialize)]
pub struct RegisterModifier {
    /// KVM's ID of the register.
    #[serde(deserialize_with = "register_id")]
    pub addr: u64,
    pub bitmap: Bitmap,
}

impl RegisterModifier {
    pub fn register_len(&self) -> usize {
        1 << (self.addr >> 52 & 0xf)
    }
}

fn register_id<'de, D: Deserializer<'de>>(source: D) -> Result<u64, D::Error> {
    let text = String::deserialize(source)?;
    let id = match text.split_at_checked(2) {
        Some(("0x", digits)) => u64::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => u64::from_str_radix(digits, 2).ok(),
        _ => None,
    };
    id.ok_or_else(|| de::Error::custom(format!("the addr `{text}` must be 0x and up to 16 digits")))
}

/// Bits that are set, cleared or kept.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Bitmap {
    mask: u128,
    value: u128,
}

impl Bitmap {
    pub fn apply(self, old: u128) -> u128 {
        old & !self.mask | self.value
    }
}

impl TryFrom<String> for Bitmap {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let digits = text.strip_prefix("0b").unwrap_or(&text).replace('_', "");
        if !(1..=128).contains(&digits.len()) || digits.contains(|it| !"01x".contains(it)) {
            return Err(format!(
                "the bitmap `{text}` must be 0b and up to 128 of 0, 1 and x"
            ));
        }
        Ok(digits.chars().fold(Self::default(), |bits, digit| Self {
            mask: bits.mask << 1 | u128::from(digit != 'x'),
            value: bits.value << 1 | u128::from(digit == '1'),
        }))
    }
}

impl CpuTemplate {
    pub fn required_capabilities(&self) -> impl Iterator<Item = u32> {
        self.kvm_capabilities.iter().filter_map(|each| each.0)
    }

    /// The word of a vCPU's features, given what the rest of the configuration asks for.
    pub fn features(&self, wanted: u32) -> u32 {
        let apply = |word, features: &Features| features.bitmap.apply(word);
        let word = self.vcpu_features.iter().fold(wanted.into(), apply);
        word.try_into().expect("the template has been validated")
    }

    fn validate(&self) -> Result<(), ConfigError> {
        for Features { index, bitmap } in &self.vcpu_features {
            require!(
                *index == 0 && bitmap.mask >> u32::BITS == 0,
                "KVM has only the 32 vcpu_features of index 0"
            );
        }
        require!(
            self.features(0) & (1 << feature::POWER_OFF | 1 << feature::AARCH32) == 0,
            "the vcpu_features would start every vCPU off, or in 32 bits; make bits 0 and 1 `x`"
        );
        for modifier in &self.reg_modifiers {
            let (id, bits) = (modifier.addr, 8 * modifier.register_len());
            require!(
                matches!(bits, 32 | 64 | 128),
                "{id:#x} is not KVM's ID of a register with 32, 64 or 128 bits"
            );
            require!(
                bits == 128 || modifier.bitmap.mask >> bits == 0,
                "the bitmap for {id:#x} is longer than that register's {bits} bits"
            );
        }
        Ok(())
    }
}

impl VmConfig {
    /// The static template, followed by the custom one.
    pub(crate) fn cpu_template(&self) -> Result<CpuTemplate, ConfigError> {
        let custom = self.cpu_config.as_ref().map(CpuTemplate::deserialize);
        let mut template = (custom.transpose())
            .map_err(|error| ConfigError::Syntax(format!("cpu-config: {error}")))?
            .unwrap_or_default();
        template.validate()?;
        let name = self.machine_config.cpu_template.as_deref();
        require!(
            matches!(name, None | Some("None" | "V1N1")),
            "cpu_template `{}` is not for arm64; use None or V1N1",
            name.unwrap_or_default()
        );
        if name == Some("V1N1") {
            let modifiers = V1_AS_N1.map(|(addr, mask, value)| RegisterModifier {
                addr,
                bitmap: Bitmap { mask, value },
            });
            template.reg_modifiers.splice(..0, modifiers);
        }
        Ok(template)
    }

    /// The features of each vCPU, from `nested` and the template together.
    pub(crate) fn vcpu_features(&self) -> Result<u32, ConfigError> {
        let nested = &self.nested;
        let settings = [
            (feature::PSCI, true, "the VM"),
            (feature::PMU, nested.pmu, "nested.pmu"),
            (feature::SVE, nested.sve_vl.is_some(), "nested.sve_vl"),
            (
                feature::ADDRESS_AUTH,
                nested.pointer_auth,
                "nested.pointer_auth",
            ),
            (
                feature::GENERIC_AUTH,
                nested.pointer_auth,
                "nested.pointer_auth",
            ),
            (feature::EL2, nested.el2, "nested.el2"),
            (feature::E2H0, nested.e2h0, "nested.e2h0"),
        ];
        let wanted = settings.map(|(bit, is_wanted, _)| u32::from(is_wanted) << bit);
        let features = self.cpu_template()?.features(wanted.iter().sum());
        let has = |bit: u32| features >> bit & 1 != 0;
        for (bit, is_wanted, name) in settings {
            require!(
                has(bit) || !is_wanted,
                "the vcpu_features clear bit {bit}, which {name} needs; make it `x`"
            );
        }
        require!(
            has(feature::ADDRESS_AUTH) == has(feature::GENERIC_AUTH),
            "pointer authentication takes both bit 5 and bit 6 of the vcpu_features"
        );
        require!(
            has(feature::EL2) || !has(feature::E2H0),
            "nested.e2h0 needs nested.el2"
        );
        Ok(features)
    }

    /// Has `nested` say all that the template turns on, but for SVE, which needs a length there.
    pub(crate) fn adopt_template_features(&mut self) -> Result<(), ConfigError> {
        let features = self.vcpu_features()?;
        let (nested, has) = (&mut self.nested, |bit: u32| features >> bit & 1 != 0);
        (nested.el2, nested.e2h0) = (has(feature::EL2), has(feature::E2H0));
        (nested.pmu, nested.pointer_auth) = (has(feature::PMU), has(feature::ADDRESS_AUTH));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with(template: Value) -> VmConfig {
        VmConfig {
            cpu_config: Some(template),
            ..Default::default()
        }
    }

    fn features(bitmap: &str) -> Value {
        json!({"vcpu_features": [{"index": 0, "bitmap": bitmap}]})
    }

    fn modifier(addr: &str, bitmap: &str) -> Value {
        json!({"reg_modifiers": [{"addr": addr, "bitmap": bitmap}]})
    }

    #[test]
    fn a_template_turns_on_what_nested_would() {
        let mut config = with(features("0b1_111x_xxx"));
        config.nested.pmu = true;
        assert_eq!(config.vcpu_features().unwrap(), 0b1111_1100);
        config.adopt_template_features().unwrap();
        let nested = &config.nested;
        assert!(nested.el2 && nested.pointer_auth && nested.pmu && !nested.e2h0);
    }

    #[test]
    fn the_custom_template_has_the_last_word() {
        let mut config = with(modifier("0x603000000013c020", "0b10x"));
        config.machine_config.cpu_template = Some("V1N1".into());
        let modifiers = config.cpu_template().unwrap().reg_modifiers;
        assert_eq!(modifiers.len(), 5);
        assert_eq!(modifiers[4].bitmap.apply(0b1011), 0b1101);
    }

    #[test]
    fn each_mistake_is_named() {
        for (template, expected) in [
            (features("0b0xx"), "clear bit 2"),
            (features("0b1x"), "in 32 bits"),
            (features("0b1xxxxx"), "both bit 5 and bit 6"),
            (features("0b1xxxxxxxx"), "needs nested.el2"),
            (features("0b12"), "0, 1 and x"),
            (features(&"0".repeat(33)), "only the 32"),
            (modifier("603000000013c020", "0b1"), "must be 0x"),
            (modifier("0x1", "0b1"), "not KVM's ID"),
            (modifier("0x603000000013c020", &"1".repeat(65)), "64 bits"),
            (json!({"kvm_capabilities": ["SVE"]}), "must be a number"),
            (json!({"cpuid_modifiers": []}), "unknown field"),
        ] {
            let message = with(template).validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
