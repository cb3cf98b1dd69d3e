//! See the harness of this name.
#![cfg_attr(fuzzing, no_main)]

nestvm_fuzz::target!(mmds);
