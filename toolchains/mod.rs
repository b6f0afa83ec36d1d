//! The compilers that `build.rs` drives, and what they share.

pub mod cpu;
pub mod cuda;
pub mod hip;
pub mod sources;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn list_setting(name: &str) -> Option<Vec<String>> {
    let value = setting(name)?.to_lowercase();
    let words = value.split([',', ';', ' ']).filter(|word| !word.is_empty());
    Some(words.map(String::from).collect())
}

/// Runs a compiler, unless `product` has already come from the same command and `inputs`.
fn run_unless_current(command: &mut Command, inputs: &str, product: &Path) {
    let (record, recipe) =
        (format!("{}.recipe", product.display()), format!("{command:?} {inputs}"));
    if product.exists() && fs::read_to_string(&record).is_ok_and(|recorded| recorded == recipe) {
        return;
    }
    fs::write(&record, "").expect("OUT_DIR is writable");
    run(command);
    fs::write(&record, recipe).expect("OUT_DIR is writable");
}

/// Gives what the command prints. Its complaints become warnings, or end the build if it fails.
fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()));
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{complaints}");
    for line in complaints.lines() {
        println!("cargo::warning={line}");
    }
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Rust source for `IMAGES`: each name, with the bytes of its file in `section`.
fn embed(section: &str, images: &[(String, PathBuf)]) -> String {
    let (mut statics, mut list) = (String::new(), String::new());
    for (index, (name, path)) in images.iter().enumerate() {
        let length = fs::metadata(path).expect("the compiler wrote it").len();
        writeln!(
            statics,
            "#[unsafe(link_section = {section:?})]
             static IMAGE_{index}: Aligned<[u8; {length}]> = Aligned(*include_bytes!({path:?}));"
        )
        .unwrap();
        write!(list, "({name:?}, &IMAGE_{index}),").unwrap();
    }
    format!(
        "#[repr(C, align(8))]
         struct Aligned<T: ?Sized>(T);
         {statics}
         static IMAGES: &[(&str, &Aligned<[u8]>)] = &[{list}];"
    )
}
