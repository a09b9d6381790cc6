//! `tg run` for plans, without the compiler.

use std::alloc::System;
use tg_runtime::cli::OrExit;

#[global_allocator]
static ALLOCATOR: OrExit<System> = OrExit(System);

fn main() -> std::process::ExitCode {
    tg_runtime::cli::main()
}
