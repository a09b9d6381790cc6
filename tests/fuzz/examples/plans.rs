//! Writes the seeds of the plan reader into a folder.

fn main() -> std::io::Result<()> {
    let folder = std::path::PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    (0..)
        .zip(tg_fuzz::plans())
        .try_for_each(|(number, body)| std::fs::write(folder.join(format!("seed-{number}")), body))
}
