//! Runs generated code, on this CPU and in the GPU emulator, and compares it with `Nest::evaluate`.

mod functions;
mod images;
mod nest_builder;
mod random;
mod reference;
mod run;
mod schedules;
mod tensor_cores;
