//! The two ways in which a call fails: with an error code, or with a fault that ends the process.

use std::ffi::c_int;
use std::fmt::Display;

/// The exit status of a process in which the emulator found a fault.
pub const FAULT_STATUS: i32 = 70;

#[derive(Debug)]
pub enum Failure {
    /// A `CUresult` or an `ncclResult_t` that a correct program may meet.
    Code(c_int),
    /// A bug in the program, described.
    Fault(String),
}

pub type DriverResult<T = ()> = Result<T, Failure>;

/// The faults that lie in the use of the libraries. Those of kernels are [`tg_gpu_emulator::Check`]s.
#[derive(Debug, Clone, Copy)]
pub enum Rule {
    InvalidCall,
    WrongContext,
    InvalidCapture,
    MismatchedCollective,
    Deadlock,
    StreamRace,
    /// Something that real hardware may accept, but the emulator does not know.
    NotEmulated,
}

impl Rule {
    pub fn broken(self, detail: impl Display) -> Failure {
        let name = match self {
            Rule::InvalidCall => "invalid_call",
            Rule::WrongContext => "wrong_context",
            Rule::InvalidCapture => "invalid_capture",
            Rule::MismatchedCollective => "mismatched_collective",
            Rule::Deadlock => "deadlock",
            Rule::StreamRace => "stream_race",
            Rule::NotEmulated => "not_emulated",
        };
        Failure::Fault(format!("{name}: {detail}"))
    }

    pub fn require(self, kept: bool, detail: impl Display) -> DriverResult {
        if kept { Ok(()) } else { Err(self.broken(detail)) }
    }
}

impl From<tg_gpu_emulator::Fault> for Failure {
    fn from(fault: tg_gpu_emulator::Fault) -> Failure {
        Failure::Fault(fault.to_string())
    }
}

impl Failure {
    /// Appends a wider location to a fault.
    pub fn within(self, place: impl Display) -> Failure {
        match self {
            Failure::Fault(detail) => Failure::Fault(format!("{detail}, {place}")),
            code => code,
        }
    }

    /// The value for the C function `function` to return, if it is to return at all.
    pub fn deliver(self, function: &str) -> c_int {
        match self {
            Failure::Code(code) => code,
            Failure::Fault(detail) => {
                eprintln!("gpu-emulator: {detail} (found in {function})");
                std::process::exit(FAULT_STATUS)
            }
        }
    }
}
