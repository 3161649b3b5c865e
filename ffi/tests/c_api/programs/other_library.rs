//! Any other Rust library that a C program might link, with its own copy of the runtime.

#[unsafe(no_mangle)]
pub extern "C" fn other_library_catches_a_panic() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}
