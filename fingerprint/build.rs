//! Hashes `kernels/` and `src/`.
//!
//! Ranks must agree on the workspace layout, the protocols, the launch plans, the choice of kernel
//! and the bootstrap messages. Those are spread over both folders, so the hash covers both whole. It
//! leaves out the compilers and the GPU architectures, which may differ among ranks.

use std::fs;

use walkdir::WalkDir;

fn main() {
    let mut hash = sha1_smol::Sha1::new();
    for folder in ["../kernels", "../src"] {
        println!("cargo::rerun-if-changed={folder}");
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let path = entry.expect("the sources are readable").into_path();
            let extension = path.extension().and_then(|extension| extension.to_str());
            if matches!(extension, Some("rs" | "h" | "cu" | "cpp")) {
                hash.update(path.as_os_str().as_encoded_bytes());
                hash.update(&fs::read(&path).expect("the sources are readable"));
            }
        }
    }
    println!("cargo::rustc-env=R4D_FINGERPRINT={}", &hash.digest().to_string()[..12]);
}
