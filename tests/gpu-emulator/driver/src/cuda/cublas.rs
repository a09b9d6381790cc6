//! The few functions of `libcublas` that tg calls. A product is a plain kernel, written from the definition in cuBLAS's manual
//! and launched like any other, so that it is ordered, captured and checked as they are.

use std::ffi::{CString, c_int, c_longlong, c_void};
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};

use super::module::{cuLaunchKernel, cuModuleGetFunction, cuModuleLoadData};
use crate::handles::{Handle, Out};
use crate::state::stream::Stream;
use crate::system::enter;

const INVALID_VALUE: c_int = 7;
const NOT_SUPPORTED: c_int = 15;

/// A `cublasHandle_t` points to the stream that it has been given.
type Library = *mut Option<Handle<Stream>>;

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(library: Out<Library>) -> c_int {
    enter("cublasCreate_v2", |_| crate::handles::put(library, Box::into_raw(Box::new(None))))
}

/// # Safety
/// The handle must be alive, here and below.
#[unsafe(no_mangle)]
unsafe extern "C" fn cublasDestroy_v2(library: Library) -> c_int {
    // SAFETY: it came from `cublasCreate_v2`.
    drop(unsafe { Box::from_raw(library) });
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasSetStream_v2(library: Library, stream: Handle<Stream>) -> c_int {
    // SAFETY: the caller vouches for the handle.
    unsafe { *library = Some(stream) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(_: Library, workspace: u64, _bytes: usize) -> c_int {
    if workspace.is_multiple_of(256) { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(_: Library, _mode: c_int) -> c_int {
    0
}

/// The name in PTX of a `cudaDataType`, and its size.
fn element(data_type: c_int) -> Option<(&'static str, i64)> {
    [(0, ("f32", 4)), (2, ("f16", 2)), (14, ("bf16", 2))]
        .into_iter()
        .find_map(|(code, own)| (code == data_type).then_some(own))
}

/// A block of one thread computes the element (x, y) of matrix z. Each matrix has its strides along x, y, z and the depth.
fn kernel(elements: [(&str, i64); 3], strides: [[i64; 4]; 3], depth: c_int) -> String {
    let locate = |matrix: usize| {
        let add = |(axis, stride): (&str, i64)| {
            format!(
                "mov.u32 %at, %ctaid.{axis}; mad.wide.s32 %p{matrix}, %at, {}, %p{matrix};",
                stride * elements[matrix].1
            )
        };
        format!(
            "ld.param.u64 %p{matrix}, [m{matrix}]; {}\n",
            ["x", "y", "z"].into_iter().zip(strides[matrix]).map(add).collect::<String>()
        )
    };
    let load = |matrix: usize| {
        let load = match elements[matrix].0 {
            "f32" => format!("ld.global.f32 %f{matrix}, [%p{matrix}];"),
            narrow => format!("ld.global.b16 %half, [%p{matrix}]; cvt.f32.{narrow} %f{matrix}, %half;"),
        };
        format!("{load} add.s64 %p{matrix}, %p{matrix}, {};\n", strides[matrix][3] * elements[matrix].1)
    };
    let store = match elements[2].0 {
        "f32" => "st.global.f32 [%p2], %f2;".into(),
        narrow => format!("cvt.rn.{narrow}.f32 %half, %f2; st.global.b16 [%p2], %half;"),
    };
    format!(
        ".version 8.0\n.target sm_80\n.address_size 64
        .visible .entry gemm(.param .u64 m0, .param .u64 m1, .param .u64 m2) {{
        .reg .b64 %p<3>; .reg .f32 %f<3>; .reg .b32 %at; .reg .b16 %half; .reg .pred %more;
        {} mov.f32 %f2, 0f00000000; mov.u32 %at, 0;
        next: {} fma.rn.f32 %f2, %f0, %f1, %f2; add.s32 %at, %at, 1; setp.lt.s32 %more, %at, {depth}; @%more bra next;
        {store} ret; }}",
        [0, 1, 2].map(locate).concat(),
        [0, 1].map(load).concat(),
    )
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cublasGemmStridedBatchedEx(
    library: Library, transposes_a: c_int, transposes_b: c_int, m: c_int, n: c_int, k: c_int, alpha: *const f32,
    a: u64, a_type: c_int, lda: c_int, a_stride: c_longlong,
    b: u64, b_type: c_int, ldb: c_int, b_stride: c_longlong,
    beta: *const f32, c: u64, c_type: c_int, ldc: c_int, c_stride: c_longlong,
    batch: c_int, compute: c_int, _algorithm: c_int,
) -> c_int {
    enter("cublasGemmStridedBatchedEx", |_| Ok(()));
    // SAFETY: the caller vouches for the handle and the scalars.
    let (Some(stream), 1.0, 0.0, 68 | 77) = (unsafe { *library }, unsafe { *alpha }, unsafe { *beta }, compute) else {
        return NOT_SUPPORTED;
    };
    let [Some(first), Some(second), Some(result)] = [a_type, b_type, c_type].map(element) else { return NOT_SUPPORTED };
    if lda < [m, k][usize::from(transposes_a != 0)] || ldb < [k, n][usize::from(transposes_b != 0)] || ldc < m {
        return INVALID_VALUE;
    }
    let steps = |transposes, pitch: c_int| if transposes == 0 { [1, i64::from(pitch)] } else { [pitch.into(), 1] };
    let ([a_row, a_depth], [b_depth, b_column]) = (steps(transposes_a, lda), steps(transposes_b, ldb));
    let strides = [[a_row, 0, a_stride, a_depth], [0, b_column, b_stride, b_depth], [1, ldc.into(), c_stride, 0]];
    let text = CString::new(kernel([first, second, result], strides, k)).expect("it has no zero byte");
    let (mut module, mut function) = (MaybeUninit::new(Handle::NULL), MaybeUninit::new(Handle::NULL));
    let mut arguments = [&a, &b, &c].map(|address| from_ref(address).cast::<c_void>().cast_mut());
    // SAFETY: both handles have values, the strings end in a zero byte, and there is an argument for each parameter.
    unsafe {
        cuModuleLoadData(Some(&mut module), text.as_ptr().cast())
            | cuModuleGetFunction(Some(&mut function), module.assume_init(), c"gemm".as_ptr())
            | cuLaunchKernel(function.assume_init(), m as u32, n as u32, batch as u32, 1, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut())
    }
}
