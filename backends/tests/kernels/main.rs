//! Runs generated code, on this CPU and in the GPU emulator, and compares it with `Nest::evaluate`.

mod draft;
mod forms;
mod functions;
mod images;
mod random;
mod run;
mod schedules;
mod tensor_cores;
