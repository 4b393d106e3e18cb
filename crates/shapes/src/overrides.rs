//! Sizes that the user gives.

use serde_json::{Map, Value};

use crate::Error;
use crate::config::fields;
use crate::error::shorten;

/// Values that replace a config's own or fill its gaps. Each size is named as its command-line flag.
///
/// ```
/// # use tiletune_shapes::Overrides;
/// let mut overrides = Overrides::default();
/// overrides.hidden_size = Some(4096);
/// overrides.set("kv_lora_rank=512")?;
/// # Ok::<_, tiletune_shapes::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overrides {
    /// The width of the residual stream.
    pub hidden_size: Option<u32>,
    /// The width of a dense MLP, and of an expert in models such as Mixtral that have one field for both.
    pub intermediate_size: Option<u32>,
    /// The width of an expert.
    pub moe_intermediate_size: Option<u32>,
    /// The routed experts in a layer, over all ranks.
    pub num_experts: Option<u32>,
    /// The routed experts that each token visits.
    pub top_k: Option<u32>,
    /// The attention query heads.
    pub num_heads: Option<u32>,
    /// The attention key and value heads.
    pub num_kv_heads: Option<u32>,
    /// The size of an attention head.
    pub head_dim: Option<u32>,
    /// The decoder layers.
    pub num_layers: Option<u32>,
    by_name: Map<String, Value>,
}

impl Overrides {
    /// Applies one `--set FIELD=VALUE`.
    ///
    /// `FIELD` is any spelling of a field that this crate reads, or a path under `quantization_config.`. `VALUE` is
    /// JSON or a bare word, and `null` removes the field.
    pub fn set(&mut self, assignment: &str) -> Result<&mut Self, Error> {
        let Some((name, text)) = assignment.split_once('=').map(|(name, text)| (name.trim(), text.trim())) else {
            return Err(Error::Usage(format!("--set takes FIELD=VALUE, not {:?}", shorten(assignment))));
        };
        let value = match text {
            "True" | "False" => Value::Bool(text == "True"),
            _ => tiletune_tunecfg::json::decode(text.as_bytes()).map_or_else(|_| text.into(), |json| json.value),
        };
        self.by_name.insert(name.to_owned(), value);
        Ok(self)
    }

    /// Whether nothing is overridden.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Everything overridden, by field name.
    pub(crate) fn to_fields(&self) -> Result<Map<String, Value>, Error> {
        let mut by_name = self.by_name.clone();
        for (field, size) in [
            (fields::HIDDEN, self.hidden_size),
            (fields::INTERMEDIATE, self.intermediate_size),
            (fields::EXPERT_WIDTH, self.moe_intermediate_size),
            (fields::EXPERTS, self.num_experts),
            (fields::TOP_K, self.top_k),
            (fields::HEADS, self.num_heads),
            (fields::KV_HEADS, self.num_kv_heads),
            (fields::HEAD_DIM, self.head_dim),
            (fields::LAYERS, self.num_layers),
        ] {
            match size {
                Some(0) => return Err(Error::Usage(format!("{} must be at least 1", field.flag()))),
                Some(size) => drop(by_name.insert(field.name().to_owned(), size.into())),
                None => {}
            }
        }
        Ok(by_name)
    }
}
