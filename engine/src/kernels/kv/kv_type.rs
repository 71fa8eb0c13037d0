//! The formats that a cache can hold keys and values in.

use half::f16;
use tokscope_base::Error;

use super::codec::Codec;

/// How keys and values are stored.
///
/// The `Tq` types are TurboQuant (Zandieh et al., arXiv 2504.19874) at 1 to 4 bits: a head is
/// rotated, and each channel is rounded to a Lloyd-Max codebook. That minimises the squared error,
/// but shrinks inner products. The `Ip` forms spend one of the bits on the signs of what is left,
/// which removes the bias and raises the error.
///
/// ```
/// use tokscope_engine::KvType;
///
/// let kv_type: KvType = "tq4".parse()?;
/// let mut head = [1.0; 64];
/// kv_type.round(&mut head, 64);
/// assert!(head.iter().all(|value| (0.5..1.5).contains(value)));
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(into = "String", try_from = "String")]
#[allow(non_camel_case_types, missing_docs)]
#[non_exhaustive]
pub enum KvType {
    F32,
    #[default]
    F16,
    /// Signed bytes, with an f16 scale for each 32 channels of a head.
    Q8_0,
    Tq4,
    Tq3,
    Tq2,
    Tq1,
    Tq4Ip,
    Tq3Ip,
    Tq2Ip,
    Tq1Ip,
}

impl KvType {
    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        use KvType::*;
        [F32, F16, Q8_0, Tq4, Tq3, Tq2, Tq1, Tq4Ip, Tq3Ip, Tq2Ip, Tq1Ip].into_iter()
    }

    /// Whether it holds codes rather than floats.
    pub fn is_compressed(self) -> bool {
        !matches!(self, Self::F32 | Self::F16)
    }

    /// Replaces heads of `head_dim` values by what attention would find in the cache.
    ///
    /// # Panics
    /// If `head_dim` is 0.
    pub fn round(self, heads: &mut [f32], head_dim: usize) {
        match self.codec(head_dim) {
            Some(codec) => heads.chunks_exact_mut(head_dim).for_each(|head| codec.round_trip(head)),
            None if self == Self::F16 => {
                heads.iter_mut().for_each(|value| *value = f16::from_f32(*value).into())
            }
            None => {}
        }
    }

    pub(super) fn codec(self, head_dim: usize) -> Option<Codec> {
        let (bits, is_unbiased) = match self {
            Self::F32 | Self::F16 => return None,
            Self::Q8_0 => return Some(Codec::bytes(head_dim)),
            Self::Tq4 | Self::Tq4Ip => (4, self == Self::Tq4Ip),
            Self::Tq3 | Self::Tq3Ip => (3, self == Self::Tq3Ip),
            Self::Tq2 | Self::Tq2Ip => (2, self == Self::Tq2Ip),
            Self::Tq1 | Self::Tq1Ip => (1, self == Self::Tq1Ip),
        };
        Some(Codec::turbo(head_dim, bits, is_unbiased))
    }
}

impl std::fmt::Display for KvType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").replace("Ip", "-ip").to_lowercase())
    }
}

impl std::str::FromStr for KvType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::all().find(|known| known.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = Vec::from_iter(Self::all().map(String::from)).join(", ");
            Error::Argument(format!("`{name:.60}` is no type of KV cache; choose from: {known}"))
        })
    }
}

impl From<KvType> for String {
    fn from(kv_type: KvType) -> Self {
        kv_type.to_string()
    }
}

impl TryFrom<String> for KvType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}
