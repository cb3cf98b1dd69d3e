//! The harnesses, run on seeded bytes by `cargo test` and on libFuzzer's by `cargo fuzz`.

mod protocol;

use nestvm_vmm::fuzzing as vmm;
use vmm::Choices;

macro_rules! harnesses {
    ($($module:ident::$name:ident: $cases:literal,)*) => {
        $(
            #[doc = concat!("Runs the `", stringify!($name), "` harness once.")]
            pub fn $name(bytes: &[u8]) {
                $module::$name(&mut Choices::new(bytes));
            }
        )*

        #[cfg(test)]
        mod seeded {
            $(
                #[test]
                fn $name() {
                    crate::run_seeded(crate::$module::$name, $cases);
                }
            )*
        }
    };
}

harnesses! {
    protocol::archive: 500,
    protocol::frames: 2000,
    vmm::balloon: 60,
    vmm::block: 60,
    vmm::boot_image: 300,
    vmm::config: 1000,
    vmm::entropy: 60,
    vmm::folder: 60,
    vmm::http: 2000,
    vmm::loan_pages: 100,
    vmm::mmds: 150,
    vmm::mmio_registers: 200,
    vmm::net: 60,
    vmm::pci_registers: 200,
    vmm::snapshot_devices: 300,
    vmm::snapshot_files: 300,
    vmm::vsock: 60,
}

#[cfg(test)]
fn run_seeded(harness: fn(&mut Choices) -> bool, cases: u64) {
    let mut accepted = 0;
    for seed in 0..cases {
        // Shown only after a failure, where the last line is the one that matters.
        println!("seed {seed}");
        let mut bytes = [0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        accepted += u64::from(harness(&mut Choices::new(&bytes)));
    }
    assert!(
        accepted > cases / 10,
        "only {accepted} of {cases} cases got past the first checks"
    );
}

/// Rust's `main` does this for the VMM, and libFuzzer's does not.
pub fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Makes a program of a harness. Built without `cargo fuzz`, it replays the files that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: $crate::ignore_broken_pipes(), |bytes: &[u8]| $crate::$name(bytes));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut paths = std::env::args_os().skip(1);
            paths.try_for_each(|path| std::fs::read(path).map(|bytes| $crate::$name(&bytes)))
        }
    };
}
