//! What the header of a PTX module asks of a GPU and its driver.

/// The first word after a directive such as `.target`.
pub fn directive<'a>(ptx: &'a str, name: &str) -> Option<&'a str> {
    ptx.lines().find_map(|line| line.trim().strip_prefix(name))?.trim().split([' ', '\t', ',']).next()
}

/// The compute capability that the PTX is for, and whether it runs on no other, as with `sm_90a`.
pub fn target(ptx: &str) -> Option<(u32, bool)> {
    let target = directive(ptx, ".target")?.strip_prefix("sm_")?;
    Some((target.trim_end_matches(char::is_alphabetic).parse().ok()?, target.ends_with('a')))
}

/// The oldest driver that compiles a version of PTX. PTX 8.0 came with CUDA 12.0, and CUDA 12.6 brought none.
pub fn driver_for(version: &str) -> Option<u32> {
    let (major, minor) = version.split_once('.')?;
    let major = u32::from(major.parse::<u8>().ok()?);
    let minor = u32::from(minor.parse::<u8>().ok()?);
    let cuda_major = major + 4;
    let cuda_minor = if major == 8 && minor >= 6 { minor + 1 } else { minor };
    Some(1000 * cuda_major + 10 * cuda_minor)
}
