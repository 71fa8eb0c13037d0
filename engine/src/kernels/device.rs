//! The devices that an engine can run on.

use serde::{Deserialize, Serialize};
use tokscope_base::{Error, Result};

/// Where an engine computes, written `cpu`, `gpu` or `gpu:N`.
///
/// ```
/// use tokscope_engine::Device;
///
/// assert_eq!("gpu:1".parse::<Device>()?, Device::Gpu(Some(1)));
/// assert_eq!(Device::default().to_string(), "cpu");
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Device {
    /// This machine's cores.
    #[default]
    Cpu,
    /// One of [`Adapter::all`] by its place, or else the first. It needs the feature `gpu`.
    Gpu(Option<usize>),
}

/// A GPU as one driver offers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Adapter {
    /// What selects it.
    pub device: Device,
    /// As its driver calls it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is software on the CPU, which gives a GPU's results but not its speed.
    pub emulated: bool,
    /// Whether it computes in the CPU's memory.
    pub shares_memory: bool,
    /// The most bytes that a kernel sees of one buffer. Larger matrices are split.
    pub binding_bytes: usize,
    /// Whether it can time its own work.
    pub has_timestamps: bool,
}

#[cfg(not(feature = "gpu"))]
fn adapters() -> Result<Vec<Adapter>> {
    Err(Error::Device(
        "this build cannot use a GPU; in tokscope's checkout, run \
         `cargo install --locked --path harness --features gpu`"
            .into(),
    ))
}

#[cfg(feature = "gpu")]
fn adapters() -> Result<Vec<Adapter>> {
    Ok(super::gpu::adapters::all().iter().map(|(adapter, _)| adapter.clone()).collect())
}

/// A warning that names the shaders which the environment replaces, and differs with their text.
pub fn replaced_shaders() -> Result<Option<String>> {
    #[cfg(feature = "gpu")]
    return Ok(super::gpu::shaders::Shaders::load()?.warning());
    #[cfg(not(feature = "gpu"))]
    Ok(None)
}

impl Adapter {
    /// Those of this machine: cards first, then integrated GPUs, then software. Without the feature
    /// `gpu` it is an error.
    pub fn all() -> Result<Vec<Self>> {
        adapters()
    }

    /// What a user has to know before trusting a time from it.
    pub fn caveat(&self) -> Option<String> {
        self.emulated.then(|| {
            format!("{self} is emulated on the CPU: its results hold, but its speed is no GPU's")
        })
    }
}

impl Device {
    /// The adapter that it names, which is an error if there is none. The CPU needs none.
    pub fn adapter(self) -> Result<Option<Adapter>> {
        let Self::Gpu(number) = self else { return Ok(None) };
        let all = Adapter::all()?;
        match all.get(number.unwrap_or(0)) {
            Some(adapter) => Ok(Some(adapter.clone())),
            None if all.is_empty() && std::env::var_os("WGPU_BACKEND").is_some() => Err(Error::Device(
                "found no GPU through the API that WGPU_BACKEND names; unset it, or choose from: vulkan, metal, dx12"
                    .into(),
            )),
            None if all.is_empty() => Err(Error::Device(
                "found no GPU; install its Vulkan driver (on Debian, mesa-vulkan-drivers or \
                 NVIDIA's own), or use the device `cpu`"
                    .into(),
            )),
            None => {
                let names = Vec::from_iter(all.iter().map(Adapter::to_string)).join(", ");
                Err(Error::Device(format!("found no {self}; choose from: {names}")))
            }
        }
    }
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.device, self.name)
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Gpu(None) => f.pad("gpu"),
            Self::Gpu(Some(number)) => f.pad(&format!("gpu:{number}")),
        }
    }
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        match (lower.as_str(), lower.strip_prefix("gpu:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("gpu", _) => Ok(Self::Gpu(None)),
            (_, Some(Ok(number))) => Ok(Self::Gpu(Some(number))),
            _ => Err(Error::Argument(format!(
                "`{name:.60}` is no device; expected cpu, gpu or gpu:N, as `tokscope devices` lists them"
            ))),
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for Device {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}
