//! The vector-Jacobian products. In each, `g` is the gradient of the result `y`.
//!
//! A rule may give an operand's gradient in the result's shape: the accumulator sums it over what was broadcast.

pub mod attention;
pub mod composite;
pub mod elementwise;
pub mod linear;
