//! Names of the points where the forward pass shows its activations.

use crate::error::Error;

macro_rules! points {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// The output of one operation of the forward pass. They are ordered as they run.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Point {
            $($(#[$doc])* $variant,)*
        }

        impl Point {
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name used in traces.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

points! {
    /// The input of layer 0.
    Embed "embed",
    /// The normalised input of attention, or of a state-space block.
    AttnNorm "attn_norm",
    /// The query projection, bias included.
    Q "q",
    /// The key projection, bias included.
    K "k",
    /// The value projection, bias included.
    V "v",
    /// Queries after their own norm, in models that have one.
    QNorm "q_norm",
    /// Keys after their own norm, in models that have one.
    KNorm "k_norm",
    /// Queries after the rotary embedding.
    QRope "q_rope",
    /// Keys after the rotary embedding.
    KRope "k_rope",
    /// The heads' outputs, before the output projection.
    Attn "attn",
    /// After the output projection.
    AttnOut "attn_out",
    /// That after a norm of its own, in models that have one.
    AttnOutNorm "attn_out_norm",
    /// The half of a state-space block's input projection that is convolved.
    SsmIn "ssm_in",
    /// The half that gates the scan's output.
    SsmGate "ssm_gate",
    /// After the causal convolution, its bias and SiLU.
    SsmConv "ssm_conv",
    /// The low-rank form of the time step.
    SsmDtLow "ssm_dt_low",
    /// B, which writes the state.
    SsmB "ssm_b",
    /// C, which reads it.
    SsmC "ssm_c",
    /// The low-rank time step after its own norm, in models that have one.
    SsmDtNorm "ssm_dt_norm",
    /// The same for B.
    SsmBNorm "ssm_b_norm",
    /// The same for C.
    SsmCNorm "ssm_c_norm",
    /// Each channel's time step, bias included, before softplus.
    SsmDt "ssm_dt",
    /// `(C · state + D × input) × silu(gate)`.
    SsmScan "ssm_scan",
    /// After the state-space block's output projection.
    SsmOut "ssm_out",
    /// The residual stream between a layer's two blocks.
    ResidMid "resid_mid",
    /// The normalised input of the feed-forward block.
    FfnNorm "ffn_norm",
    /// The gate projection, before the activation.
    FfnGate "ffn_gate",
    /// The up projection.
    FfnUp "ffn_up",
    /// `activation(gate) × up`, or `activation(up)` where there is no gate.
    FfnAct "ffn_act",
    /// The router's score for each expert, before softmax.
    Router "router",
    /// The chosen experts' numbers, in rising order. The points up to `ffn_out` follow that order.
    /// A replacement is rounded down, and kept within the model's experts.
    Experts "experts",
    /// Each chosen expert's share of the output.
    ExpertWeights "expert_weights",
    /// The chosen experts' gate projections, side by side.
    ExpertGate "expert_gate",
    /// Their up projections.
    ExpertUp "expert_up",
    /// `activation(gate) × up` in each.
    ExpertAct "expert_act",
    /// Their down projections, before they are weighted.
    ExpertOut "expert_out",
    /// After the down projection, or the weighted sum of the experts' outputs.
    FfnOut "ffn_out",
    /// That after a norm of its own, in models that have one.
    FfnOutNorm "ffn_out_norm",
    /// The residual stream after the layer.
    ResidPost "resid_post",
    /// The normalised input of the output projection.
    FinalNorm "final_norm",
    /// One score for each token of the vocabulary, after any soft cap.
    Logits "logits",
}

impl Point {
    /// Whether this point lies in a layer, rather than before or after them all.
    pub fn is_in_layer(self) -> bool {
        Self::Embed < self && self < Self::FinalNorm
    }

    /// Whether weights here are matrices that multiply the input.
    pub fn is_product(self) -> bool {
        use Point::*;
        self.is_per_expert()
            || matches!(self, Q | K | V | AttnOut | FfnGate | FfnUp | FfnOut | Router | Logits)
            || matches!(self, SsmIn | SsmGate | SsmDtLow | SsmB | SsmC | SsmDt | SsmOut)
    }

    /// Whether the operation here is a norm: RMSNorm or LayerNorm.
    pub fn is_norm(self) -> bool {
        self.name().ends_with("_norm")
    }

    /// Whether each expert has a matrix of its own here.
    pub fn is_per_expert(self) -> bool {
        matches!(self, Self::ExpertGate | Self::ExpertUp | Self::ExpertOut)
    }

    /// This point's hook in a layer. Points outside the layers ignore `layer`.
    pub fn at(self, layer: usize) -> Hook {
        let layer = match self {
            Self::Embed => 0,
            _ if self.is_in_layer() => layer,
            _ => usize::MAX,
        };
        Hook { layer, point: self }
    }
}

/// A [`Point`] in a particular layer. Hooks are ordered as they run.
///
/// ```
/// use tokscope_base::{Hook, Point};
///
/// let hook: Hook = "layers.3.q_rope".parse()?;
/// assert_eq!(hook, Point::QRope.at(3));
/// assert!(hook < Point::AttnNorm.at(4));
/// assert_eq!(Hook::LOGITS.to_string(), "logits");
/// # Ok::<(), tokscope_base::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hook {
    layer: usize,
    point: Point,
}

impl Hook {
    /// The first hook.
    pub const EMBED: Self = Self { layer: 0, point: Point::Embed };
    /// The hook after the last layer.
    pub const FINAL_NORM: Self = Self { layer: usize::MAX, point: Point::FinalNorm };
    /// The last hook.
    pub const LOGITS: Self = Self { layer: usize::MAX, point: Point::Logits };

    /// The layer, for a hook inside one.
    pub fn layer(self) -> Option<usize> {
        self.point.is_in_layer().then_some(self.layer)
    }

    /// The operation whose output this is.
    pub fn point(self) -> Point {
        self.point
    }
}

impl std::fmt::Display for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.layer() {
            Some(layer) => f.pad(&format!("layers.{layer}.{}", self.point.name())),
            None => f.pad(self.point.name()),
        }
    }
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl std::str::FromStr for Hook {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let layer = name.split('.').nth(1).and_then(|layer| layer.parse::<u32>().ok());
        let last = name.rsplit('.').next();
        let point = Point::ALL.iter().find(|point| Some(point.name()) == last);
        let hook = point.map(|point| point.at(layer.unwrap_or(0) as usize));
        hook.filter(|hook| hook.to_string() == name).ok_or_else(|| {
            Error::Argument(format!(
                "`{name}` is not a hook; expected a name such as embed, layers.0.q_rope or logits"
            ))
        })
    }
}
