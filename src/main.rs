//! The `tg` command.

use mimalloc::MiMalloc;
use tg_runtime::cli::OrExit;

/// The search makes a great many small allocations.
#[global_allocator]
static ALLOCATOR: OrExit<MiMalloc> = OrExit(MiMalloc);

fn main() -> std::process::ExitCode {
    tg::cli::main()
}
