//! Finds the kernel files, and asks the preprocessor which instances each one exports.

use std::fmt::Write;
use std::path::PathBuf;

use rayon::prelude::*;
use walkdir::WalkDir;

use super::run;

pub struct Source {
    pub path: PathBuf,
    /// The file's stem.
    pub name: String,
    pub is_for_amd: bool,
    /// A hash of the file and of the headers that it could include.
    pub digest: String,
    instances: Vec<String>,
}

fn files(extension: &str) -> Vec<PathBuf> {
    let all = WalkDir::new("kernels").sort_by_file_name().into_iter();
    all.map(|entry| entry.expect("kernels/ is readable").into_path())
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect()
}

pub fn find() -> Vec<Source> {
    let read = |path: &PathBuf| std::fs::read(path).expect("kernels/ is readable");
    let headers: Vec<u8> = files("h").iter().flat_map(read).collect();
    let compiler = cc::Build::new().cpp(true).get_compiler();
    let describe = |path: PathBuf| {
        let listing = run(compiler
            .to_command()
            .args(["-E", "-xc++", "-Ikernels", "-DR4D_OTHER_PLATFORM=\"platform/listing.h\""])
            .arg(&path));
        let after_marks = listing.split("R4D_LISTED_INSTANCE").skip(1);
        let instances = after_marks.filter_map(|text| text.split_whitespace().next());
        Source {
            name: path.file_stem().expect("it is a file").display().to_string(),
            is_for_amd: !listing.contains("R4D_LISTED_NOT_FOR_AMD"),
            digest: sha1_smol::Sha1::from([&headers[..], &read(&path)].concat())
                .digest()
                .to_string(),
            instances: instances.map(String::from).collect(),
            path,
        }
    };
    files("cu").into_par_iter().map(describe).collect()
}

/// The generated part of `src/launch/sources.rs`.
pub fn as_rust(sources: &[Source]) -> String {
    let (mut statics, mut list) = (String::new(), String::new());
    for (number, Source { path, name, instances, .. }) in sources.iter().enumerate() {
        assert!(
            !instances.is_empty() && instances.iter().all(|symbol| symbol.starts_with(name)),
            "{} must end with a macro of kernels/core/instances.h, for a body called {name}",
            path.display()
        );
        let constant = name.to_uppercase();
        writeln!(
            statics,
            "pub static {constant}: Source = Source {{
                 number: {number}, c_name: c{name:?}, name: {name:?}, instances: &{instances:?}
             }};"
        )
        .unwrap();
        write!(list, "&{constant},").unwrap();
    }
    let count = sources.len();
    format!(
        "{statics} pub const COUNT: usize = {count}; pub static ALL: [&Source; COUNT] = [{list}];"
    )
}
