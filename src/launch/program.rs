//! Every kernel instance, loaded on one device.

use parking_lot::Mutex;

use crate::algorithm::Algorithm;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::platform::{Device, Kernel};

/// As in `kernels/variants.h`.
const WORLDS: [&str; 2] = ["w2", "w3"];

pub struct Program {
    device: &'static dyn Device,
    /// By algorithm, then dtype, then world.
    kernels: Vec<Kernel>,
}

impl Program {
    /// Loads everything at once, since a load can wait for running kernels, which may in turn be
    /// waiting for the rank that loads.
    pub fn on(device: &'static dyn Device) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&Program>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some(program) = loaded.iter().find(|program| program.device.id() == device.id()) {
            return Ok(program);
        }
        let mut kernels = Vec::new();
        for file in Algorithm::ALL.map(Algorithm::name) {
            for dtype in Dtype::TUNED.map(Dtype::name) {
                for world in WORLDS {
                    kernels.push(device.load(file, &format!("{file}_{dtype}_{world}"))?);
                }
            }
        }
        let program = Box::leak(Box::new(Self { device, kernels }));
        loaded.push(program);
        Ok(program)
    }

    pub fn device(&self) -> &'static dyn Device {
        self.device
    }

    pub fn kernel(&self, algorithm: Algorithm, dtype: Dtype, world: u32) -> Kernel {
        let row = algorithm as usize * Dtype::TUNED.len() + dtype as usize;
        self.kernels[row * WORLDS.len() + world as usize - 2]
    }
}
