//! A code object for each kernel file and AMD target, from clang. It needs nothing else of ROCm.

use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;

use super::sources::Source;
use super::{embed, list_setting, run, run_unless_current, setting};

const TARGETS: [&str; 5] = ["gfx1201", "gfx1200", "gfx1100", "gfx942", "gfx90a"];
/// The families whose memory model `kernels/platform/hip.h` follows.
const FAMILIES: [&str; 5] = ["gfx120", "gfx11", "gfx95", "gfx94", "gfx90a"];

/// Returns the Rust source that describes and embeds the code objects.
pub fn build(clang: Option<Clang>, sources: &[Source], out: &Path) -> String {
    let (mut compiler, mut targets, mut images) = (None, Vec::new(), Vec::new());
    if let Some(clang) = clang {
        let version = run(Command::new(&clang.program).arg("--version"));
        let sources = sources.iter().filter(|source| source.is_for_amd);
        let jobs: Vec<_> =
            sources.flat_map(|source| clang.targets.iter().map(move |to| (source, to))).collect();
        images.par_extend(jobs.par_iter().map(|(source, target)| {
            let name = format!("{}.{target}", source.name);
            let object = out.join(format!("{name}.hsaco"));
            let mut command = clang.compiling(&source.path, target, &object);
            run_unless_current(&mut command, &format!("{version} {}", source.digest), &object);
            (name, object)
        }));
        (compiler, targets) = (version.lines().next().map(String::from), clang.targets);
    }
    let images = embed(".r4d_hip", &images);
    format!(
        "{images}
         pub const COMPILER: Option<&str> = {compiler:?};
         pub const TARGETS: &[&str] = &{targets:?};"
    )
}

fn targets() -> Vec<String> {
    let mut targets = list_setting("R4D_HIP_ARCHS").unwrap_or(TARGETS.map(String::from).into());
    targets.retain(|target| target != "none");
    for target in &targets {
        assert!(
            FAMILIES.iter().any(|family| target.starts_with(family)) && !target.contains(':'),
            "R4D_HIP_ARCHS names {target:?}; give none, or plain targets of the families {FAMILIES:?}"
        );
    }
    targets.sort();
    targets.dedup();
    targets
}

pub struct Clang {
    program: PathBuf,
    targets: Vec<String>,
}

impl Clang {
    /// The first that can build our primitives: ROCm's, or else the distribution's.
    pub fn find(out: &Path) -> Result<Self, String> {
        let (targets, named, rocm) = (targets(), setting("R4D_CLANG"), setting("ROCM_PATH"));
        if targets.is_empty() {
            return Err("no target in R4D_HIP_ARCHS".into());
        }
        if let Some(named) = named {
            return Ok(Self { program: named.trim().into(), targets });
        }
        let homes = rocm.into_iter().chain(["/opt/rocm".into()]);
        let suffixes = (19..=30).rev().map(|version| format!("-{version}")).chain(["".into()]);
        homes
            .map(|home| home + "/llvm/bin/clang++")
            .chain(suffixes.map(|suffix| format!("clang++{suffix}")))
            .filter_map(|candidate| which::which(candidate).ok())
            .map(|program| Self { program, targets: targets.clone() })
            .find(|clang| clang.is_able(&out.join("probe.hsaco")))
            .ok_or(format!(
                "no clang 19 or later, with its lld, for {} in R4D_CLANG, ROCM_PATH, /opt/rocm or PATH",
                targets.join(" ")
            ))
    }

    fn is_able(&self, object: &Path) -> bool {
        self.targets.iter().all(|target| {
            let mut probe = self.compiling("kernels/platform/platform.h".as_ref(), target, object);
            probe.output().is_ok_and(|output| output.status.success())
        })
    }

    fn compiling(&self, source: &Path, target: &str, object: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(["-xhip", "-std=c++17", "-O2", "-Ikernels", "-nogpuinc", "-nogpulib"])
            .args(["--cuda-device-only", "--no-gpu-bundle-output"])
            // ROCm 6 and 7 both load this version, and hip.h relies on its hidden arguments.
            .arg("-mcode-object-version=5")
            .args(["-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero"])
            .arg("-fhip-fp32-correctly-rounded-divide-sqrt")
            // The polls join conditions with `&` on purpose, so that their loads overlap.
            .arg("-Wno-bitwise-conditional-parentheses")
            .arg(format!("--offload-arch={target}"))
            .arg(source)
            .arg("-o")
            .arg(object);
        command
    }
}
